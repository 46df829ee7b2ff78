"""Reads parts of an object into memory, for documents and file headers."""

import io
from typing import TYPE_CHECKING, BinaryIO

from initializer.core.errors import RangeIgnored, UnsafeContent
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.sources.base import Body, Source
from initializer.transfer import reader

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_READ_AHEAD_BYTES = 64 * 2**10


class _LimitReached(Exception):
    """Stops a read that has delivered more than was wanted."""


class _MemorySink:
    """Keeps the bytes from `start` on, and stops the read once they exceed `limit`."""

    def __init__(self, start: int, limit: int) -> None:
        self.data = bytearray()
        self._start = start
        self._limit = limit

    def opened(self, body: Body, offset: int) -> None:
        del self.data[max(0, offset - self._start) :]

    def write(self, data: memoryview, offset: int) -> None:
        self.data += data[max(0, self._start - offset) :]
        if len(self.data) > self._limit:
            raise _LimitReached


def read_whole(source: Source, entry: Entry, retry: Retry, limit: int) -> bytes:
    """The bytes of a small object. One of over `limit` bytes raises UnsafeContent."""
    sink = _MemorySink(0, limit)
    try:
        reader.read(source, entry, 0, None, sink, retry)
    except _LimitReached:
        raise UnsafeContent(
            f"{source.uri} is over {limit} bytes", "check that it is the right file."
        ) from None
    return bytes(sink.data)


def open_remote(source: Source, entry: Entry, retry: Retry) -> BinaryIO:
    """Open an object as a seekable file that downloads only the ranges that are read."""
    return io.BufferedReader(_RemoteFile(source, entry, retry), _READ_AHEAD_BYTES)


class _RemoteFile(io.RawIOBase):
    def __init__(self, source: Source, entry: Entry, retry: Retry) -> None:
        self._source, self._entry, self._retry = source, entry, retry
        self._ranged = reader.can_resume(entry)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._entry.size or 0)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        target, start = memoryview(buffer), self._position
        end = start + len(target) if self._entry.size is None else min(start + len(target), self._entry.size)
        if end <= start:
            return 0
        sink = _MemorySink(start, end - start)
        try:
            first, last = (start, end) if self._ranged else (0, None)
            reader.read(self._source, self._entry, first, last, sink, self._retry)
        except RangeIgnored:
            self._ranged = False
            return self.readinto(buffer)
        except _LimitReached:
            del sink.data[end - start :]
        target[: len(sink.data)] = sink.data
        self._position += len(sink.data)
        return len(sink.data)
