"""gs://bucket/path. google-cloud-storage lists and describes objects; their bytes come over our transport."""

import base64
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote, unquote, urlencode

from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage  # type: ignore[import-untyped]

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.redaction import redact_url
from initializer.core.types import Checksum, Encoding, Entry
from initializer.core.urls import Url
from initializer.net.response import Response, changed, failure, pinned_body, range_header
from initializer.net.transport import Transport, origin_of
from initializer.sources.base import Context, Source
from initializer.sources.gcs.auth import GIVE_CREDENTIALS, default_identities
from initializer.sources.identity import ANONYMOUS, Identities, Identity
from initializer.sources.objectstore import ObjectStore
from initializer.sources.paging import Page, pages
from initializer.sources.sdk_session import SdkSession

ENDPOINT = "https://storage.googleapis.com"

_BUCKET = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", re.I)
_LISTED = "items(name,size,generation,crc32c,md5Hash,contentEncoding),prefixes,nextPageToken"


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
        # Credentials are added in `_send`, where a refused identity can give way to the next.
        client = storage.Client(
            project=None,
            credentials=AnonymousCredentials(),  # type: ignore[no-untyped-call]
            _http=SdkSession(self._send),
            client_options={"api_endpoint": endpoint},
        )
        # Otherwise a thread reads the bucket's own metadata, for traces; a reader's role does not allow it.
        client._bucket_metadata_cache = None
        self._bucket = client.bucket(bucket, user_project=config.user_project or None)

    def stat(self, key: str, generation: str | None = None) -> Entry | None:
        if key in (".", ".."):
            return None  # No object has these names, and in a URL they would mean the bucket.
        with self._answers():
            blob = self._bucket.get_blob(key, generation=generation, retry=None)
            return None if blob is None else self._entry(blob)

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
        query = {"alt": "media", "generation": generation, "userProject": self._config.user_project}
        encoded = urlencode({name: value for name, value in query.items() if value})
        response = self._send("GET", f"{self.origin}/o/{quote(entry.key, safe='')}?{encoded}", headers)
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
        with self._answers():
            listing = self._bucket.list_blobs(
                prefix=prefix or None,
                delimiter=delimiter or None,
                page_token=token or None,
                fields=_LISTED,
                retry=None,
            )
            page = next(listing.pages)
            entries = [self._entry(blob) for blob in page]
            return Page(entries, list(map(str, page.prefixes)), str(listing.next_page_token or ""))

    def _entry(self, blob: storage.Blob) -> Entry:
        if not blob.name or blob.size is None or blob.generation is None:
            raise ValueError
        inflate = self._config.inflate and blob.size > 0 and str(blob.content_encoding).lower() == "gzip"
        encoding: Encoding = "gzip" if inflate else "plain"
        return Entry(
            blob.name, blob.name, blob.size, str(blob.generation), _checksum(blob), encoding=encoding
        )

    def _send(self, method: str, url: str, headers: dict[str, str], body: bytes | None = None) -> Response:
        """Returns a success or a 404, and raises for the rest."""
        key = unquote(url.partition("?")[0].removeprefix(f"{self.origin}/o").lstrip("/"))
        subject = f"gs://{self._bucket.name}/{key}" if key else self.uri
        response = self._identities.request(method, url, headers, subject)
        if response.status not in (200, 206, 404):
            raise _failure(response, subject)
        return response

    @contextlib.contextmanager
    def _answers(self) -> Iterator[None]:
        """Turns what the SDK raises into our errors."""
        try:
            yield
        except exceptions.NotFound:
            raise NotFound(f"the bucket of {self.uri} does not exist", "check the bucket's name.") from None
        except UnicodeError:
            raise BadConfig(f"{self.uri} is not UTF-8", "correct the URI.") from None
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            raise Transient(
                f"{self.origin} does not answer as Cloud Storage does", "check the endpoint."
            ) from None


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


def _checksum(blob: storage.Blob) -> Checksum | None:
    """CRC32C is ten times cheaper than MD5, and composite objects have nothing else."""
    if len(crc := base64.b64decode(blob.crc32c or "")) == 4:
        return Checksum("crc32c", crc)
    return Checksum("md5", md5) if len(md5 := base64.b64decode(blob.md5_hash or "")) == 16 else None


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
