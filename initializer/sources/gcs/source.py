"""Reads gs://bucket/path through the JSON API."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from urllib.parse import quote, urlencode

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.redaction import redact_url
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.net.response import Response, changed, failure, pinned_body, range_header
from initializer.net.transport import Transport, origin_of
from initializer.sources.base import Context, Source
from initializer.sources.gcs.auth import GIVE_CREDENTIALS, default_identities
from initializer.sources.gcs.objects import FIELDS, Listing, Object, entry_of
from initializer.sources.identity import ANONYMOUS, Identities, Identity
from initializer.sources.objectstore import ObjectStore
from initializer.sources.paging import Page, pages
from initializer.sources.replies import parsed

T = TypeVar("T")

ENDPOINT = "https://storage.googleapis.com"

_BUCKET = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", re.I)


@dataclass(frozen=True, kw_only=True)
class GcsConfig:
    endpoint: str
    transport: Transport
    identities: Sequence[Identity]
    # Billed for reading a requester-pays bucket.
    user_project: str | None = None
    # Whether an object stored with `Content-Encoding: gzip` lands inflated.
    inflate: bool = True
    # Which wins when `a` is an object and `a/b` is too.
    prefers_folder: bool = True
    # The fix when no credentials work.
    how_to_sign_in: str = GIVE_CREDENTIALS


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    bucket, _, path = uri.removeprefix("gs:").lstrip("/").partition("/")
    endpoint = context.env.first("STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE") or ENDPOINT
    endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
    # A token never travels in the clear.
    secure = origin_of(endpoint).scheme == "https"
    transport = context.transport()
    config = GcsConfig(
        endpoint=endpoint,
        transport=transport,
        identities=default_identities(context, transport) if secure else [ANONYMOUS],
        user_project=context.env.get("GOOGLE_CLOUD_QUOTA_PROJECT"),
        inflate=context.profile.inflates_gcs,
        prefers_folder=context.profile.prefers_gcs_folder,
    )
    return GcsSource(context, config, bucket, path)


class GcsSource(ObjectStore):
    def __init__(self, context: Context, config: GcsConfig, bucket: str, path: str) -> None:
        super().__init__(context, path)
        if not _BUCKET.fullmatch(bucket):
            name = bucket.rpartition("@")[2]
            raise BadConfig(f"{name!r} is not a bucket's name", "write the URI as gs://BUCKET/PATH.")
        self.uri = f"gs://{bucket}/{path}"
        endpoint = redact_url(config.endpoint).rstrip("/").removesuffix("/storage/v1")
        self.origin = f"{endpoint}/storage/v1/b/{bucket}"
        self.prefers_folder = config.prefers_folder
        self._config = config
        self._identities = Identities(config.transport, config.identities, partial(_refusal, config))
        self._bucket = bucket

    def stat(self, key: str, generation: str | None = None) -> Entry | None:
        if key in (".", ".."):
            return None  # No object has these names, and in a URL they would mean the bucket.
        response = self._get(key, {"generation": generation})
        if response.status == 404:
            response.error_text()
            return None
        return entry_of(self._parsed(Object, response), self._config.inflate)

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
        if response.headers.get("x-goog-generation", generation) != generation:
            response.close()
            raise changed(entry.key)
        response.version_id = generation
        return pinned_body(response, entry, start, end)

    def probe(self, entry: Entry) -> None:
        found = self.stat(entry.key, _generation(entry))
        if found is None or found.version != _generation(entry):
            raise changed(entry.key)

    def _page(self, prefix: str, delimiter: str, token: str) -> Page:
        query = {"prefix": prefix, "delimiter": delimiter, "pageToken": token, "fields": FIELDS}
        response = self._get("", query)
        if response.status == 404:
            response.error_text()
            raise NotFound(f"the bucket of {self.uri} does not exist", "check the bucket's name.")
        listing = self._parsed(Listing, response)
        entries = [entry_of(item, self._config.inflate) for item in listing.get("items", ())]
        return Page(entries, listing.get("prefixes", []), listing.get("nextPageToken") or "")

    def _get(
        self, key: str, query: Mapping[str, str | None], headers: dict[str, str] | None = None
    ) -> Response:
        """Return a success or a 404, and raise for the rest. An empty key asks for a listing."""
        terms = {name: value for name, value in query.items() if value}
        if self._config.user_project:
            terms["userProject"] = self._config.user_project
        try:
            url = f"{self.origin}/o{key and '/'}{quote(key, safe='')}?{urlencode(terms)}".rstrip("?")
        except UnicodeError:
            raise BadConfig(f"{self.uri} is not UTF-8", "correct the URI.") from None
        subject = f"gs://{self._bucket}/{key}" if key else self.uri
        response = self._identities.request("GET", url, headers or {}, subject)
        if response.status not in (200, 206, 404):
            raise _failure(response, subject)
        return response

    def _parsed(self, kind: type[T], response: Response) -> T:
        document = response.json()
        try:
            return parsed(kind, document, f"the answer of {self.origin}", "check the endpoint.")
        except BadConfig as error:
            # A gateway that is starting may answer with a document of its own.
            raise Transient(error.cause, error.fix) from None


def _failure(response: Response, subject: str) -> InitializerError:
    message = _message(response)
    if response.status == 400 and "requester pays" in message.lower():
        return Denied(
            f"{subject} is in a requester-pays bucket",
            "name the project to bill in GOOGLE_CLOUD_QUOTA_PROJECT (for rclone, user_project).",
        )
    if response.status == 400 and "customer-supplied encryption key" in message.lower():
        return Denied(
            f"{subject} is encrypted with a customer-supplied key",
            "store it under a Google-managed or Cloud KMS key.",
        )
    return failure(response, subject, detail=message)


def _generation(entry: Entry) -> str:
    return entry.version_id or entry.version or ""


def _message(response: Response) -> str:
    """Metadata requests explain a failure in JSON, and downloads in plain text."""
    text = response.error_text()
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        text = "" if text.lstrip().startswith("<") else text
    return text.strip()[:400]


def _refusal(config: GcsConfig, response: Response, identity: Identity, subject: str) -> Denied | None:
    if response.status not in (401, 403):
        return None
    detail = f" ({message})" if (message := _message(response)) else ""
    grant = "grant it roles/storage.objectViewer on the bucket."
    return Denied(
        f"access to {subject} is denied to {identity.name}: HTTP {response.status}{detail}",
        config.how_to_sign_in if identity is ANONYMOUS or response.status == 401 else grant,
    )
