"""Reads one range to its end, however often the stream breaks."""

from typing import Protocol

from initializer.core.errors import Corrupt, RangeIgnored, Transient
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.sources.base import Body, Source
from initializer.transfer.budget import LARGE_CHUNK_BYTES, SMALL_CHUNK_BYTES

_MAX_SHORT_RANGE_BYTES = 2**20
# Less than this does not renew the time for retries, or a server that trickles could renew it for ever.
_MIN_PROGRESS_BYTES = 16 * 2**10


class Sink(Protocol):
    """Where `read` delivers the bytes."""

    def opened(self, body: Body, offset: int) -> None:
        """Called when a stream begins at `offset`: where the last one broke, or back at zero."""

    def write(self, data: memoryview, offset: int) -> None:
        """Take the bytes at `offset`. `data` must not be used after this returns."""


def can_resume(entry: Entry) -> bool:
    """Whether the object can be read in several requests. With no version, they might mix two files."""
    return entry.ranged and entry.version is not None and entry.size is not None


def chunk_size(length: int | None) -> int:
    """How much of a range of this length to read at a time.

    For a short range, it is one byte more than is due, so that a stream that is too long is noticed.
    """
    if length is None or length > _MAX_SHORT_RANGE_BYTES:
        return LARGE_CHUNK_BYTES
    return min(SMALL_CHUNK_BYTES, length + 1)


def read(
    source: Source,
    entry: Entry,
    start: int,
    end: int | None,
    sink: Sink,
    retry: Retry,
    read_size: int | None = None,
) -> int:
    """Feed [start, end) to `sink`, and return the offset reached. (0, None) is the whole object.

    `read_size` overrides the size of the chunks, which otherwise follows the range's length.
    """
    limit = entry.size if end is None else end
    size = read_size or chunk_size(None if limit is None else limit - start)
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
            for chunk in body.chunks(size):
                reached = offset + len(chunk)
                if limit is not None and reached > limit:
                    raise Corrupt(f"{entry.key} is longer than the {entry.size} bytes that the store lists")
                sink.write(chunk, offset)
                offset = reached
                retry.pause(0)  # Raises if the run was cancelled.
        finally:
            furthest = max(furthest, offset)
            body.close()
        if limit is not None and offset < limit:
            raise Transient(f"{entry.key} ended after {offset} of {entry.size} bytes")

    retry(attempt, lambda: (furthest - start) // _MIN_PROGRESS_BYTES)
    return offset
