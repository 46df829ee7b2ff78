"""s3://, on AWS or any store that speaks its protocol."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qsl

from initializer.core.errors import BadConfig, InitializerError, NotFound, Transient, Unavailable
from initializer.core.log import log
from initializer.core.retry import Retry
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.base import Body, Context
from initializer.sources.objectstore import Page, pages
from initializer.sources.pins import VersionedStore
from initializer.sources.s3.checksums import bare_etag, is_hash
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.errors import S3ErrorResponse
from initializer.sources.s3.listing import NotAListing, parse_page, seconds_of
from initializer.sources.s3.objects import Objects, size_of
from initializer.sources.s3.uploads import Uploads

# MinIO stores no key with "//" or "..", and refuses to look for one.
_IMPOSSIBLE_NAME = ("XMinioInvalidObjectName", "XMinioInvalidResourceName", "KeyTooLongError")


class S3Source(VersionedStore):
    kind = "s3"
    absent_version = "00000000-0000-4000-8000-000000000000"
    # KServe reads the URI as a URL, whose query and fragment are no part of the path. This is tried last.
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
        # On a store with no versioning, the latest version is the one of this name.
        self.pin_is_confirmed = version_id == "null"
        self._use(S3Client(context, config, bucket))
        self._doubtful = config.doubtful
        # Until a listing has worked: a client with the doubtful settings, and one without.
        self._untried: list[S3Client] = []
        if config.without_doubtful:
            self._untried = [self._client, S3Client(context, config.without_doubtful, bucket)]
        self._list_type = {"list-type": "2"}
        self.origin = f"{self._client.endpoint or 's3:/'}/{bucket}"

    def _use(self, client: S3Client) -> None:
        self._client, self._objects = client, Objects(client, self._bucket)
        self._uploads = Uploads(client)

    def snapshot(self) -> Snapshot:
        found = self._try_both_clients() if self._untried else self._find()
        self._wait_for_dates(found)
        if not self._objects.are_transformed:
            return found
        served = (self.context.retry(partial(self._objects.as_served, entry)) for entry in found.entries)
        return replace(found, entries=tuple(served))

    def spellings(self) -> Iterator[str]:
        yield from super().spellings()
        yield from filter(None, [self.path_as_url])

    def _wait_for_dates(self, found: Snapshot) -> None:
        """Let the second pass in which an object was written, if only its date can show an overwrite."""
        if (now := self.now()) is not None:
            recent = (entry for entry in found.entries if now - 1 < (entry.modified or 0) <= now + 1)
            newest = max((entry.modified or 0 for entry in recent if not is_hash(entry.version)), default=0)
            self.context.retry.pause(newest + 1 - now)

    def _find(self) -> Snapshot:
        # Here, so that missing credentials are looked for once and not for each spelling.
        self.context.retry(self._client.route)
        if self.pinned:
            return self.pinned_snapshot((self.path, *self.spellings()))
        is_first, found = not self.last_reading, super().snapshot()
        if is_first and self.last_reading and self.last_reading[0] == self.path_as_url:
            log.warning("no key holds the URI's ? or #, so its path is taken to be %s", self.path_as_url)
        return found

    def _try_both_clients(self) -> Snapshot:
        """List with the doubtful settings and then without, once each, and keep whichever works."""
        patient, names, errors = self.context, self._doubtful, list[InitializerError]()
        impatient = replace(patient, retry=Retry(replace(patient.settings, max_attempts=1)))
        for client in self._untried:
            self._use(client)
            try:
                self.context = impatient
                found = self._find()
            except InitializerError as error:
                errors.append(error)
                continue
            finally:
                self.context = patient
            if errors:
                log.warning("going on without %s, as KServe does, because %s", names, errors[0].cause)
            self._untried = []
            return found
        first, second = errors
        cause = f"{second.cause} (with {names}: {first.cause})"
        # A name that does not resolve looks like an outage, so an answer about the bucket settles it.
        if isinstance(second, Unavailable) or (
            isinstance(first, Unavailable) and not isinstance(second, NotFound)
        ):
            raise Transient(cause, second.fix)
        raise type(second)(cause, second.fix)

    def stat_version(self, key: str, version: str) -> Entry | None:
        reply = self._client.head(key, {"versionId": version} if version else {}, {})
        if isinstance(reply, S3ErrorResponse):
            no_such_version = version and reply.status in (400, 405)
            if reply.code != "NoSuchBucket" and (
                reply.status == 404 or reply.code in _IMPOSSIBLE_NAME or no_such_version
            ):
                return None
            raise self._client.error(reply, self.uri)
        headers = reply.headers
        self.clock.update(headers)
        if headers.get("content-type", "").startswith("text/html") and "etag" not in headers:
            raise self._not_s3()
        self._objects.are_transformed |= headers.get("etag", "").startswith("W/")
        self.pin_is_confirmed |= version == self.pinned == headers.get("x-amz-version-id")
        etag = bare_etag(headers.get("etag", "")) or None
        modified = seconds_of(headers.get("last-modified", ""))
        return Entry("", key, size_of(reply), etag, version_id=version or None, modified=modified)

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in pages(self.context.retry, partial(self._page, {"prefix": prefix}), self.uri):
            yield from page.entries

    def children(self, prefix: str) -> list[str]:
        return self._page({"prefix": prefix, "delimiter": "/"}, "").names()

    def _page(self, query: dict[str, str], position: str) -> Page:
        query = query | dict(parse_qsl(position)) | {"encoding-type": "url"}
        reply = self._client.request("GET", None, query | self._list_type, {})
        if isinstance(reply, S3ErrorResponse) and reply.code in _IMPOSSIBLE_NAME:
            return Page([], [], "")
        if reply.status in (400, 405, 501) and self._list_type and not position:
            # KServe uses the first listing API, which is all that some older stores have.
            older = self._client.request("GET", None, query, {})
            if not isinstance(older, S3ErrorResponse):
                reply, self._list_type = older, {}
        if isinstance(reply, S3ErrorResponse):
            raise self._client.error(reply, self.uri)
        self.clock.update(reply.headers)
        try:
            return parse_page(reply.read())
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
