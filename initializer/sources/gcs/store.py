"""Writes to a Cloud Storage bucket, with the SDK's resumable upload for a large file.

The SDK can also send parts in parallel, through the XML API. That takes no condition, so it could overwrite.
"""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from google.cloud.storage.exceptions import DataCorruption  # type: ignore[import-untyped]

from initializer.core.errors import NotFound, Transient
from initializer.core.types import Entry
from initializer.sources.base import Context
from initializer.sources.gcs.client import CREATE, GcsClient
from initializer.sources.store import NO_CACHE, PART_BYTES, Condition, Exists, KeyStore
from initializer.sources.target import Advance, ModelFile

if TYPE_CHECKING:
    from initializer.sources.gcs.source import GcsSource

# Replacing an object counts as deleting it.
_REPLACE = f"{CREATE} and storage.objects.delete"
# As a condition, this generation stands for no object.
_NO_GENERATION = 0


class GcsStore(KeyStore):
    """Sends each object's CRC32C, which the store checks before it creates the object."""

    def __init__(self, source: "GcsSource", context: Context, client: GcsClient) -> None:
        super().__init__(source, context)
        self._client = client

    def write(self, path: str, data: bytes, condition: Condition | None = None) -> bool:
        generation = condition and int(condition.version or _NO_GENERATION)

        def send(bucket: Any) -> bool:
            blob = bucket.blob(self.key_of(path))
            blob.cache_control = NO_CACHE
            return _upload(blob, io.BytesIO(data), len(data), generation, "application/json")

        try:
            self._call(send, path, CREATE if generation == _NO_GENERATION else _REPLACE)
        except Exists:
            return False
        return True

    def upload(self, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        furthest = 0

        def count(position: int) -> None:
            nonlocal furthest
            advance(max(0, position - furthest))
            furthest = max(furthest, position)

        def send(bucket: Any) -> bool:
            blob = bucket.blob(self.key_of(path), chunk_size=PART_BYTES)
            return _upload(blob, _Counted(file, count), file.size, _NO_GENERATION, "application/octet-stream")

        self.context.retry(lambda: self._call(send, path, CREATE), lambda: furthest)
        count(file.size)

    def copy(self, original: Entry, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        token, copied, is_done = None, 0, False

        def rewrite(bucket: Any) -> bool:
            """Have the store copy some more. It returns a token for as long as there is more to do."""
            nonlocal token, copied, is_done
            token, total, _ = bucket.blob(self.key_of(path)).rewrite(
                bucket.blob(original.key, generation=original.version),
                token,
                if_generation_match=_NO_GENERATION,
                retry=None,
            )
            advance(total - copied)
            copied, is_done = total, token is None
            return True

        while not is_done:
            self.context.retry(lambda: self._call(rewrite, path, CREATE))

    def _call(self, operation: Callable[[Any], bool], path: str, permission: str) -> None:
        subject = self.uri_of(path)
        try:
            found = self._client.call(operation, subject, permission)
        except DataCorruption:
            raise Transient(f"{subject} was damaged on its way to the store") from None
        if not found:
            raise NotFound(f"the bucket of {subject} does not exist", "check the bucket's name.")


def _upload(blob: Any, stream: object, size: int, generation: int | None, content_type: str) -> bool:
    blob.upload_from_file(
        stream,
        size=size,
        content_type=content_type,
        if_generation_match=generation,
        checksum="crc32c",
        retry=None,
    )
    return True


class _Counted:
    """A file for the SDK to read. Each read shows that the store has all that was read before."""

    def __init__(self, file: ModelFile, count: Callable[[int], None]) -> None:
        self._reader, self._count = file.open(), count
        self.tell = self._reader.tell

    def read(self, size: int = -1) -> bytes:
        self._count(self.tell())
        return self._reader.read(size)
