"""Reads gs://bucket/path. google-cloud-storage gives the addresses, and our transport sends the requests."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from urllib.parse import urlencode

from google.cloud import storage  # type: ignore[import-untyped]

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, NotFound, Transient, changed
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.client import HttpClient
from initializer.http.response import Response, pinned_body, range_header
from initializer.sources.base import Context, Source
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.gcs.auth import GIVE_CREDENTIALS, default_identities
from initializer.sources.gcs.errors import judge
from initializer.sources.gcs.objects import FIELDS, Listing, Object, checksum_in, entry_of, page_of
from initializer.sources.identity import ANONYMOUS, Identities, Identity
from initializer.sources.objectstore import Page, pages
from initializer.sources.pins import VERSION_ID, VersionedStore, split_pin
from initializer.sources.rest import parsed
from initializer.sources.sdk_environment import sdk_environment

T = TypeVar("T")

_BUCKET = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", re.I)
_API = "/storage/v1"
# As gsutil writes it. A generation is a timestamp, so a directory named `run#2` is not taken for one.
_GENERATION_SUFFIX = re.compile(r"(.*)#([0-9]{10,20})", re.DOTALL)
# In the order of the SDK's precedence.
_ENDPOINT_VARIABLES = ("STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE", "GOOGLE_CLOUD_UNIVERSE_DOMAIN")


@dataclass(frozen=True, kw_only=True)
class GcsConfig:
    endpoint: Url
    transport: HttpClient
    identities: Sequence[Identity]
    # Billed for reading a requester-pays bucket.
    user_project: str | None = None
    # Whether an object stored with `Content-Encoding: gzip` lands inflated.
    inflate: bool = True
    # Which wins when `a` is an object and `a/b` is too.
    prefers_directory: bool = True
    # The fix when no credentials work.
    how_to_sign_in: str = GIVE_CREDENTIALS


def create(url: Url, context: Context) -> Source:
    bucket, _, path = url.reveal().removeprefix("gs:").lstrip("/").partition("/")
    endpoint = default_endpoint(context.env)
    transport = context.transport()
    if endpoint.scheme == "https":
        identities, how_to_sign_in = default_identities(context, transport), GIVE_CREDENTIALS
    else:
        identities, how_to_sign_in = [ANONYMOUS], "use an https:// endpoint; no token is sent in the clear."
    config = GcsConfig(
        endpoint=endpoint,
        transport=transport,
        identities=identities,
        user_project=context.env.get("GOOGLE_CLOUD_QUOTA_PROJECT"),
        inflate=context.profile.inflates_gcs,
        prefers_directory=context.profile.prefers_gcs_directory,
        how_to_sign_in=how_to_sign_in,
    )
    return GcsSource(context, config, bucket, path)


def default_endpoint(env: Environment) -> Url:
    """Ask the SDK which endpoint these variables choose."""
    setting = next((name for name in _ENDPOINT_VARIABLES if name in env), "the endpoint")
    try:
        with sdk_environment(env):
            endpoint = storage.Client.create_anonymous_client().api_endpoint
    except ValueError as error:
        raise BadConfig(f"Google's SDK refuses its settings ({error})", f"correct {setting}.") from None
    return checked_endpoint(endpoint, setting, "http")


class GcsSource(VersionedStore):
    absent_version = "1"

    def __init__(self, context: Context, config: GcsConfig, bucket: str, path: str) -> None:
        super().__init__(context, path)
        if not _BUCKET.fullmatch(bucket):
            shown = Url(f"gs://{bucket}/{path}")
            raise BadConfig(f"{shown} names no valid bucket", "write the URI as gs://BUCKET/PATH.")
        self._bucket = storage.Bucket(None, bucket)
        self._api = str(config.endpoint).rstrip("/").removesuffix(_API) + _API
        self.uri = f"gs://{bucket}/{path}"
        self.origin = self._api + self._bucket.path
        self.prefers_directory = config.prefers_directory
        self._config = config
        self._identities = Identities(config.transport, config.identities)

    def snapshot(self) -> Snapshot:
        if not self.pinned:
            try:
                return super().snapshot()
            except (NotFound, Denied):
                # A name may hold `#` and `?`, so the path is tried as it is first.
                self.path, self.pinned = _split_generation(self.path)
                if not self.pinned:
                    raise
        return self.pinned_snapshot((self.path, *self.spellings()))

    def stat_version(self, key: str, version: str) -> Entry | None:
        if key in (".", ".."):
            return None  # No object has these names, and in a URL they would mean the bucket.
        if not (response := self._get(key, {"generation": version})):
            return None
        entry = entry_of(self._parsed(Object, response), self._config.inflate)
        self.pin_is_confirmed |= version == self.pinned == entry.version
        return replace(entry, version_id=version) if version else entry

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in pages(self.context.retry, partial(self._page, prefix, ""), self.uri):
            yield from page.entries

    def children(self, prefix: str) -> list[str]:
        return self._page(prefix, "/", "").names()

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        generation = _generation(entry)
        # Unless gzip is accepted, Google inflates a gzip-encoded object, ignores the range, and sends
        # bytes that the stored checksum does not describe.
        headers = {"accept-encoding": "gzip"} | range_header(start, end)
        response = self._get(entry.key, {"alt": "media", "generation": generation}, headers)
        if not response:
            raise changed(entry.key)
        if response.headers.get("x-goog-generation", generation) != generation:
            response.close()
            raise changed(entry.key)
        response.version_id = generation
        response.checksum = checksum_in(response.headers.get("x-goog-hash", ""))
        return pinned_body(response, entry, start, end)

    def probe(self, entry: Entry) -> None:
        found = self.stat_version(entry.key, _generation(entry))
        if found is None or found.version != _generation(entry):
            raise changed(entry.key)

    def _page(self, prefix: str, delimiter: str, token: str) -> Page:
        response = self._get(
            "", {"prefix": prefix, "delimiter": delimiter, "pageToken": token, "fields": FIELDS}
        )
        if not response:
            raise NotFound(f"the bucket of {self.uri} does not exist", "check the bucket's name.")
        return page_of(self._parsed(Listing, response), self._config.inflate)

    def _get(
        self, key: str, query: Mapping[str, str], headers: Mapping[str, str] | None = None
    ) -> Response | None:
        """Return None if there is no such object. An empty key asks for a listing."""
        terms = {**query, "userProject": self._config.user_project}
        try:
            path = self._bucket.blob(key).path if key else f"{self._bucket.path}/o"
            encoded = urlencode({name: value for name, value in terms.items() if value})
        except UnicodeError:
            raise BadConfig(f"{self.uri} is not UTF-8", "correct the URI.") from None
        subject = f"gs://{self._bucket.name}/{key}" if key else self.uri
        permission = "storage.objects.get" if key else "storage.objects.list"
        explain = partial(judge, subject, permission, self._config.how_to_sign_in)
        return self._identities.request(
            "GET", f"{self._api}{path}?{encoded}".rstrip("?"), headers or {}, explain
        )

    def _parsed(self, kind: type[T], response: Response) -> T:
        self.clock.update(response.headers)
        document = response.json()
        try:
            return parsed(kind, document, f"the answer of {self.origin}", "check the endpoint.")
        except BadConfig as error:
            # A gateway that is starting may answer with a document of its own.
            raise Transient(error.cause, error.fix) from None


def _split_generation(path: str) -> tuple[str, str]:
    """The path, and the generation that it ends in or "" if none."""
    if suffix := _GENERATION_SUFFIX.fullmatch(path):
        return suffix[1], suffix[2]
    path, generation = split_pin(path, f"generation|{VERSION_ID}")
    if generation and not re.fullmatch("[1-9][0-9]{0,19}", generation):
        raise BadConfig(f"{generation} is not a generation", "give the number that `gsutil ls -a` prints.")
    return path, generation or ""


def _generation(entry: Entry) -> str:
    return entry.version_id or entry.version or ""
