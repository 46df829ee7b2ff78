"""Reads one range to its end, however often the stream breaks."""

from collections.abc import Iterator
from typing import Protocol

from initializer.core.errors import Corrupt, RangeIgnored, Transient
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.http.response import Response
from initializer.sources.base import Body, Source
from initializer.transfer.budget import LARGE_CHUNK, MAX_PART, SMALL_CHUNK

_LONG_READ = 2**20
# Less than this does not renew the time for retries, or a server that trickles could renew it for ever.
_MIN_PROGRESS = 16 * 2**10


class Sink(Protocol):
    def opened(self, body: Body, offset: int) -> None:
        """A stream begins here: where the last one broke, or back at zero."""

    def write(self, data: memoryview, offset: int) -> None:
        """`data` must not be used after this returns."""


def can_resume(entry: Entry) -> bool:
    """Without a version, two reads might join the halves of different files."""
    return entry.ranged and entry.version is not None and entry.size is not None


def chunk_size(length: int | None) -> int:
    """For a short read, one byte more than is due, so that a stream that runs over is seen."""
    if length and length > MAX_PART:
        return 2 * LARGE_CHUNK
    return LARGE_CHUNK if length is None or length > _LONG_READ else min(SMALL_CHUNK, length + 1)


def _chunks(body: Body, size: int, memory: memoryview | None) -> Iterator[memoryview]:
    """Each chunk is valid until the next, unless they fill `memory` in turn."""
    if memory:
        return _filling(body, memory)
    if isinstance(body, Response):
        return body.chunks(size)  # Its own buffer saves a copy.
    return _reusing(body, memoryview(bytearray(size)))


def _filling(body: Body, memory: memoryview) -> Iterator[memoryview]:
    while count := body.readinto(memory):
        yield memory[:count]
        memory = memory[count:]


def _reusing(body: Body, buffer: memoryview) -> Iterator[memoryview]:
    while count := body.readinto(buffer):
        yield buffer[:count]


def read(
    source: Source,
    entry: Entry,
    start: int,
    end: int | None,
    sink: Sink,
    retry: Retry,
    memory: memoryview | None = None,
) -> int:
    """Feed [start, end) to `sink`, and return the offset reached. (0, None) is the whole object.

    If `memory` is given, the whole range is also left in it. It must be longer than the range.
    """
    limit = entry.size if end is None else end
    size = chunk_size(None if limit is None else limit - start)
    offset = furthest = start
    resumable = end is not None or can_resume(entry)

    def attempt() -> None:
        nonlocal offset, furthest, resumable
        if not resumable:
            offset = 0
        elif start < offset == limit:
            return
        try:
            body = source.open(entry, offset, end)
        except RangeIgnored:
            if end is not None or not resumable:
                raise
            resumable = False
            raise Transient(f"the server cannot continue {entry.key}, so it starts again") from None
        try:
            sink.opened(body, offset)
            for chunk in _chunks(body, size, memory and memory[offset - start :]):
                reached = offset + len(chunk)
                if limit is not None and reached > limit:
                    raise Corrupt(f"{entry.key} is longer than the {entry.size} bytes that the store lists")
                sink.write(chunk, offset)
                offset = reached
                retry.pause(0)
        finally:
            furthest = max(furthest, offset)
            body.close()
        if limit is not None and offset < limit:
            raise Transient(f"{entry.key} ended after {offset} of {entry.size} bytes")

    retry(attempt, lambda: (furthest - start) // _MIN_PROGRESS)
    return offset
