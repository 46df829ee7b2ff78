"""What the hubs share: the form of their URIs, and how a file is listed and read."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from initializer.core.errors import BadConfig, InitializerError, NotFound
from initializer.core.paths import too_many_files
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.redirects import RedirectCache
from initializer.http.response import Response, pinned_body, range_header
from initializer.sources import rest
from initializer.sources.base import Body, Context, Source
from initializer.sources.credentials import Credential

# Without access, a private repository looks the same as a missing one.
IF_PRIVATE = "check the name; if it is private, "

_NAME = r"(?!\.+(?:[/:]|$))[\w.-]+"
_URI = re.compile(rf"\w+://({_NAME}/{_NAME})/?(?::([^\s?]*))?")


class HubRepository(Source):
    """The base class for `scheme://owner/name[:revision]`."""

    kind = "repository"

    def __init__(self, context: Context, url: Url, default_revision: str, credential: Credential) -> None:
        if not (match := _URI.fullmatch(url.reveal())):
            raise BadConfig(
                f"{url} does not name a repository",
                f"write it as {url.scheme}://owner/name[:revision], "
                "and choose files with STORAGE_ALLOW_PATTERNS.",
            )
        self.uri = str(url)
        self._context = context
        self._repository = match[1]
        self._revision = unquote(match[2] or "").strip("/") or default_revision
        self._credential = credential
        self._http = context.http_client()
        self._redirects = RedirectCache(self._http)

    @abstractmethod
    def _list(self) -> tuple[str | None, Iterable[Entry | None]]:
        """Return the revision's commit, if the hub tells it, and its files, with None for a directory."""

    @abstractmethod
    def _file_url(self, entry: Entry) -> str: ...

    @abstractmethod
    def _error_for(self, response: Response, subject: str) -> InitializerError: ...

    def pin(self, revision: str) -> None:
        self._revision = revision

    def snapshot(self) -> Snapshot:
        commit, listed = self._list()
        entries: dict[str, Entry] = {}
        settings = self._context.settings
        for count, entry in enumerate(listed):
            if entry:
                entries[entry.path] = entry
            if len(entries) > settings.max_files or count > 2 * settings.max_files + settings.max_depth:
                raise too_many_files(self.uri, settings.max_files)
        if not entries:
            raise NotFound(
                f"{self.uri} holds no files", "check the revision, and that the upload has finished."
            )
        # The name is right, so later errors need not suggest checking it.
        self._credential = replace(self._credential, fix=self._credential.fix.removeprefix(IF_PRIVATE))
        return Snapshot(tuple(entries[path] for path in sorted(entries)), revision=commit)

    def _get(self, url: str) -> Response:
        response = self._http.request("GET", url, self._credential.headers)
        if response.status != 200:
            raise self._error_for(response, self.uri)
        return response

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        url, ranged = self._file_url(entry), range_header(start, end)
        send = partial(self._http.request, "GET", url, {**self._credential.headers, **ranged})
        response = self._redirects.get(url, ranged, send)
        if response.status in (401, 403, 429):
            at_hub = origin_of(url).shares_credentials_with(origin_of(response.address))
            error_for = self._error_for if at_hub else rest.link_error
            raise error_for(response, f"{entry.key} in {self.uri}")
        return pinned_body(response, entry, start, end)
