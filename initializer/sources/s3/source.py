"""The source for s3:// URIs, on Amazon or on any store that speaks its protocol."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import parse_qsl

from initializer.core.errors import BadConfig, InitializerError, NotFound, Transient, Unavailable
from initializer.core.log import log
from initializer.core.retry import Retry
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.base import Body, Context, read_small
from initializer.sources.objectstore import Page, pages
from initializer.sources.pins import VersionedStore
from initializer.sources.s3.checksums import bare_etag, is_hash
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.errors import S3ErrorResponse
from initializer.sources.s3.listing import NotAListing, parse_page, seconds_of
from initializer.sources.s3.objects import ObjectReader, size_of
from initializer.sources.s3.uploads import UploadFinder

if TYPE_CHECKING:
    from initializer.sources.store import Store

T = TypeVar("T")

# MinIO stores no key with "//" or "..", and refuses to look for one.
_INVALID_KEY_CODES = ("XMinioInvalidObjectName", "XMinioInvalidResourceName", "KeyTooLongError")


class S3Source(VersionedStore):
    """One object or directory in a bucket."""

    kind = "s3"
    absent_version = "00000000-0000-4000-8000-000000000000"
    # The path without what follows `?` or `#`, as KServe reads it. This spelling is tried last.
    path_as_url: str | None = None

    def __init__(
        self, context: Context, config: S3Config, bucket: str, path: str, version_id: str = ""
    ) -> None:
        super().__init__(context, path)
        self.uri = str(Url(f"s3://{bucket}/{path}")) + (f"?versionId={version_id}" if version_id else "")
        if re.search("[\ud800-\udfff]", f"{bucket}{path}{version_id}"):
            raise BadConfig(f"{self.uri} is not UTF-8, as every key is", "correct the URI.")
        self._bucket = bucket
        self.pinned = version_id
        # A store with no versioning calls the latest version "null".
        self.pin_is_confirmed = version_id == "null"
        self._use(S3Client(context, config, bucket))
        self._ambiguous_flags = config.ambiguous_flags
        # Until a listing has worked: a client with the ambiguous flags on, and one with them off.
        self._untried_clients: list[S3Client] = []
        if config.fallback:
            self._untried_clients = [self._client, S3Client(context, config.fallback, bucket)]
        self._list_type = {"list-type": "2"}
        self.origin = f"{self._client.endpoint or 's3:/'}/{bucket}"

    def _use(self, client: S3Client) -> None:
        self._client, self._objects = client, ObjectReader(client, self._bucket)
        self._uploads = UploadFinder(client)

    def snapshot(self) -> Snapshot:
        found = self._try_both_clients(self._find) if self._untried_clients else self._find()
        self._wait_for_dates(found)
        if not self._objects.are_transformed:
            return found
        served = (self.context.retry(partial(self._objects.as_served, entry)) for entry in found.entries)
        return replace(found, entries=tuple(served))

    def spellings(self) -> Iterator[str]:
        yield from super().spellings()
        yield from filter(None, [self.path_as_url])

    def _wait_for_dates(self, found: Snapshot) -> None:
        """Wait until the second in which an object was written is over, if its ETag is not a hash.

        Only the date shows that such an object was overwritten, and dates have whole seconds.
        """
        if (now := self.now()) is not None:
            recent = (entry for entry in found.entries if now - 1 < (entry.modified or 0) <= now + 1)
            newest = max((entry.modified or 0 for entry in recent if not is_hash(entry.version)), default=0)
            self.context.retry.pause(newest + 1 - now)

    def _find(self) -> Snapshot:
        # Resolve the route first, so that missing credentials are looked for once and not for each spelling.
        self.context.retry(self._client.route)
        if self.pinned:
            return self.pinned_snapshot((self.path, *self.spellings()))
        is_first, found = not self.last_reading, super().snapshot()
        if is_first and self.last_reading and self.last_reading[0] == self.path_as_url:
            log.warning("no key holds the URI's ? or #, so its path is taken to be %s", self.path_as_url)
        return found

    def _try_both_clients(self, list_once: Callable[[], T]) -> T:
        """List with the ambiguous flags on and then off, once each, and keep the client that works."""
        retrying, names, errors = self.context, self._ambiguous_flags, list[InitializerError]()
        single_attempt = replace(retrying, retry=Retry(replace(retrying.settings, max_attempts=1)))
        for client in self._untried_clients:
            self._use(client)
            try:
                self.context = single_attempt
                found = list_once()
            except InitializerError as error:
                errors.append(error)
                continue
            finally:
                self.context = retrying
            if errors:
                log.warning("going on without %s, as KServe does, because %s", names, errors[0].cause)
            self._untried_clients = []
            return found
        first, second = errors
        cause = f"{second.cause} (with {names}: {first.cause})"
        # A virtual host that does not resolve looks like an outage, so "not found" from the second wins.
        if isinstance(second, Unavailable) or (
            isinstance(first, Unavailable) and not isinstance(second, NotFound)
        ):
            raise Transient(cause, second.fix)
        raise type(second)(cause, second.fix)

    def stat_version(self, key: str, version: str) -> Entry | None:
        response = self._client.head(key, {"versionId": version} if version else {}, {})
        if isinstance(response, S3ErrorResponse):
            no_such_version = version and response.status in (400, 405)
            if response.code != "NoSuchBucket" and (
                response.status == 404 or response.code in _INVALID_KEY_CODES or no_such_version
            ):
                return None
            raise self._client.error(response, self.uri)
        headers = response.headers
        self.clock.update(headers)
        if _is_web_page(headers):
            raise self._not_s3()
        self._objects.are_transformed |= headers.get("etag", "").startswith("W/")
        self.pin_is_confirmed |= version == self.pinned == headers.get("x-amz-version-id")
        etag = bare_etag(headers.get("etag", "")) or None
        modified = seconds_of(headers.get("last-modified", ""))
        return Entry("", key, size_of(response), etag, version_id=version or None, modified=modified)

    @property
    def directory_key(self) -> str | None:
        return None if self.pinned else self.key_as_directory()

    def read_key(self, key: str, max_bytes: int) -> bytes | None:
        if self._untried_clients:
            with contextlib.suppress(InitializerError):
                return self._read_with(self._untried_clients[0], key, max_bytes)
            return self._read_with(self._untried_clients[1], key, max_bytes)
        return self._read_with(self._client, key, max_bytes)

    def _read_with(self, client: S3Client, key: str, max_bytes: int) -> bytes | None:
        response = client.request("GET", key, {}, {})
        if isinstance(response, S3ErrorResponse):
            if response.status == 404 or response.code in _INVALID_KEY_CODES:
                return None
            raise client.error(response, f"s3://{self._bucket}/{key}")
        data = read_small(response, max_bytes)
        if _is_web_page(response.headers):
            raise self._not_s3()
        if self._untried_clients:
            self._use(client)
            self._untried_clients = []
        return data

    def store(self) -> "Store":
        from initializer.sources.s3.store import S3Store

        if self.directory_key is None:
            raise self.not_a_directory()
        if self._untried_clients:
            list_once = partial(self.children, f"{self.directory_key}/".lstrip("/"))
            self.context.retry(partial(self._try_both_clients, list_once))
        return S3Store(self, self.context, self._client, self._bucket)

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in pages(self.context.retry, partial(self._page, {"prefix": prefix}), self.uri):
            yield from page.entries

    def children(self, prefix: str) -> list[str]:
        return self._page({"prefix": prefix, "delimiter": "/"}, "").names()

    def _page(self, query: dict[str, str], position: str) -> Page:
        """List one page. `position` is the token of the page before, or "" for the first."""
        query = query | dict(parse_qsl(position)) | {"encoding-type": "url"}
        response = self._client.request("GET", None, query | self._list_type, {})
        if isinstance(response, S3ErrorResponse) and response.code in _INVALID_KEY_CODES:
            return Page([], [], "")
        if response.status in (400, 405, 501) and self._list_type and not position:
            # Some older stores have only the first version of ListObjects, which is the one that KServe uses.
            older = self._client.request("GET", None, query, {})
            if not isinstance(older, S3ErrorResponse):
                response, self._list_type = older, {}
        if isinstance(response, S3ErrorResponse):
            raise self._client.error(response, self.uri)
        self.clock.update(response.headers)
        try:
            return parse_page(response.read())
        except NotAListing:
            raise self._not_s3() from None
        except ValueError as error:
            raise Transient(f"the listing of {self.uri} cannot be read, as {error}") from None

    def unfinished_uploads(self, keys: Sequence[str] = ()) -> list[tuple[str, float]]:
        key, is_directory = self.last_reading or ("", False)
        if not is_directory:
            return []
        prefix = f"{key}/" if key else ""
        return [(name.removeprefix(prefix), date) for name, date in self._uploads.below(prefix, keys)]

    def _not_s3(self) -> BadConfig:
        return BadConfig(
            f"{self._client.endpoint or 'the endpoint'} does not answer as S3 does",
            "set AWS_ENDPOINT_URL to the API's port (MinIO's is 9000), and not to a console's.",
        )

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        return self._objects.open(entry, start, end)

    def probe(self, entry: Entry) -> None:
        self._objects.head(entry)

    def checksum(self, entry: Entry) -> Checksum | None:
        return self._objects.checksum(entry)

    def other_checksums(self, entry: Entry, failed: Checksum) -> Iterable[Checksum]:
        return self._objects.other_checksums(entry, failed)


def _is_web_page(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").startswith("text/html") and "etag" not in headers
