"""`mlflow-artifacts:/path`: files behind an MLflow server's artifact proxy.

Its listings give only names and sizes, so each file's version comes from a request for its first byte.
"""

import contextlib
import enum
from collections.abc import Iterator
from functools import partial
from urllib.parse import quote, unquote

from pydantic import Field

from initializer.core.errors import (
    BadConfig,
    Denied,
    InitializerError,
    NotFound,
    SourceChanged,
    Transient,
    UnsafeContent,
    changed,
)
from initializer.core.log import log
from initializer.core.paths import clean_path, join
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.response import Response, pinned_body, range_header
from initializer.http.status import error_for_response
from initializer.sources import rest
from initializer.sources.base import Body, Context, Source
from initializer.sources.credentials import host_headers
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.http import source as http
from initializer.sources.http.checksums import checksum_in
from initializer.sources.objectstore import ObjectStore
from initializer.sources.registries import client
from initializer.sources.registries.client import RestClient

_ARTIFACTS = "mlflow-artifacts/artifacts"
_MAX_CACHED_LINKS = 256


class _ReadMode(enum.Enum):
    """How the server provides its files, which decides whether they have versions and ranges."""

    # The server signs links to its object store, and the pod can reach that store.
    SIGNED = enum.auto()
    # The server reads its own disk.
    FROM_DISK = enum.auto()
    # The server copies the whole file from its store for each request, and gives each copy a new ETag.
    COPIED = enum.auto()


class _ArtifactInfo(rest.Document):
    path: str
    is_dir: bool = False
    # MLflow leaves out a size of zero.
    file_size: rest.ByteCount = 0


class _ArtifactListing(rest.Document):
    files: list[_ArtifactInfo] = Field(default_factory=list)


class _PresignedLink(rest.Document):
    url: str = Field(repr=False)
    headers: dict[str, str] = Field(default_factory=dict, repr=False)


def create(url: Url, context: Context) -> Source:
    if url.scheme != "mlflow-artifacts":
        return _at_http_address(url, context)
    path = url.reveal().partition(":")[2]
    host, _, path = path[2:].partition("/") if path.startswith("//") else ("", "", path)
    if not host:
        return ArtifactProxy(context, client.connect_to_mlflow(context), url, path)
    # As in MLflow, the host replaces the tracking server's, and its scheme and path stay.
    scheme, _, tracking = str(client.mlflow_address(context, client.TRACKING_URI)).partition("://")
    server = checked_endpoint(f"{host}/{tracking.partition('/')[2]}", "the host in the URI", scheme)
    return ArtifactProxy(context, client.connect_to_mlflow_at(context, server), url, path)


def _at_http_address(url: Url, context: Context) -> Source:
    """Return the source for the proxy's own HTTP address, which may name a file or a directory.

    The proxy sends an empty 200 for a directory, so only a listing can tell it from a file.
    """
    server, _, path = url.reveal().partition(f"/api/2.0/{_ARTIFACTS}")
    # With a password in it, the address that is contacted may not be the one that was admitted.
    context.admit(Url(f"{Url(server)}/api/2.0/{_ARTIFACTS}{path}"))
    service = client.connect_to_mlflow_at(context, Url(server))
    host, has_credential = origin_of(service.base_url).host, bool(service.credential.headers)
    if extra := host_headers(context.env, host):
        service.credential = service.credential.with_headers(extra, f"{host}-headers")
    proxy = ArtifactProxy(context, service, url, unquote(path.partition("?")[0]))
    try:
        is_file = context.retry(partial(proxy.find, proxy.path.strip("/")))
    except client.HostRefused:
        raise
    except (Denied, NotFound, BadConfig):
        return http.create(url, context)  # A gateway may let only this address through.
    # The HTTP source is used for a single file, unless that needs the credential in MLflow's variables.
    return http.create(url, context) if is_file and (url.secrets or not has_credential) else proxy


class ArtifactProxy(ObjectStore):
    """A file or a directory behind MLflow's artifact proxy."""

    def __init__(self, context: Context, service: RestClient, url: Url, path: str) -> None:
        super().__init__(context, clean_path(path, context.settings.max_depth))
        self.uri = str(url)
        self.origin = f"{service.base_url}/{_ARTIFACTS}#{context.env.get('MLFLOW_WORKSPACE', '')}".rstrip("#")
        self._service = service
        self._mode: _ReadMode | None = None
        # The store gets neither MLflow's client certificate nor its TLS settings.
        self._store = context.http_client()
        self._links: dict[str, _PresignedLink] = {}

    def _nodes(self, directory: str) -> list[_ArtifactInfo]:
        nodes = self._service.call_once(
            _ArtifactListing, _ARTIFACTS, {"path": directory} if directory else {}
        ).files
        for node in nodes:
            if node.path in ("", ".", "..") or "/" in node.path:
                raise UnsafeContent(f"{self.uri} lists the name {node.path!r}", "rename it at the source.")
        return nodes

    def find(self, key: str) -> _ArtifactInfo | None:
        """Return the file with this key from its directory's listing, or None."""
        directory, _, name = key.rpartition("/")
        return next((node for node in self._nodes(directory) if node.path == name and not node.is_dir), None)

    def stat(self, key: str) -> Entry | None:
        node = self.find(key)
        return self._entry(key, node.file_size) if node else None

    def walk(self, prefix: str) -> Iterator[Entry]:
        pending = [prefix.rstrip("/")]
        while pending:
            directory = pending.pop()
            nodes = self.context.retry(partial(self._nodes, directory))
            # The first file decides the read mode, which is cheapest with a small one.
            for node in sorted(nodes, key=lambda node: (not node.file_size, node.file_size)):
                key = join(directory, node.path)
                if node.is_dir:
                    clean_path(key[len(prefix) :], self.context.settings.max_depth)
                    pending.append(key)
                    yield Entry("", f"{key}/", 0, None)
                else:
                    yield self.context.retry(partial(self._entry, key, node.file_size))

    def children(self, prefix: str) -> Iterator[str]:
        return (prefix + node.path for node in self._nodes(prefix.rstrip("/")))

    def _entry(self, key: str, size: int) -> Entry:
        if size == 0:
            return Entry("", key, 0, "empty")
        # A file that has just gone stays in the listing, so that reading it raises SourceChanged.
        with contextlib.suppress(SourceChanged):
            self._mode = self._mode or self._choose_mode(key)
            if self._mode is not _ReadMode.COPIED:
                response = self._first_byte(key, self._mode)
                version, checksum = _version(response), checksum_in(response.headers, whole=False)
                return Entry(
                    "", key, size, version, checksum, ranged=bool(version) and response.status == 206
                )
        return Entry("", key, size, None, ranged=False)

    def _choose_mode(self, key: str) -> _ReadMode:
        """Find the best read mode by trying each on this file."""
        try:
            self._link(key)
            self._first_byte(key, _ReadMode.SIGNED)
            return _ReadMode.SIGNED
        except InitializerError as error:
            # The server may be too old to sign links, lack a key for it, or keep artifacts on its disk.
            out_of_reach = key in self._links
            (log.info if out_of_reach else log.debug)("reading through the MLflow server (%s)", error.cause)
            link_error = error if out_of_reach or isinstance(error, Transient) else None
        try:
            first, second = (_version(self._first_byte(key, _ReadMode.FROM_DISK)) for _ in range(2))
        except (Denied, BadConfig) as error:
            raise link_error or error from None  # The server may allow nothing but signed links.
        return _ReadMode.FROM_DISK if first and first == second else _ReadMode.COPIED

    def _first_byte(self, key: str, mode: _ReadMode) -> Response:
        """Request a file's first byte, and return the closed response. A link signed for GET refuses HEAD."""
        with self._get(key, mode, range_header(0, 1)) as response:
            if response.status in (404, 410, 416):
                raise changed(key)
            if response.status not in (200, 206):
                raise error_for_response(response, key)
            if response.status == 206:
                response.error_text()
        return response

    def _link(self, key: str) -> _PresignedLink:
        if len(self._links) > _MAX_CACHED_LINKS:
            self._links.clear()
        link = self._service.call_once(_PresignedLink, f"mlflow-artifacts/presigned/{quote(key)}", {})
        self._links[key] = link
        return link

    def _get(self, key: str, mode: _ReadMode | None, ranged: dict[str, str]) -> Response:
        subject = f"{key} in {self.uri}"
        if mode is not _ReadMode.SIGNED:
            response = self._service.send(f"{_ARTIFACTS}/{quote(key)}", ranged)
            if response.status in (400, 401, 403):
                raise self._service.error_for(response, subject)
            return response
        for renew in (False, True):
            try:
                link = (not renew and self._links.get(key)) or self._link(key)
            except NotFound:
                raise changed(key) from None
            response = self._store.request("GET", Url(link.url), link.headers | ranged)
            # Stores differ in how they say that a link has expired.
            if response.status not in (400, 401, 403):
                return response
            response.error_text()
        raise rest.link_error(response, subject)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        response = self._get(entry.key, self._mode, range_header(start, end))
        if response.status in (200, 206) and entry.size and entry.version not in (None, _version(response)):
            response.close()
            raise changed(entry.key)
        return pinned_body(response, entry, start, end)

    def probe(self, entry: Entry) -> None:
        """Probe an empty file through the listing, as a read cannot tell it from a directory."""
        if entry.size != 0:
            super().probe(entry)
        elif not (node := self.find(entry.key)) or node.file_size:
            raise changed(entry.key)


def _version(response: Response) -> str | None:
    """Return the ETag with the date, because some stores keep an ETag across an overwrite."""
    etag = response.headers.get("etag", "").removeprefix("W/").strip('"')
    return f"{etag} {response.headers.get('last-modified', '')}".strip() if etag else None
