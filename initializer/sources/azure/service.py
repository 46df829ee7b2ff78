"""What the sources for Azure Blob and Azure Files share: requests, errors, pinned reads and checksums.

The SDK's clients read an object's properties. Listings and bytes are requested directly: listing.py says
why for the first, and the downloader reads ranges as streams, with its own resuming and verifying.
"""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from azure.core.exceptions import AzureError

from initializer.core.errors import BadConfig, Denied, NotFound, RangeIgnored, Transient, changed
from initializer.core.log import log
from initializer.core.threads import map_in_parallel
from initializer.core.types import Checksum, Entry
from initializer.core.urls import Url
from initializer.http.response import Response, pinned_body, range_header
from initializer.http.status import error_for_response
from initializer.sources.azure import sdk
from initializer.sources.azure.account import Account, AzureLocation
from initializer.sources.azure.auth import for_sdk
from initializer.sources.azure.errors import AzureErrorResponse, error_for_object_state, fix_for
from initializer.sources.azure.listing import Garbled, entry_from_properties, md5_property, read_page
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, CredentialChain, CredentialRefused, refused_on_error
from initializer.sources.objectstore import NoSuchKey, Page
from initializer.sources.pins import VersionedStore
from initializer.sources.sdk_session import ReadResponse, SdkSession

T = TypeVar("T")

# The fallback for an emulator or an appliance that is older than the SDK.
_OLDER_API_VERSION = "2023-11-03"
_CONTAINER = re.compile(r"\$?[a-z0-9][a-z0-9-]*")
_MAX_PAGE_BYTES = 64 * 2**20
# Azure computes the MD5 of no longer range.
_MAX_HASHED_RANGE_BYTES = 4 * 2**20
MAX_PARALLEL_REQUESTS = 8


class AzureStore(VersionedStore):
    """One object or directory in a container or a share. An entry's version is its ETag."""

    absent_version = "2001-01-01T00:00:00.0000000Z"
    service: sdk.Service
    # "container" or "share", for messages.
    noun: str
    # Sent with every request that the SDK does not make.
    service_headers: Mapping[str, str] = {}
    # Whether an object stored with `Content-Encoding: gzip` is inflated.
    inflate = False

    def __init__(self, context: Context, account: Account, location: AzureLocation) -> None:
        super().__init__(context, location.path)
        if not _CONTAINER.fullmatch(location.container):
            raise BadConfig(
                f"{location.uri} names no valid {self.noun}",
                f"begin the path with the {self.noun}, whose name has only small letters, digits and '-'.",
            )
        if re.search("[\ud800-\udfff]", location.path + "".join(location.selectors.values())):
            raise BadConfig(f"{location.uri} is not UTF-8", "correct the URI.")
        if not account.credentials:
            raise Denied(f"{location.uri} cannot be read without credentials", account.how_to_sign_in)
        self.uri = location.uri
        self.origin = f"{account.endpoint}/{location.container}"
        self.selectors = location.selectors
        self.endpoint = account.endpoint
        self.container = location.container
        self._how_to_sign_in = account.how_to_sign_in
        self._chain = CredentialChain(account.http, account.credentials)
        self._api_version = sdk.api_version(self.service)

    @abstractmethod
    def get_properties(self, key: str, selectors: Mapping[str, str], **client_options: Any) -> Any:
        """Have the service's SDK client read an object's properties."""

    @abstractmethod
    def pin_of(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        """Return the query and the headers that ask for exactly this version."""

    def version_query(self, version: str) -> dict[str, str]:
        """Return the query that replaces the URI's version of a blob with this one, or "" for the latest."""
        return dict.fromkeys(self.selectors, version) if self.pinned else {}

    def stat_version(self, key: str, version: str) -> Entry | None:
        selectors = {
            name: value for name, value in (self.selectors | self.version_query(version)).items() if value
        }
        return self._with_each_credential(partial(self._stat_with_sdk, key, version, selectors))

    def _stat_with_sdk(
        self, key: str, version: str, selectors: Mapping[str, str], credential: Credential
    ) -> Entry | None:
        def send(method: str, url: Url, headers: dict[str, str], _: bytes | None) -> ReadResponse:
            response = self._chain.send_authorized(credential, method, url, headers)
            response.close()
            return ReadResponse(response, b"")  # The request is a HEAD.

        with refused_on_error():
            options = {"credential": for_sdk(credential), "api_version": self._api_version, "retry_total": 0}
        session = SdkSession(send)
        try:
            entry = entry_from_properties(
                key, self.get_properties(key, selectors, session=session, **options), self.inflate
            )
        except (
            AzureError,
            Garbled,
            ValueError,
            TypeError,
        ):  # The last two are for headers that it cannot read.
            entry = None
        if not session.last.received:
            raise BadConfig(f"Azure's SDK cannot ask for {self.uri}", "correct the URI.")
        response = session.last.received.response
        if response.status != 200:
            self._raise_unless_absent(response, credential, key, listing=False)
            return None
        if not (entry and entry.version):
            raise self._garbled()
        self.clock.update(response.headers)
        self.pin_is_confirmed |= version == self.pinned == response.headers.get("x-ms-version-id")
        return entry

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        # The downloader calls `checksum` only before a read in ranges, so a whole read must do it here.
        required = self.context.settings.require_checksum and (start, end) == (0, None)
        known = self.checksum(entry) if required else None
        response = self._read(entry, start, end, {})
        # In the response to a range, the whole object's MD5 is in a header of another name.
        names = ["x-ms-blob-content-md5", "x-ms-content-md5"] + ["content-md5"] * (response.status == 200)
        response.checksum = md5_property(next(filter(None, map(response.headers.get, names)), None)) or known
        response.version_id = response.headers.get("x-ms-version-id")
        return response

    def checksum(self, entry: Entry) -> Checksum | None:
        return entry.checksum or self.checksum_on_demand(entry)

    def checksum_on_demand(self, entry: Entry) -> Checksum | None:
        """Have Azure hash an object with no Content-MD5, if checksums are required. It is read twice."""
        return self._computed_md5(entry, None) if self.context.settings.require_checksum else None

    def probe(self, entry: Entry) -> None:
        self.read_version("HEAD", entry, {}).close()

    def other_checksums(self, entry: Entry, failed: Checksum) -> list[Checksum]:
        """Have Azure hash the stored bytes, since the Content-MD5 property may be an earlier upload's."""
        if not failed.hint:
            return []
        log.warning(
            "%s does not match its Content-MD5 property, which Azure does not check; "
            "reading it again for checksums that Azure computes",
            entry.key,
        )
        computed = self._computed_md5(entry, failed)
        return [computed] if computed else []

    def read_version(self, method: str, entry: Entry, headers: Mapping[str, str]) -> Response:
        """Request a listed entry, and raise SourceChanged unless it is still the version that was listed."""
        query, conditions = self.pin_of(entry)
        response = self.request(method, entry.key, query, {**conditions, **headers})
        if not response:
            raise changed(entry.key)
        # A request for a version ID is pinned by that ID, so its ETag needs no check.
        if not (entry.version_id or entry.version in (None, response.headers.get("etag", "").strip('"'))):
            response.close()
            raise changed(entry.key)
        return response

    def list_page(self, directory: str, query: Mapping[str, str]) -> Page:
        """List one page of a share's directory, or with "" of the container. If absent, it is empty."""
        if not (response := self.request("GET", directory.rstrip("/"), {"comp": "list", **query}, {})):
            if query.get("marker"):
                raise changed(self.uri)
            return Page([], [], "")
        self.clock.update(response.headers)
        try:
            with response:
                return read_page(self._chunks(response, _MAX_PAGE_BYTES), directory, self.inflate)
        except Garbled:
            raise self._garbled() from None

    def with_etags(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the entries, reading the properties of each that has no ETag, as on an NFS share."""
        yield from (entry for entry in entries if entry.version or entry.key.endswith("/"))
        keys = [entry.key for entry in entries if not (entry.version or entry.key.endswith("/"))]
        found = map_in_parallel(
            lambda key: self.context.retry(partial(self.stat, key)), keys, MAX_PARALLEL_REQUESTS
        )
        yield from filter(None, found)

    def _computed_md5(self, entry: Entry, stored: Checksum | None) -> Checksum | None:
        """Return a checksum made of the MD5s that Azure computes for ranges, or None if it computes none."""
        if not (size := entry.size):
            return Checksum("md5", _md5(b""))
        # Two ranges at least, which exposes a server that merely repeats the stored property.
        step = min(_MAX_HASHED_RANGE_BYTES, (size + 1) // 2)
        spans = [(start, min(size, start + step)) for start in range(0, size, step)]
        joined = b""
        for md5 in map_in_parallel(partial(self._range_md5, entry), spans, MAX_PARALLEL_REQUESTS):
            if not md5 or md5 == stored:
                return None
            joined += md5.value
        return Checksum("md5", _md5(joined), tuple(end - start for start, end in spans))

    def _range_md5(self, entry: Entry, span: tuple[int, int]) -> Checksum | None:
        def ask() -> Checksum | None:
            with self._read(entry, *span, {"x-ms-range-get-content-md5": "true"}) as response:
                for _ in self._chunks(response, _MAX_HASHED_RANGE_BYTES):
                    pass  # Reading to the end keeps the connection.
                return md5_property(response.headers.get("content-md5"))

        try:
            return self.context.retry(ask)
        except (BadConfig, RangeIgnored):
            return None

    def _read(self, entry: Entry, start: int, end: int | None, headers: Mapping[str, str]) -> Response:
        span = {f"x-ms-{name}": value for name, value in range_header(start, end).items()}
        return pinned_body(self.read_version("GET", entry, {**headers, **span}), entry, start, end)

    def _chunks(self, response: Response, max_bytes: int) -> Iterator[bytes]:
        for chunk in response.chunks(2**16):
            if (max_bytes := max_bytes - len(chunk)) < 0:
                raise self._garbled()
            yield bytes(chunk)

    def request(
        self, method: str, key: str, query: Mapping[str, str], headers: Mapping[str, str]
    ) -> Response | None:
        """Send a request, and return None if there is no such object. An empty key means the container."""
        query = {name: value for name, value in {**self.selectors, **query}.items() if value}
        url = f"{self.origin}{key and '/'}{quote(key)}?{urlencode(query, quote_via=quote)}".rstrip("?")

        def attempt(credential: Credential) -> Response | None:
            sent = {"x-ms-version": self._api_version, **self.service_headers, **headers}
            response = self._chain.send(credential, method, url, sent)
            if response.status in (200, 206):
                return response
            self._raise_unless_absent(response, credential, key, listing="comp" in query)
            if "comp" in query:
                return None
            raise NoSuchKey

        try:
            return self._with_each_credential(attempt)
        except NoSuchKey:
            return None

    def _with_each_credential(self, attempt: Callable[[Credential], T]) -> T:
        """Make a request through the credential chain, and once more if the API version was too new."""
        version = self._api_version
        try:
            return self._chain.run(attempt)
        except BadConfig:
            if self._api_version == version:
                raise
        return self._chain.run(attempt)

    def _raise_unless_absent(
        self, response: Response, credential: Credential, key: str, *, listing: bool
    ) -> None:
        """Raise the error for an error response, unless it says only that the object does not exist."""
        error = AzureErrorResponse.read(response)
        code, subject = error.code, f"{self.container}/{key}" if key else self.uri
        if error.refuses(credential):
            fix = self._how_to_sign_in
            if not credential.is_anonymous:
                worked_before = self._chain.has_worked(credential)
                fix = fix_for(error, credential, self.service, listing=listing, worked_before=worked_before)
            cause = f"access to {subject} is denied to {credential}: HTTP {response.status} {error.detail}"
            raise CredentialRefused(Denied(cause, fix))
        if code in ("ContainerNotFound", "ShareNotFound"):
            raise NotFound(f"the {self.noun} of {self.uri} does not exist", f"check the {self.noun}'s name.")
        # A gateway's 404 has no code, and must not pass for an empty directory.
        if (response.status == 404 and (code or not listing)) or code == "ResourceTypeMismatch":
            return
        if code == "InvalidHeaderValue" and error.header in ("", "x-ms-version"):
            self._api_version = _OLDER_API_VERSION
        raise error_for_object_state(subject, code) or error_for_response(
            response, subject, detail=error.detail
        )

    def _garbled(self) -> Transient:
        return Transient(f"{self.origin} does not answer as Azure Storage does", "check the endpoint.")


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()
