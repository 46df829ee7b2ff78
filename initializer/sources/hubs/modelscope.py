"""`modelscope://owner/name[:revision]`: a model repository on ModelScope."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from initializer.core.errors import InitializerError, NotFound, UnsafeContent
from initializer.core.paths import too_many_files
from initializer.core.redaction import redact_url
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.net.redirects import RedirectCache
from initializer.net.response import Response, failure, pinned_body, range_header
from initializer.net.transport import origin_of
from initializer.sources import replies
from initializer.sources.base import Body, Context, Source

_SITES = ("https://modelscope.cn", "https://www.modelscope.ai")
# A listing has no pages, and is cut off at this length without a word.
_LONGEST_LISTING = 3000
_TOKEN_FIX = "set MODELSCOPE_API_TOKEN to a token that may read it."

Item = dict[str, Any]


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    if endpoint := context.env.first("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"):
        return ModelScopeSource(context, uri, [replies.endpoint_url(endpoint)])
    return ModelScopeSource(
        context, uri, _SITES[:: -1 if context.env.flag("MODELSCOPE_PREFER_AI_SITE") else 1]
    )


class ModelScopeSource(Source):
    kind = "repository"

    def __init__(self, context: Context, uri: str, sites: Sequence[str]) -> None:
        """The first of `sites` that has the repository serves it."""
        self.uri = uri
        self._context = context
        self._repository, revision = replies.parse_repository(uri)
        self._revision = revision or "master"
        self._sites = sites
        self._api = ""
        self.origin = redact_url(f"{sites[0]}/{self._repository}")
        token = context.env.get("MODELSCOPE_API_TOKEN")
        # Older endpoints read the cookie, and newer ones the header.
        self._headers = (
            {"Authorization": f"Bearer {token}", "Cookie": f"m_session_id={token}"} if token else {}
        )
        self._transport = context.transport()
        self._redirects = RedirectCache(self._transport)

    def pin(self, revision: str) -> None:
        self._revision = revision

    def snapshot(self) -> Snapshot:
        entries: dict[str, Entry] = {}
        limit = self._context.settings.max_files
        with replies.understood(f"the listing of {self.uri}", "check MODELSCOPE_ENDPOINT."):
            listing = self._first_listing()
            commit = _head_commit(listing)
            for item in self._complete(listing["Files"] or [], commit or self._revision, ""):
                if item["Type"] != "tree":
                    entries[item["Path"]] = _entry(item)
                if len(entries) > limit:
                    raise too_many_files(self.uri, limit)
        if not entries:
            raise NotFound(
                f"{self.uri} holds no files", "check the revision, and that the upload has finished."
            )
        return Snapshot(tuple(entries[path] for path in sorted(entries)), revision=commit)

    def _first_listing(self) -> Item:
        for site in self._sites:
            self._api = f"{site}/api/v1/models/{quote(self._repository)}/repo"
            try:
                return self._list(self._revision, "", recursive=True)
            except NotFound as error:
                absent = error
        raise absent

    def _complete(self, items: list[Item], revision: str, folder: str) -> Iterator[Item]:
        """All that is below `folder`, given a recursive listing of it that may have been cut off."""
        if len(items) < _LONGEST_LISTING:
            yield from items
            return
        children = self._list(revision, folder, recursive=False)["Files"]
        if len(children) == _LONGEST_LISTING:
            raise UnsafeContent(
                f"ModelScope lists only {_LONGEST_LISTING} of the entries in /{folder} of {self.uri}",
                "spread them over subfolders, or use the repository's https://....git address.",
            )
        for child in children:
            if child["Type"] == "tree":
                below = self._list(revision, child["Path"], recursive=True)["Files"]
                yield from self._complete(below, revision, child["Path"])
            else:
                yield child

    def _list(self, revision: str, folder: str, *, recursive: bool) -> Item:
        query = {"Revision": revision, "Recursive": recursive} | ({"Root": folder} if folder else {})

        def attempt() -> Item:
            response = self._transport.request("GET", f"{self._api}/files?{urlencode(query)}", self._headers)
            if response.status != 200:
                raise _failure(response, self.uri)
            document = response.json()
            if document.get("Success") is False:
                raise _not_found(self.uri, str(document.get("Message"))[:300])
            data: Item = document["Data"]
            return data

        return self._context.retry(attempt)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        query = {"Revision": entry.version_id or self._revision, "FilePath": entry.key}
        url, ranged = f"{self._api}?{urlencode(query)}", range_header(start, end)
        ask = partial(self._transport.request, "GET", url, self._headers | ranged)
        response = self._redirects.get(url, ranged, ask)
        if response.status in (401, 403):
            explain = _failure if origin_of(response.url) == origin_of(url) else replies.link_failure
            raise explain(response, f"{entry.key} in {self.uri}")
        return pinned_body(response, entry, start, end)


def _head_commit(listing: Item) -> str | None:
    """The listing abbreviates it, but whatever that commit changed spells it out."""
    latest = listing.get("LatestCommitter") or {}
    start = latest.get("Id") or latest.get("ShortId")
    candidates = (start, *(item.get("Revision") for item in listing["Files"] or []))
    commits = (commit for commit in candidates if replies.hex_checksum("git-sha1", commit))
    return next((str(commit) for commit in commits if start and str(commit).startswith(start)), None)


def _entry(item: Item) -> Entry:
    path, checksum = replies.string(item["Path"]), replies.hex_checksum("sha256", item.get("Sha256"))
    # The last commit to change the file, at which it can be read whatever happens to the branch.
    commit = item["Revision"] if replies.hex_checksum("git-sha1", item.get("Revision")) else None
    version = checksum.value.hex() if checksum else commit
    return Entry(path, path, replies.byte_count(item["Size"]), version, checksum, version_id=commit)


def _failure(response: Response, subject: str) -> InitializerError:
    try:
        detail = str(json.loads(response.error_text())["Message"])[:300]
    except (ValueError, LookupError, TypeError):
        detail = ""
    if response.status == 404:
        return _not_found(subject, detail or "HTTP 404")
    return failure(response, subject, detail=detail, denied_fix=_TOKEN_FIX)


def _not_found(subject: str, detail: str) -> NotFound:
    return NotFound(
        f"nothing found at {subject} ({detail})",
        f"check the name and the revision; if it is private, {_TOKEN_FIX}",
    )
