"""`hf://owner/name[:revision]`: a model repository on the Hugging Face Hub, at one commit."""

import os
import re
from functools import partial
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.paths import too_many_files
from initializer.core.redaction import hide, redact_url
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.net.redirects import RedirectCache
from initializer.net.response import Response, failure, pinned_body, range_header
from initializer.net.transport import origin_of
from initializer.sources import replies
from initializer.sources.base import Body, Context, Source

_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="?next\b')
_SECONDS_TO_RESET = re.compile(r";\s*t\s*=\s*(\d+)")
_TOKEN_FIX = "set HF_TOKEN, or HF_TOKEN_PATH to a file, to a token that may read it."
_ENDPOINT_FIX = "check HF_ENDPOINT."


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    return HuggingFaceSource(context, uri)


class HuggingFaceSource(Source):
    kind = "repository"

    def __init__(self, context: Context, uri: str) -> None:
        self.uri = uri
        self._context = context
        self._repository, revision = replies.parse_repository(uri)
        self._revision = self._commit = revision or "main"
        self._endpoint = replies.endpoint_url(context.env.get("HF_ENDPOINT", "https://huggingface.co"))
        self.origin = redact_url(f"{self._endpoint}/{self._repository}")
        token = _token(context.env)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._transport = context.transport()
        self._redirects = RedirectCache(self._transport)

    def pin(self, revision: str) -> None:
        self._revision = revision

    def snapshot(self) -> Snapshot:
        api = f"{self._endpoint}/api/models/{quote(self._repository)}"
        with replies.understood(f"the listing of {self.uri}", _ENDPOINT_FIX):
            info, _ = self._document(f"{api}/revision/{quote(self._revision, safe='')}")
            commit = replies.string(info["sha"])
            entries = self._list(f"{api}/tree/{quote(commit, safe='')}?recursive=true&expand=false")
        if not entries:
            raise NotFound(
                f"{self.uri} holds no files", "check the revision, and that the upload has finished."
            )
        self._commit = commit
        return Snapshot(tuple(entries[path] for path in sorted(entries)), revision=commit)

    def _list(self, first_page: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        limit = self._context.settings.max_files
        url, visited = first_page, set()
        while url not in visited:
            visited.add(url)
            page, links = self._document(url)
            entries |= {item["path"]: _entry(item) for item in page if item["type"] == "file"}
            if max(len(entries), len(visited)) > limit:
                raise too_many_files(self.uri, limit)
            if not (following := _NEXT_PAGE.search(links)):
                return entries
            # Only the cursor is taken: a mirror may pass on a link to the Hub itself.
            url = urljoin(first_page, f"?{urlsplit(following[1]).query}")
        raise BadConfig(f"the listing of {self.uri} repeats a page", _ENDPOINT_FIX)

    def _document(self, url: str) -> tuple[Any, str]:
        def attempt() -> tuple[Any, str]:
            response = self._transport.request("GET", url, self._headers)
            if response.status != 200:
                raise self._failure(response, self.uri)
            return response.json(), response.headers.get("link", "")

        return self._context.retry(attempt)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        url = f"{self._endpoint}/{quote(self._repository)}/resolve/{self._commit}/{quote(entry.key)}"
        ranged = range_header(start, end)
        ask = partial(self._transport.request, "GET", url, self._headers | ranged)
        response = self._redirects.get(url, ranged, ask)
        if response.status in (401, 403, 429):
            subject = f"{entry.key} in {self.uri}"
            if origin_of(response.url) != origin_of(url):
                raise replies.link_failure(response, subject)
            raise self._failure(response, subject)
        return pinned_body(response, entry, start, end)

    def _failure(self, response: Response, subject: str) -> InitializerError:
        code, detail = response.headers.get("x-error-code"), response.headers.get("x-error-message", "")[:300]
        # To a stranger the Hub answers 401 for a private repository and for a missing one alike.
        fix = _TOKEN_FIX if self._headers else f"check the name; if it is private, {_TOKEN_FIX}"
        error = failure(response, subject, detail=detail, denied_fix=fix)
        if code == "GatedRepo":
            return Denied(f"{self.uri} is gated", f"accept its terms at {self.origin}, and {_TOKEN_FIX}")
        if code == "RevisionNotFound":
            return NotFound(
                f"{self.uri} has no revision {self._revision}", "name a branch, a tag or a commit."
            )
        if code == "RepoNotFound":
            return NotFound(
                f"{self.uri} does not exist, or is private", f"check the name; if it is private, {_TOKEN_FIX}"
            )
        if response.status == 429 and isinstance(error, Transient):
            reset = _SECONDS_TO_RESET.search(response.headers.get("ratelimit", ""))
            return Transient(
                error.cause,
                "set HF_TOKEN for a higher rate limit, or raise STORAGE_RETRY_SECONDS above 300.",
                retry_after=float(reset[1]) if reset else error.retry_after,
            )
        return error


def _entry(item: dict[str, Any]) -> Entry:
    path = replies.string(item["path"])
    if lfs := item.get("lfs"):
        # `oid` is then the pointer's. The content's hash is masked until a gate is passed.
        checksum = replies.hex_checksum("sha256", lfs.get("oid"))
    else:
        checksum = replies.hex_checksum("git-sha1", item["oid"]) or replies.hex_checksum(
            "git-sha256", item["oid"]
        )
    version = checksum.value.hex() if checksum else replies.string(item["oid"])
    return Entry(path, path, replies.byte_count((lfs or item)["size"]), version, checksum)


def _token(env: Environment) -> str | None:
    if token := env.first("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        return token
    cache = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME", "/"), ".cache")
    path = env.get("HF_TOKEN_PATH") or os.path.join(env.get("HF_HOME", f"{cache}/huggingface"), "token")
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read(2**16).strip()
    except OSError as error:
        if "HF_TOKEN_PATH" not in env:
            return None
        raise BadConfig(
            f"HF_TOKEN_PATH names {path}, which cannot be read ({error.strerror})",
            "mount the token there, readable by this UID.",
        ) from None
    hide(token)
    return token
