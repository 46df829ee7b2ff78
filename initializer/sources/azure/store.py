"""Writes to an Azure Blob container. The SDK splits a large file into blocks, and sends them in parallel."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from azure.core import MatchConditions
from azure.core.exceptions import AzureError
from azure.storage.blob import BlobClient, ContentSettings

from initializer.core.errors import Transient, Unavailable
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.sources.sdk_session import ReadResponse, SdkSession
from initializer.sources.store import NO_CACHE, PART_BYTES, Condition, Exists, KeyStore, parts_within_limit
from initializer.sources.target import Advance, ModelFile

if TYPE_CHECKING:
    from initializer.sources.azure.blob import BlobSource

_MAX_BLOCKS = 50_000
_COPY_POLL_SECONDS = 1.0


class BlobStore(KeyStore):
    """Sends an MD5 with each request, which Azure checks, and gives each blob the MD5 of all its bytes."""

    source: "BlobSource"

    def write(self, path: str, data: bytes, condition: Condition | None = None) -> bool:
        options: dict[str, Any] = {"overwrite": condition is None or condition.version is not None}
        if condition and condition.version is not None:
            options |= {"etag": f'"{condition.version}"', "match_condition": MatchConditions.IfNotModified}
        settings = ContentSettings("application/json", cache_control=NO_CACHE)
        blob = self._blob(path, retries=False, max_single_put_size=len(data))
        try:
            self._ask(
                partial(blob.upload_blob, data, content_settings=settings, validate_content=True, **options)
            )
        except Exists:
            return False
        return True

    def upload(self, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        block_bytes, streams = parts_within_limit(file.size, _MAX_BLOCKS, streams)
        blob = self._blob(path, max_single_put_size=PART_BYTES, max_block_size=block_bytes)
        # Azure computes the MD5 of a blob that comes in one request. That of any other must be given to it.
        settings = ContentSettings(content_md5=_md5_of(file) if file.size > PART_BYTES else None)
        counted = 0

        def count(sent: int, _: int | None) -> None:
            nonlocal counted
            advance(sent - counted)
            counted = sent

        self._ask(
            lambda: blob.upload_blob(
                file.open(),
                length=file.size,
                content_settings=settings,
                validate_content=True,
                max_concurrency=streams,
                progress_hook=count,
            )
        )

    def copy(self, original: Entry, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        blob = self._blob(path)
        start = partial(
            blob.start_copy_from_url,
            self._blob(original.path).url,
            source_etag=f'"{original.version}"',
            source_match_condition=MatchConditions.IfNotModified,
            match_condition=MatchConditions.IfMissing,
        )
        status = self._ask(start)["copy_status"]
        while status == "pending":
            self.context.retry.pause(_COPY_POLL_SECONDS)
            status = self._ask(blob.get_blob_properties).copy.status
        if status != "success":
            raise Unavailable(f"Azure's copy to {self.uri_of(path)} has {status}")

    def _blob(self, path: str, *, retries: bool = True, **options: Any) -> Any:
        """Return the SDK's client for a blob. The source adds the credential to each request."""
        source, key = self.source, self.key_of(path)

        def send(method: str, url: Url, headers: dict[str, str], body: bytes | None) -> ReadResponse:
            attempt = partial(source.send_write, key, method, url, headers, body)
            return self.context.retry(attempt) if retries else attempt()

        session = SdkSession(send)
        return BlobClient(source.endpoint, source.container, key, session=session, retry_total=0, **options)

    def _ask(self, call: Callable[[], Any]) -> Any:
        """Make an SDK call. Error responses are raised before it sees them, but it may reject a success."""
        try:
            return call()
        except AzureError:
            cause = f"{self.source.origin} does not answer as Azure Storage does"
            raise Transient(cause, "check the endpoint.") from None


def _md5_of(file: ModelFile) -> bytearray:
    md5, reader = hashlib.md5(usedforsecurity=False), file.open()
    while chunk := reader.read(2**20):
        md5.update(chunk)
    return bytearray(md5.digest())
