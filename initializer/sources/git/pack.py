"""Reads a git pack as it arrives, one block at a time, and keeps its objects in a scratch file.

dulwich's own reader holds each whole object in memory: it peaked at 285 MiB for a blob of 256 MiB.
"""

import contextlib
import errno
import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

from initializer.core.errors import BadDestination, Transient, UnsafeContent
from initializer.core.paths import too_many_files
from initializer.sources.base import Context

COMMIT, TREE, BLOB, TAG, OFFSET_DELTA, ID_DELTA = 1, 2, 3, 4, 6, 7
BLOCK_BYTES = 2**18
_KIND_NAMES = {COMMIT: b"commit", TREE: b"tree", BLOB: b"blob", TAG: b"tag"}
# Pages that are not yet on disk count against the pod's memory limit.
_BYTES_BETWEEN_SYNCS = 32 * 2**20


class ObjectHeader(NamedTuple):
    kind: int
    # Inflated: of the object, or of a delta's instructions.
    size: int
    offset: int
    # What a delta applies to: an offset in the pack, or an object's id.
    base: int | bytes | None


def damaged() -> Transient:
    return Transient(
        "the git server sent a damaged pack",
        "check any proxy on the way, and run `git fsck` on the server's repository.",
    )


class PackReader:
    """Parses a pack's stream. For each of `count` objects, call `header` and then exhaust `content`."""

    def __init__(self, pieces: Iterator[bytes], id_size: int) -> None:
        self._pieces = pieces
        self._id_size = id_size
        self._buffer = memoryview(b"")
        self._offset = 0
        start = self._take(12)
        if start[:8] not in (b"PACK\0\0\0\2", b"PACK\0\0\0\3"):
            raise damaged()
        self.count = int.from_bytes(start[8:])

    def header(self) -> ObjectHeader:
        offset, byte = self._offset, self._take(1)[0]
        kind, size, shift = byte >> 4 & 7, byte & 15, 4
        while byte & 128 and shift < 64:
            byte = self._take(1)[0]
            size, shift = size | (byte & 127) << shift, shift + 7
        if kind == ID_DELTA:
            return ObjectHeader(kind, size, offset, self._take(self._id_size))
        if kind == OFFSET_DELTA:
            byte, distance = 128, -1
            while byte & 128 and distance < offset:
                byte = self._take(1)[0]
                distance = (distance + 1) << 7 | byte & 127
            return ObjectHeader(kind, size, offset, offset - distance)
        if kind not in (COMMIT, TREE, BLOB, TAG):
            raise damaged()
        return ObjectHeader(kind, size, offset, None)

    def content(self, header: ObjectHeader) -> Iterator[bytes]:
        """Yield an object's inflated blocks. Only zlib can tell where it ends and the next one starts."""
        inflater, left = zlib.decompressobj(), header.size
        while not inflater.eof:
            # zlib copies what it leaves unread, so a small object is not shown the whole buffer.
            offered = self._peek(left + 64)
            try:
                block = inflater.decompress(offered, BLOCK_BYTES)
            except zlib.error:
                raise damaged() from None
            self._skip(len(offered) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail))
            left -= len(block)
            # The last condition stops an endless stream of empty deflate blocks.
            if (
                left < 0
                or (left and inflater.eof)
                or self._offset - header.offset > 2 * header.size + BLOCK_BYTES
            ):
                raise damaged()
            if block:
                yield block

    def _peek(self, size: int) -> memoryview:
        self._buffer = self._buffer or memoryview(next(self._pieces, b""))
        if not self._buffer:
            raise damaged()
        return self._buffer[:size]

    def _skip(self, size: int) -> None:
        self._buffer = self._buffer[size:]
        self._offset += size

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            part = self._peek(size - len(data))
            self._skip(len(part))
            data += part
        return data


def apply_delta(
    delta: Iterator[bytes], base: Callable[[int, int], Iterator[bytes]]
) -> tuple[int, Iterator[bytes]]:
    """Return the size and blocks of a delta's result. `base(start, size)` reads the object it applies to."""
    buffer, at = b"", 0

    def take(size: int) -> bytes:
        nonlocal buffer, at
        while at + size > len(buffer):
            if not (more := next(delta, b"")):
                raise damaged()
            buffer, at = buffer[at:] + more, 0
        at += size
        return buffer[at - size : at]

    def length() -> int:
        value = 0
        for shift in range(0, 64, 7):
            value |= ((byte := take(1)[0]) & 127) << shift
            if not byte & 128:
                return value
        raise damaged()

    def blocks(left: int) -> Iterator[bytes]:
        while left:
            code = take(1)[0]
            if code & 128:
                fields = bytes(take(1)[0] if code >> bit & 1 else 0 for bit in range(7))
                size = int.from_bytes(fields[4:], "little") or 0x10000
                source = base(int.from_bytes(fields[:4], "little"), size)
            else:
                size, source = code, iter([take(code)])
            if not 0 < size <= left:
                raise damaged()
            left -= size
            yield from source

    length()
    size = length()
    return size, blocks(size)


class StoredObject(NamedTuple):
    """Where an object's inflated bytes are in the scratch file."""

    kind: int
    start: int
    size: int


class ScratchObjects:
    """A commit's objects, inflated into one unnamed file in the run's scratch directory.

    Each is indexed by the hash of its content, so a damaged object is simply missing.
    """

    def __init__(self, context: Context, id_size: int) -> None:
        self._file = _scratch_file(context.scratch)
        self._settings = context.settings
        self._hash_name = "sha1" if id_size == 20 else "sha256"
        self._end = 0
        self._index: dict[bytes, StoredObject] = {}

    def get(self, object_id: bytes) -> StoredObject | None:
        return self._index.get(object_id)

    def blocks(self, stored: StoredObject, start: int = 0, size: int | None = None) -> Iterator[bytes]:
        end = stored.size if size is None else start + size
        if end > stored.size:
            raise damaged()
        for offset in range(start, end, BLOCK_BYTES):
            yield os.pread(self._file.fileno(), min(BLOCK_BYTES, end - offset), stored.start + offset)

    def load(self, pack: PackReader) -> None:
        """Store every object of a pack. Deltas are applied last, as a base may come after its delta."""
        # Each file may have a directory of its own; then there are the root, the commit and a tag.
        if pack.count > 2 * self._settings.max_files + 3:
            raise too_many_files("the repository", self._settings.max_files)
        ready: list[tuple[int, bytes]] = []
        waiting: dict[int | bytes, list[tuple[int, StoredObject]]] = {}
        for _ in range(pack.count):
            header = pack.header()
            if header.base is None:
                ready.append((header.offset, self._add(header.kind, header.size, pack.content(header))))
            else:
                delta = self._append(header.kind, header.size, pack.content(header))
                waiting.setdefault(header.base, []).append((header.offset, delta))
        while ready and waiting:
            offset, object_id = ready.pop()
            base = self._index[object_id]
            for delta_offset, delta in waiting.pop(offset, []) + waiting.pop(object_id, []):
                size, blocks = apply_delta(self.blocks(delta), partial(self.blocks, base))
                ready.append((delta_offset, self._add(base.kind, size, blocks)))
        if waiting:
            raise damaged()

    def _add(self, kind: int, size: int, blocks: Iterable[bytes]) -> bytes:
        digest = hashlib.new(self._hash_name, b"%b %d\0" % (_KIND_NAMES[kind], size), usedforsecurity=False)

        def hashed() -> Iterator[bytes]:
            for block in blocks:
                digest.update(block)
                yield block

        stored = self._append(kind, size, hashed())
        self._index[digest.digest()] = stored
        return digest.digest()

    def _append(self, kind: int, size: int, blocks: Iterable[bytes]) -> StoredObject:
        stored = StoredObject(kind, self._end, size)
        if self._end + size > self._settings.max_unpacked_size:
            raise UnsafeContent(
                f"the repository unpacks to over {self._settings.max_unpacked_size} bytes",
                "raise STORAGE_MAX_UNPACKED_SIZE.",
            )
        for block in blocks:
            self._end += self._file.write(block)
            if self._end % _BYTES_BETWEEN_SYNCS < len(block):
                os.fsync(self._file.fileno())
        self._file.flush()
        return stored

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A write that failed would fail again here.
            self._file.close()


def _scratch_file(prefix: str) -> BinaryIO:
    directory, name = os.path.split(prefix)
    try:
        os.makedirs(directory, exist_ok=True)
        return tempfile.TemporaryFile(dir=directory, prefix=name)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.ENOENT, errno.ENOTDIR):
            raise
        # A download's scratch directory is in its destination, so this is a command that has none.
        raise BadDestination(
            f"a git listing needs scratch space, but {directory} cannot be written ({error.strerror})",
            "set TMPDIR to a writable directory.",
        ) from None
