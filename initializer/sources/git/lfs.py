"""Git LFS: reads pointers, and fetches their content through the batch API."""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from pydantic import AliasPath, Field

from initializer.core.errors import BadConfig, Corrupt, Denied, InitializerError, NotFound, Transient
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.http.redirects import RedirectCache
from initializer.http.response import Response, pinned_body, range_header
from initializer.http.status import error_for_status
from initializer.sources import rest
from initializer.sources.credentials import Credential, credential_in
from initializer.sources.git.remote import GitRemote
from initializer.sources.git.tree import parse_config

MAX_POINTER_BYTES = 1024

_VERSION = re.compile(rb"version https?://(git-lfs\.github\.com/spec/v1|hawser\.github\.com/spec/v1)\r?\n")
_MEDIA_TYPE = "application/vnd.git-lfs+json"
# GitHub refuses a longer batch.
_MAX_BATCH_OBJECTS = 100
_ACCESS_FIX = "use a credential that may read LFS objects too. Credentials go only to the host in the URI."
_PUSH_FIX = "upload it with `git lfs push --all`."


class Pointer(NamedTuple):
    sha256: str
    size: int


class _DownloadLink(NamedTuple):
    url: Url
    headers: dict[str, str]


class _Action(rest.Document):
    href: str
    header: dict[str, str] = Field(default_factory=dict)


class _BatchObject(rest.Document):
    oid: str
    authenticated: bool = False
    download: _Action | None = Field(default=None, validation_alias=AliasPath("actions", "download"))
    error_code: int = Field(default=404, validation_alias=AliasPath("error", "code"))
    error_message: str = Field(default="it sent no link", validation_alias=AliasPath("error", "message"))


class _Batch(rest.Document):
    objects: list[_BatchObject]


def parse_pointer(content: bytes, path: str) -> Pointer | None:
    """Return the pointer in a blob, or None if the blob is an ordinary file."""
    if not _VERSION.match(content):
        return None
    if re.search(rb"^ext-\d", content, re.M):
        raise BadConfig(
            f"{path} needs a Git LFS extension to be restored", "commit it without the extension."
        )
    digest = re.search(rb"^oid sha256:([0-9a-f]{64})\s*$", content, re.M)
    size = re.search(rb"^size (\d{1,18})\s*$", content, re.M)
    if not (digest and size):
        raise Corrupt(f"{path} is a malformed Git LFS pointer", "commit the file again.")
    return Pointer(digest[1].decode(), int(size[1]))


def configured_server(lfsconfig: bytes) -> Url | None:
    """Return the LFS server's HTTP address from a .lfsconfig, if it gives one."""
    config = parse_config(lfsconfig)
    for section, name in (((b"lfs",), b"url"), ((b"remote", b"origin"), b"lfsurl")):
        for value in config.get_multivar(section, name) if config.has_section(section) else ():
            if value.startswith((b"http://", b"https://")):
                return Url(value.decode(errors="replace").rstrip("/"))
    return None


class LfsStore:
    """Reads a repository's LFS objects, and asks for their download links in batches."""

    def __init__(self, remote: GitRemote, server: Url | None, sizes: Mapping[str, int]) -> None:
        """`sizes` has every object that may be asked for, in the likely order."""
        self._remote = remote
        self._server = server or Url(f"{remote.url.removesuffix('.git')}.git/info/lfs")
        self._batch_url = Url(f"{self._server}/objects/batch")
        self._unopened = dict(sizes)
        self._objects: dict[str, _BatchObject] = {}
        self._lock = threading.Lock()
        self._redirects = RedirectCache(remote.http)

    def open(self, entry: Entry, pointer: Pointer, start: int, end: int | None) -> Response:
        ranged = range_header(start, end)
        link = self._link(entry.key, pointer)
        response = self._get(link, ranged)
        if response.status in (400, 401, 403, 410):
            # Links last minutes, and stores differ in how they say that one has expired.
            response.close()
            response = self._get(self._link(entry.key, pointer, stale=link), ranged)
        if response.status in (404, 410):
            response.close()
            raise NotFound(f"the LFS server does not have {entry.key}", _PUSH_FIX)
        if response.status in (401, 403):
            raise rest.link_error(response, entry.key)
        with self._lock:
            self._unopened.pop(pointer.sha256, None)
        return pinned_body(response, entry, start, end)

    def _get(self, link: _DownloadLink, ranged: Mapping[str, str]) -> Response:
        request = self._remote.http.request
        return self._redirects.get(
            link.url, ranged, lambda: request("GET", link.url, {**link.headers, **ranged})
        )

    def _link(self, path: str, pointer: Pointer, stale: _DownloadLink | None = None) -> _DownloadLink:
        """Return an object's link. If the one we hold is `stale`, ask for new ones."""
        with self._lock:
            known = self._objects.get(pointer.sha256)
            if known and stale and stale == self._link_in(path, known):
                # The other links are about as old.
                self._objects.clear()
            if pointer.sha256 not in self._objects:
                self._request_batch(pointer)
            # Taken out while it is read, so that after an error the server is asked again.
            found = self._objects.pop(pointer.sha256, None) or _BatchObject(oid=pointer.sha256)
            link = self._link_in(path, found)
            self._objects[pointer.sha256] = found
            return link

    def _credential(self) -> Credential:
        """Return the credential for the batch API. As in git-lfs, one in .lfsconfig's address wins."""
        own = credential_in(self._server, ".lfsconfig", "correct the password in .lfsconfig.")
        return own or replace(self._remote.credential_for(self._batch_url), fix=_ACCESS_FIX)

    def _request_batch(self, pointer: Pointer) -> None:
        """Ask for this object's link, and for those of the objects that are likely to be read next."""
        wanted = {pointer.sha256: pointer.size}
        for digest, size in self._unopened.items():
            if len(wanted) == _MAX_BATCH_OBJECTS:
                break
            if digest not in self._objects:
                wanted[digest] = size
        objects = [{"oid": digest, "size": size} for digest, size in wanted.items()]
        body = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects}).encode()
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE, **self._credential().headers}
        response = self._remote.http.request("POST", self._batch_url, headers, body)
        if response.status != 200:
            raise self._error_for(response)
        batch = rest.parsed(
            _Batch, response.json(), "the LFS server's response", "check the repository's LFS address."
        )
        self._objects |= {found.oid: found for found in batch.objects if found.oid in wanted}

    def _link_in(self, path: str, found: _BatchObject) -> _DownloadLink:
        if not found.download:
            code = found.error_code
            cause = f"the LFS server will not give {path} ({rest.excerpt(found.error_message)})"
            # The batch API gives each object an HTTP status of its own.
            error = error_for_status(code, path)
            if isinstance(error, Transient):
                raise Transient(cause)
            if isinstance(error, Denied):
                raise Denied(f"{cause}; {self._credential().how_we_asked}", self._credential().fix)
            raise NotFound(cause, _PUSH_FIX)
        url = rest.link(self._batch_url, found.download.href)
        headers = {name.lower(): value for name, value in found.download.header.items()}
        # Some servers name this for uploads and downloads alike, but a GET has no body to chunk.
        headers.pop("transfer-encoding", None)
        if "authorization" not in headers and not found.authenticated:
            headers |= self._remote.credential_for(url).headers
        return _DownloadLink(url, headers)

    def _error_for(self, response: Response) -> InitializerError:
        if response.status in (404, 501):
            outcome = f"HTTP {response.status}" + (response.explanation and f" ({response.explanation})")
            return NotFound(
                f"the repository holds LFS pointers, but {self._batch_url} sends {outcome}",
                "enable LFS on the server, and check that these credentials may read it.",
            )
        return self._credential().error_for(response, str(self._batch_url))
