"""Reads a pack as it arrives, one block at a time. dulwich's reader holds each whole object in memory."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from initializer.core.errors import Transient

COMMIT, TREE, BLOB, TAG, OFFSET_DELTA, ID_DELTA = 1, 2, 3, 4, 6, 7
BLOCK = 2**18


class ObjectHeader(NamedTuple):
    kind: int
    # Inflated: of the object, or of a delta's instructions.
    size: int
    offset: int
    # What a delta applies to: an offset in the pack, or an object's id.
    base: int | bytes | None


def damaged() -> Transient:
    return Transient("the git server sent a damaged pack", "run `git fsck` on the server's repository.")


class PackReader:
    """For each of `count` objects, call `header` and then exhaust `content`."""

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
        inflater, left = zlib.decompressobj(), header.size
        while not inflater.eof:
            # zlib copies what it leaves unread, so a small object is not shown the whole buffer.
            offered = self._peek(left + 64)
            try:
                block = inflater.decompress(offered, BLOCK)
            except zlib.error:
                raise damaged() from None
            self._skip(len(offered) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail))
            left -= len(block)
            # The last test ends a stream of empty blocks.
            if left < 0 or (left and inflater.eof) or self._offset - header.offset > 2 * header.size + BLOCK:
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
    """The result's size and its blocks. `base(start, size)` reads the object that the delta applies to."""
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
