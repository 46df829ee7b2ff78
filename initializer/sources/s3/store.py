"""Writes to an S3 bucket. s3transfer splits a large file into parts, and sends or copies them in parallel."""

import base64
import hashlib
from typing import TYPE_CHECKING, Any

from s3transfer.manager import TransferConfig, TransferManager  # type: ignore[import-untyped]
from s3transfer.subscribers import BaseSubscriber  # type: ignore[import-untyped]

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log
from initializer.core.types import Entry
from initializer.sources.base import Context
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.errors import S3ErrorResponse
from initializer.sources.store import NO_CACHE, PART_BYTES, Condition, Exists, KeyStore, parts_within_limit
from initializer.sources.target import Advance, ModelFile

if TYPE_CHECKING:
    from initializer.sources.s3.source import S3Source

_MAX_PARTS = 10_000
# One request may copy 5 GiB, but must also end within the read timeout.
_COPY_PART_BYTES = 128 * 2**20
_CONDITIONS = ("IfNoneMatch", "IfMatch")
_DAMAGED_CODES = ("BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch", "IncompleteBody")
_SHA256 = {"ChecksumAlgorithm": "SHA256"}


class S3Store(KeyStore):
    """Sends a SHA-256 with each object or part, which the store checks and keeps."""

    def __init__(self, source: "S3Source", context: Context, client: S3Client, bucket: str) -> None:
        super().__init__(source, context)
        self._client = client
        self._bucket = bucket
        self._sends_conditions = True

    @property
    def sdk_meta(self) -> Any:
        """The SDK client's description of itself, with its settings."""
        return self._client.route().client.meta

    @property
    def _sends_checksums(self) -> bool:
        """False under the SDK's switch for stores that refuse them. The signature then covers the bytes."""
        return bool(self.sdk_meta.config.request_checksum_calculation == "when_supported")

    def write(self, path: str, data: bytes, condition: Condition | None = None) -> bool:
        options = {"ContentType": "application/json", "CacheControl": NO_CACHE}
        if condition:
            options |= {"IfNoneMatch": "*"} if condition.version is None else _if_match(condition.version)
        try:
            self._put(path, data, hashlib.sha256(data).digest(), options)
        except Exists:
            return False
        return True

    def upload(self, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        if file.size <= PART_BYTES:
            data, sha256 = file.open().read(), bytes.fromhex(file.sha256)
            self.context.retry(lambda: self._put(path, data, sha256, {"IfNoneMatch": "*"}))
            advance(file.size)
            return
        part_bytes, streams = parts_within_limit(file.size, _MAX_PARTS, streams)
        with self._manager(part_bytes, streams, advance) as manager:
            options = dict(_SHA256) if self._sends_checksums else {}
            manager.upload(
                file.open(), self._bucket, self.key_of(path), options, [_Known(file.size)]
            ).result()

    def copy(self, original: Entry, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        def copy_with(options: dict[str, str]) -> None:
            source, etag = {"Bucket": self._bucket, "Key": original.key}, f'"{original.version}"'
            options = options | {"CopySourceIfMatch": etag}
            with self._manager(_COPY_PART_BYTES, streams, advance) as manager:
                known = [_Known(file.size, etag)]
                manager.copy(source, self._bucket, self.key_of(path), options, known).result()

        if self._sends_checksums:
            try:
                return copy_with(_SHA256)
            except BadConfig as error:  # MinIO computes no checksum for a part that it copies.
                log.debug("%s; copying without a checksum", error.cause)
        return copy_with({})

    def _manager(self, part_bytes: int, streams: int, advance: Advance) -> Any:
        config = TransferConfig(
            multipart_threshold=part_bytes + 1,
            multipart_chunksize=part_bytes,
            max_request_concurrency=streams,
            max_submission_concurrency=1,
            max_in_memory_upload_chunks=streams,
        )
        return TransferManager(_TransferClient(self, advance), config)

    def _put(self, path: str, data: bytes, sha256: bytes, options: dict[str, str]) -> None:
        if self._sends_checksums:
            options = options | {"ChecksumSHA256": base64.b64encode(sha256).decode()}
        self.call("put_object", {"Key": self.key_of(path), "Body": data, **options})

    def call(self, operation: str, parameters: dict[str, Any], *, signs_body: bool = True) -> dict[str, Any]:
        """Make one attempt at a call that writes. Raise Exists if its condition fails."""
        conditions = [name for name in _CONDITIONS if name in parameters]
        if not self._sends_conditions:
            parameters = {name: value for name, value in parameters.items() if name not in conditions}
        result = self._client.write(operation, parameters, signs_body=signs_body)
        if not isinstance(result, S3ErrorResponse):
            return result
        if result.status == 501 and any(name in parameters for name in conditions):
            # Such a store is then no different from one that ignores conditions, which `push` looks for.
            self._sends_conditions = False
            return self.call(operation, parameters, signs_body=signs_body)
        is_gone = result.code == "NoSuchKey" and "IfMatch" in parameters
        # An upload is unknown once it is complete, as it is when the response to that was lost.
        if conditions and (result.status == 412 or is_gone or result.code == "NoSuchUpload"):
            raise Exists
        raise self._error(result, f"s3://{self._bucket}/{parameters['Key']}")

    def _error(self, failed: S3ErrorResponse, subject: str) -> InitializerError:
        if failed.code in _DAMAGED_CODES:
            return Transient(f"{subject} was damaged on its way to the store ({failed.code})")
        if failed.code in ("ConditionalRequestConflict", "OperationAborted"):
            return Transient(f"{subject} is being written by another request ({failed.code})")
        error = self._client.error(failed, subject)
        if isinstance(error, Denied) and "kms:Decrypt" in error.fix:
            error.fix = error.fix.replace("kms:Decrypt", "kms:GenerateDataKey and kms:Decrypt")
        elif isinstance(error, BadConfig) and "checksum" in failed.detail.lower():
            error.fix = (
                "for a store that takes no SHA-256, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
            )
        return error


class _Known(BaseSubscriber):  # type: ignore[misc]
    """Tells s3transfer a size and an ETag, so that it does not have to find them out."""

    def __init__(self, size: int, etag: str | None = None) -> None:
        self._size, self._etag = size, etag

    def on_queued(self, future: Any, **_: object) -> None:
        future.meta.provide_transfer_size(self._size)
        future.meta.provide_object_etag(self._etag)


class _TransferClient:
    """The client that s3transfer is given for one file.

    It retries each request by the run's policy, and adds the condition that the key be free, which
    s3transfer has no argument for.
    """

    def __init__(self, store: S3Store, advance: Advance) -> None:
        self.meta = store.sdk_meta
        self._store = store
        self._advance = advance
        self._store_checks_parts = False

    def _call(self, operation: str, parameters: dict[str, Any], *, signs_body: bool = True) -> dict[str, Any]:
        return self._store.context.retry(
            lambda: self._store.call(operation, parameters, signs_body=signs_body)
        )

    def create_multipart_upload(self, **parameters: Any) -> dict[str, Any]:
        created = self._call("create_multipart_upload", parameters)
        self._store_checks_parts = created.get("ChecksumAlgorithm") == "SHA256"
        return created

    def upload_part(self, **parameters: Any) -> dict[str, Any]:
        parameters["Body"] = data = parameters["Body"].read()
        if "ChecksumAlgorithm" in parameters:
            parameters["ChecksumSHA256"] = base64.b64encode(hashlib.sha256(data).digest()).decode()
        # The signature covers the checksum. To sign the body as well would hash it again, at both ends.
        result = self._call("upload_part", parameters, signs_body=not self._store_checks_parts)
        self._advance(len(data))
        return result

    def upload_part_copy(self, **parameters: Any) -> dict[str, Any]:
        result = self._call("upload_part_copy", parameters)
        first, last = map(int, parameters["CopySourceRange"].removeprefix("bytes=").split("-"))
        self._advance(last + 1 - first)
        return result

    def copy_object(self, **parameters: Any) -> dict[str, Any]:
        return self._call("copy_object", parameters | {"IfNoneMatch": "*"})

    def complete_multipart_upload(self, **parameters: Any) -> dict[str, Any]:
        return self._call("complete_multipart_upload", parameters | {"IfNoneMatch": "*"})

    def abort_multipart_upload(self, **parameters: Any) -> dict[str, Any]:
        return self._store.call("abort_multipart_upload", parameters)


def _if_match(etag: str) -> dict[str, str]:
    return {"IfMatch": f'"{etag}"'}
