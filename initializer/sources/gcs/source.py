"""The source for gs://bucket/path."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, NotFound, changed
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.response import Response, pinned_body, range_header
from initializer.sources.base import Context, Source, read_small
from initializer.sources.credentials import ANONYMOUS
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.gcs.auth import GIVE_CREDENTIALS, QUOTA_PROJECT, default_credentials
from initializer.sources.gcs.client import GcsClient, GcsConfig
from initializer.sources.objectstore import Page, pages
from initializer.sources.pins import VERSION_ID, VersionedStore, split_pin

if TYPE_CHECKING:
    from initializer.sources.store import Store

_BUCKET = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", re.I)
# As gsutil writes it. A generation is a timestamp, so a directory named `run#2` is not taken for one.
_GENERATION_SUFFIX = re.compile(r"(.*)#([0-9]{10,20})", re.DOTALL)
_LISTED_FIELDS = (
    "items(name,size,generation,crc32c,md5Hash,contentEncoding,timeCreated,updated),prefixes,nextPageToken"
)


def create(url: Url, context: Context) -> Source:
    bucket, _, path = url.reveal().removeprefix("gs:").lstrip("/").partition("/")
    endpoint = _endpoint(context.env)
    http = context.http_client()
    if endpoint.scheme == "https":
        credentials, how_to_sign_in = default_credentials(context, http), GIVE_CREDENTIALS
    else:
        credentials, how_to_sign_in = [ANONYMOUS], "use an https:// endpoint; no token is sent in the clear."
    config = GcsConfig(
        endpoint=endpoint,
        http=http,
        credentials=credentials,
        user_project=context.env.get(QUOTA_PROJECT),
        inflate=context.profile.inflates_gcs,
        prefers_directory=context.profile.prefers_gcs_directory,
        how_to_sign_in=how_to_sign_in,
    )
    return GcsSource(context, config, bucket, path)


def _endpoint(env: Environment) -> Url:
    """Return the endpoint that the SDK's variables choose, in the SDK's order of precedence."""
    for variable in ("STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE"):
        if variable in env:
            return checked_endpoint(env[variable], variable, "http")
    variable = "GOOGLE_CLOUD_UNIVERSE_DOMAIN"
    return checked_endpoint(f"https://storage.{env.get(variable, 'googleapis.com')}", variable)


class GcsSource(VersionedStore):
    """One object or directory in a bucket. An entry's version is the object's generation."""

    absent_version = "1"

    def __init__(self, context: Context, config: GcsConfig, bucket: str, path: str) -> None:
        super().__init__(context, path)
        self.uri = f"gs://{bucket}/{path}"
        if not _BUCKET.fullmatch(bucket):
            raise BadConfig(f"{Url(self.uri)} names no valid bucket", "write the URI as gs://BUCKET/PATH.")
        if re.search("[\ud800-\udfff]", path):
            raise BadConfig(f"{self.uri} is not UTF-8", "correct the URI.")
        self._bucket = bucket
        self._inflate = config.inflate
        self._client = GcsClient(config, bucket, self.clock, context.retry)
        self.origin = self._client.bucket_url
        self.prefers_directory = config.prefers_directory

    def snapshot(self) -> Snapshot:
        if not self.pinned:
            try:
                return super().snapshot()
            except (NotFound, Denied):
                # A name may hold `#` and `?`, so they mark a generation only if no object has that name.
                self.path, self.pinned = _split_generation(self.path)
                if not self.pinned:
                    raise
        return self.pinned_snapshot((self.path, *self.spellings()))

    def stat_version(self, key: str, version: str) -> Entry | None:
        if key in (".", ".."):
            return None  # No object has these names, and in a URL they would mean the bucket.

        def get(bucket: Any) -> Entry | None:
            blob = bucket.get_blob(key, generation=version or None, retry=None)
            return blob and entry_of(blob, self._inflate)

        if not (entry := self._client.call(get, f"gs://{self._bucket}/{key}", "storage.objects.get")):
            return None
        self.pin_is_confirmed |= version == self.pinned == entry.version
        return replace(entry, version_id=version) if version else entry

    @property
    def directory_key(self) -> str | None:
        return None if self.pinned else self.key_as_directory()

    def read_key(self, key: str, max_bytes: int) -> bytes | None:
        response = self._client.download(key, "", {})
        return read_small(response, max_bytes) if response else None

    def store(self) -> "Store":
        from initializer.sources.gcs.store import GcsStore

        if self.directory_key is None:
            raise self.not_a_directory()
        return GcsStore(self, self.context, self._client)

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in pages(self.context.retry, partial(self._page, prefix, None), self.uri):
            yield from page.entries

    def children(self, prefix: str) -> list[str]:
        return self._page(prefix, "/", "").names()

    def _page(self, prefix: str, delimiter: str | None, token: str) -> Page:
        def list_page(bucket: Any) -> Page:
            listing = bucket.list_blobs(
                prefix=prefix or None,
                delimiter=delimiter,
                page_token=token or None,
                fields=_LISTED_FIELDS,
                retry=None,
            )
            page = next(listing.pages)
            entries = [entry_of(blob, self._inflate) for blob in page]
            return Page(entries, list(map(str, page.prefixes)), str(listing.next_page_token or ""))

        if not (page := self._client.call(list_page, self.uri, "storage.objects.list")):
            raise NotFound(f"the bucket of {self.uri} does not exist", "check the bucket's name.")
        return page

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        generation = _generation(entry)
        # Unless gzip is accepted, Google inflates a gzip-encoded object, ignores the range, and sends
        # bytes that the stored checksum does not describe.
        headers = {"accept-encoding": "gzip"} | range_header(start, end)
        if not (response := self._client.download(entry.key, generation, headers)):
            raise changed(entry.key)
        if generation and response.headers.get("x-goog-generation", generation) != generation:
            response.close()
            raise changed(entry.key)
        response.version_id = generation or None
        response.checksum = checksum_in(response.headers.get("x-goog-hash", ""))
        return pinned_body(response, entry, start, end)

    def probe(self, entry: Entry) -> None:
        found = self.stat_version(entry.key, _generation(entry))
        if found is None or _generation(entry) not in ("", found.version):
            raise changed(entry.key)


def entry_of(blob: Any, inflate: bool) -> Entry:
    """Return the entry for one of the SDK's Blobs. Raise ValueError if it cannot describe a real object."""
    name, size, generation = blob.name, blob.size, blob.generation
    if not (name and name.encode()):
        raise ValueError("an object has no name")
    if size is None or not 0 <= size < 2**63:
        raise ValueError("an object has no valid size")
    if generation is None or not 0 <= generation < 2**64:
        raise ValueError("an object has no valid generation")
    gzipped = size > 0 and (blob.content_encoding or "").lower() == "gzip"
    return Entry(
        name,
        name,
        size,
        str(generation),
        _best_checksum(blob.crc32c, blob.md5_hash),
        encoding="gzip" if inflate and gzipped else "plain",
        modified=_written_at(blob),
    )


def _written_at(blob: Any) -> float | None:
    """Return when this generation was written. `updated` may be later: it changes with the storage class."""
    try:
        moment = blob.time_created or blob.updated
    except ValueError:  # The SDK reads only Google's own form of a date, and emulators write others.
        return None
    return moment.timestamp() if moment else None


def checksum_in(header: str) -> Checksum | None:
    """Read `x-goog-hash`, which describes the whole stored object even in the response to a range."""
    hashes = dict(part.strip().partition("=")[::2] for part in header.split(","))
    return _best_checksum(hashes.get("crc32c"), hashes.get("md5"))


def _best_checksum(crc32c: str | None, md5: str | None) -> Checksum | None:
    """Prefer CRC32C: it is ten times cheaper than MD5, and composite objects have nothing else."""
    if len(value := _decoded(crc32c)) == 4:
        return Checksum("crc32c", value)
    return Checksum("md5", value) if len(value := _decoded(md5)) == 16 else None


def _decoded(text: str | None) -> bytes:
    try:
        return base64.b64decode(text or "")
    except ValueError:
        return b""


def _split_generation(path: str) -> tuple[str, str]:
    """Return the path, and the generation that it ends in, or "" if it has none."""
    if suffix := _GENERATION_SUFFIX.fullmatch(path):
        return suffix[1], suffix[2]
    path, generation = split_pin(path, f"generation|{VERSION_ID}")
    if generation and not re.fullmatch("[1-9][0-9]{0,19}", generation):
        raise BadConfig(f"{generation} is not a generation", "give the number that `gsutil ls -a` prints.")
    return path, generation or ""


def _generation(entry: Entry) -> str:
    return entry.version_id or entry.version or ""
