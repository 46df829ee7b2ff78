"""What Azure's Blob and Files services share: requests, errors, pinned reads and checksums."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from urllib.parse import quote, urlencode

from azure.core.exceptions import ClientAuthenticationError, ResourceNotFoundError

from initializer.core.errors import BadConfig, Denied, NotFound, RangeIgnored, Transient, changed
from initializer.core.log import log, redact
from initializer.core.types import Checksum, Entry
from initializer.http.response import Response, failure, pinned_body, range_header
from initializer.sources.azure import sdk
from initializer.sources.azure.account import Account, Location
from initializer.sources.azure.errors import fix_for, unreadable
from initializer.sources.azure.listing import Garbled, described, md5_property, read_page
from initializer.sources.base import Context
from initializer.sources.identity import ANONYMOUS, Attempt, Identities
from initializer.sources.objectstore import Page, map_in_parallel
from initializer.sources.pins import VersionedStore

# For an emulator or an appliance that is older than the SDK.
_OLDER_API_VERSION = "2023-11-03"
_CONTAINER = re.compile(r"\$?[a-z0-9][a-z0-9-]*")
_MAX_PAGE = 64 * 2**20
_MAX_HASHED_RANGE = 4 * 2**20
REQUESTS_AT_ONCE = 8


class AzureStore(VersionedStore):
    absent_version = "2001-01-01T00:00:00.0000000Z"
    service: sdk.Service
    # "container" or "share", for messages.
    noun: str
    service_headers: Mapping[str, str] = {}
    # Whether an object stored with `Content-Encoding: gzip` lands inflated.
    inflate = False

    def __init__(self, context: Context, account: Account, location: Location) -> None:
        super().__init__(context, location.path)
        if not _CONTAINER.fullmatch(location.container):
            raise BadConfig(
                f"{location.uri} names no valid {self.noun}",
                f"begin the path with the {self.noun}, whose name has only small letters, digits and '-'.",
            )
        if not account.identities:
            raise Denied(f"{location.uri} cannot be read without credentials", account.how_to_sign_in)
        self.uri = location.uri
        self.origin = f"{account.endpoint}/{location.container}"
        self.selectors = location.selectors
        self._container = location.container
        self._how_to_sign_in = account.how_to_sign_in
        self._identities = Identities(account.transport, account.identities)
        self._api_version = sdk.api_version(self.service)

    @abstractmethod
    def pin_of(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        """The query and the headers that ask for exactly this version."""

    def selecting(self, version: str) -> dict[str, str]:
        """The query that asks for this version of a blob in place of the URI's, or with "" for the latest."""
        return dict.fromkeys(self.selectors, version) if self.pinned else {}

    def stat_version(self, key: str, version: str) -> Entry | None:
        if not (response := self._request("HEAD", key, self.selecting(version), {})):
            return None
        response.close()
        self.clock.update(response.headers)
        self.pin_is_confirmed |= version == self.pinned == response.headers.get("x-ms-version-id")
        try:
            entry = described(key, response.headers, self.inflate)
        except Garbled:
            raise self._garbled() from None
        if not entry.version:
            raise self._garbled()
        return entry

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        # Only a read in ranges is preceded by a call of `checksum`.
        required = self.context.settings.require_checksum and (start, end) == (0, None)
        known = self.checksum(entry) if required else None
        response = self._read(entry, start, end, {})
        # In the reply to a range, the whole object's property goes by another name.
        names = ["x-ms-blob-content-md5", "x-ms-content-md5"] + ["content-md5"] * (response.status == 200)
        response.checksum = md5_property(next(filter(None, map(response.headers.get, names)), None)) or known
        response.version_id = response.headers.get("x-ms-version-id")
        return response

    def checksum(self, entry: Entry) -> Checksum | None:
        return entry.checksum or self.checksum_on_demand(entry)

    def checksum_on_demand(self, entry: Entry) -> Checksum | None:
        """For an object with no Content-MD5. It costs a second download, so it must be required."""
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
        """The reply for a listed entry, if it is still the one that was listed."""
        query, conditions = self.pin_of(entry)
        response = self._request(method, entry.key, query, {**conditions, **headers})
        if not response:
            raise changed(entry.key)
        # A past version's own ID is its pin.
        if not (entry.version_id or response.headers.get("etag", "").strip('"') == entry.version):
            response.close()
            raise changed(entry.key)
        return response

    def list_page(self, directory: str, query: Mapping[str, str]) -> Page:
        """List a share's directory, or with "" the container. One that is absent gives an empty page."""
        if not (response := self._request("GET", directory.rstrip("/"), {"comp": "list", **query}, {})):
            if query.get("marker"):
                raise changed(self.uri)
            return Page([], [], "")
        self.clock.update(response.headers)
        try:
            with response:
                return read_page(self._chunks(response, _MAX_PAGE), directory, self.inflate)
        except Garbled:
            raise self._garbled() from None

    def versioned(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Ask about each entry that was listed with no ETag, as on an NFS share."""
        yield from (entry for entry in entries if entry.version or entry.key.endswith("/"))
        keys = [entry.key for entry in entries if not (entry.version or entry.key.endswith("/"))]
        found = map_in_parallel(
            lambda key: self.context.retry(partial(self.stat, key)), keys, REQUESTS_AT_ONCE
        )
        yield from filter(None, found)

    def _computed_md5(self, entry: Entry, stored: Checksum | None) -> Checksum | None:
        """Azure hashes a range of up to 4 MiB as it sends it. Return None if this endpoint does not."""
        if not (size := entry.size):
            return Checksum("md5", _md5(b""))
        # Two ranges at least, so that a server that merely repeats the property is seen to do so.
        step = min(_MAX_HASHED_RANGE, (size + 1) // 2)
        spans = [(start, min(size, start + step)) for start in range(0, size, step)]
        joined = b""
        for md5 in map_in_parallel(partial(self._range_md5, entry), spans, REQUESTS_AT_ONCE):
            if not md5 or md5 == stored:
                return None
            joined += md5.value
        return Checksum("md5", _md5(joined), tuple(end - start for start, end in spans))

    def _range_md5(self, entry: Entry, span: tuple[int, int]) -> Checksum | None:
        def ask() -> Checksum | None:
            with self._read(entry, *span, {"x-ms-range-get-content-md5": "true"}) as response:
                for _ in self._chunks(response, _MAX_HASHED_RANGE):
                    pass  # Reading to the end keeps the connection.
                return md5_property(response.headers.get("content-md5"))

        try:
            return self.context.retry(ask)
        except (BadConfig, RangeIgnored):
            return None

    def _read(self, entry: Entry, start: int, end: int | None, headers: Mapping[str, str]) -> Response:
        span = {f"x-ms-{name}": value for name, value in range_header(start, end).items()}
        return pinned_body(self.read_version("GET", entry, {**headers, **span}), entry, start, end)

    def _chunks(self, response: Response, limit: int) -> Iterator[bytes]:
        buffer = memoryview(bytearray(2**16))
        while count := response.readinto(buffer):
            if (limit := limit - count) < 0:
                raise self._garbled()
            yield bytes(buffer[:count])

    def _request(
        self, method: str, key: str, query: Mapping[str, str], headers: Mapping[str, str]
    ) -> Response | None:
        """Return None if there is no such object. An empty key is the container itself."""
        terms = {name: value for name, value in {**self.selectors, **query}.items() if value}
        try:
            url = f"{self.origin}{key and '/'}{quote(key)}?{urlencode(terms, quote_via=quote)}".rstrip("?")
        except UnicodeError:
            raise BadConfig(f"{self.uri} is not UTF-8", "correct the URI.") from None
        judge = partial(self._judge, f"{self._container}/{key}" if key else self.uri, "comp" in query)
        version = self._api_version
        try:
            sent = {"x-ms-version": version, **self.service_headers, **headers}
            return self._identities.request(method, url, sent, judge)
        except BadConfig:
            if self._api_version == version:
                raise
        return self._request(method, key, query, headers)

    def _judge(self, subject: str, listing: bool, attempt: Attempt) -> Denied | None:
        response, identity = attempt.response, attempt.identity
        fault = sdk.fault_of(self.service, response)
        code = redact(fault.code)[:80]
        # To strangers, a private container is "not found" and a private account is a conflict.
        hidden = identity is ANONYMOUS and code in ("ResourceNotFound", "PublicAccessNotPermitted")
        if hidden or fault.kind is ClientAuthenticationError or response.status in (401, 403):
            status = f"HTTP {response.status} {code}".rstrip()
            fix = self._how_to_sign_in
            if identity is not ANONYMOUS:
                fix = fix_for(attempt, code, self.service, listing=listing)
            return Denied(f"access to {subject} is denied to {identity}: {status}", fix)
        if code in ("ContainerNotFound", "ShareNotFound"):
            raise NotFound(f"the {self.noun} of {self.uri} does not exist", f"check the {self.noun}'s name.")
        # A gateway's 404 has no code, and must not pass for an empty directory.
        absent = fault.kind is ResourceNotFoundError if code else response.status == 404 and not listing
        if absent or code == "ResourceTypeMismatch":
            return None
        if code == "InvalidHeaderValue" and fault.header in ("", "x-ms-version"):
            self._api_version = _OLDER_API_VERSION
        raise unreadable(subject, code) or failure(response, subject, detail=code)

    def _garbled(self) -> Transient:
        return Transient(f"{self.origin} does not answer as Azure Storage does", "check the endpoint.")


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()
