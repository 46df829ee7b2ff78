"""Fetches a large object in parallel ranges, straight into place.

SHA-256 needs the bytes in order. The part whose turn it is gets hashed as it arrives. Later ones wait
in the page cache, or in our own memory if they bypass the cache, and are hashed from there.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from initializer.core.log import log
from initializer.core.retry import Cancelled
from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.budget import MIB, Budget, roomy_part_size
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.transfer.ledger import Ledger, Span
from initializer.transfer.pace import SECONDS_BETWEEN_LOOKS, Pace
from initializer.transfer.workers import Workers
from initializer.volume import pages
from initializer.volume.files import read_range
from initializer.volume.staged import create_file, write_at

# Should the store slow down, the other streams get only a window ahead of such a part.
_LONGEST_PART = 64 * MIB
# Long parts are read in larger chunks, which the budget has room for only a few times.
_MOST_FILES_IN_LONG_PARTS = 4


@dataclass(slots=True)
class _Part:
    start: int
    end: int
    # False for bytes that an earlier run left.
    missing: bool
    # The ledger's records of it, with their CRCs. A new one begins with each part of the upload.
    spans: list[Span] = field(default_factory=list)
    # Holds the whole part, if it bypasses the page cache.
    memory: memoryview | None = None
    arrival: Future[None] | None = None


class _OrderedHash:
    """A file's digests, and how far they have come. Only the part at the cursor feeds them, so no lock."""

    def __init__(self, digests: Digests, helpers: Workers | None) -> None:
        self.digests = digests
        self.cursor = 0
        self._helpers = helpers
        self._buffer: memoryview | None = None

    def catch_up(self, part: _Part, descriptor: int, offset: int) -> None:
        if self.cursor < offset and part.memory:
            self.update(part, part.memory[self.cursor - part.start : offset - part.start])
        elif self.cursor < offset:
            self._buffer = self._buffer or memoryview(bytearray(MIB))
            for chunk in read_range(descriptor, self.cursor, offset, self._buffer):
                self.update(part, chunk)

    def update(self, part: _Part, data: memoryview) -> None:
        digests = self.digests
        if digests.crc_algorithm and part.missing:
            digests.sha256.update(data)  # The spans have the CRC.
        elif digests.other and self._helpers:
            other = self._helpers.submit(partial(digests.other.update, data))
            digests.sha256.update(data)
            other.result()
        else:
            digests.update(data)
        self.cursor += len(data)

    def finish(self, part: _Part, descriptor: int) -> None:
        self.catch_up(part, descriptor, part.end)
        if self.digests.crc_algorithm:
            for span in part.spans:
                self.digests.append_crc(span.crc, span.length)


@dataclass(slots=True)
class _PartSink:
    download: Download
    part: _Part
    ledger: Ledger
    # Its own, so that the file's thread can give up without waiting for a stalled part.
    descriptor: int
    hash: _OrderedHash
    flusher: pages.PageFlusher
    abandoned: threading.Event
    _span_end: int = 0

    def receive(self, connections: AbstractContextManager[object]) -> None:
        download, part = self.download, self.part
        try:
            with connections:
                if self.abandoned.is_set():
                    return
                reader.read(
                    download.source, download.entry, part.start, part.end, self, download.retry, part.memory
                )
            if part.memory:
                data = part.memory[: part.end - part.start]
                done = pages.write_direct(self.descriptor, data, part.start)
                write_at(self.descriptor, data[done:], part.start + done)
                if not done:
                    pages.write_out(self.descriptor, part.start, len(data))
                self._record(data, part.start)
        finally:
            os.close(self.descriptor)

    def _record(self, data: memoryview, offset: int) -> None:
        spans = self.part.spans
        while data:
            if offset >= self._span_end:
                digests = self.hash.digests
                self._span_end = digests.crc_edge_after(offset)
                spans.append(
                    self.ledger.new_span(self.download.location, offset, digests.crc_algorithm or "crc32")
                )
            spans[-1].extend(piece := data[: self._span_end - offset])
            data, offset = data[len(piece) :], offset + len(piece)

    def opened(self, body: Body, offset: int) -> None:
        if self.abandoned.is_set():
            raise Cancelled
        self.download.opened(body)

    def write(self, data: memoryview, offset: int) -> None:
        if self.abandoned.is_set():
            raise Cancelled
        if not self.part.memory:
            write_at(self.descriptor, data, offset)
            self._record(data, offset)
            self.flusher.wrote_ahead(len(data))
        if self.hash.cursor >= self.part.start:
            self.hash.catch_up(self.part, self.descriptor, offset)
            self.hash.update(self.part, data)
        self.download.count(len(data))


class PartFetcher:
    """Shared by all large files, so that together they stay inside one window."""

    def __init__(
        self,
        budget: Budget,
        connections: AbstractContextManager[object],
        ledger: Ledger,
        pace: Pace | None,
        *,
        direct: bool,
    ) -> None:
        """For as long as `pace` keeps up, each file has only one part on its way."""
        self._pace = pace
        self._budget = budget
        self._connections = connections
        self._ledger = ledger
        self._direct = direct
        self._window = threading.Semaphore(budget.window)
        self._streams = Workers(budget.streams)
        self._second_hashes = Workers(budget.cpus)
        # One byte more than a part, so that a reply that runs over is seen.
        self._memory = [pages.aligned_buffer(budget.part_size + 1) for _ in range(budget.held_parts * direct)]
        self._active: set[int] = set()

    def fetch(self, download: Download) -> Digests:
        """After a failure, remove the file before writing it again: parts may still be on their way."""
        size = download.size = download.entry.size or 0
        download.start_again()
        download.offered.add(download.retry(lambda: download.source.checksum(download.entry)))
        digests = download.new_digests()
        hashing = _OrderedHash(digests, self._second_hashes if self._budget.cpus > 1 else None)
        descriptor = create_file(download.location, executable=download.entry.executable, keep=True)
        flusher, abandoned = pages.PageFlusher(descriptor), threading.Event()
        queue: deque[_Part] = deque()
        self._active.add(descriptor)

        def request(start: int, end: int, missing: bool) -> None:
            queue.append(part := _Part(start, end, missing))
            if not missing:
                download.count(end - start)
                return
            with contextlib.suppress(IndexError):
                part.memory = self._memory.pop()
            sink = _PartSink(download, part, self._ledger, os.dup(descriptor), hashing, flusher, abandoned)
            part.arrival = self._streams.submit(partial(sink.receive, self._connections))
            # With no threads it has run already, and its failure should stop the rest.
            if part.arrival.done():
                part.arrival.result()

        def request_more(waiting: deque[tuple[int, int, bool]]) -> None:
            # Only a file with nothing on its way may block, so that the window always drains.
            share = self._share()
            while waiting and len(queue) < share and self._window.acquire(blocking=not queue):
                # Few streams leave the core idle between parts, so theirs grow with what they have delivered.
                are_few = self._pace and len(self._active) <= _MOST_FILES_IN_LONG_PARTS
                request(*take_joined(waiting, min(hashing.cursor, _LONGEST_PART) if are_few else 0))

        try:
            kept = list(self._ledger.take_spans(download.location, descriptor))
            os.ftruncate(descriptor, size)
            pages.reserve(descriptor, size)
            waiting = deque(
                divide(size, kept, self._budget.part_size if self._direct else roomy_part_size(size))
            )
            while waiting or queue:
                request_more(waiting)
                part = queue[0]
                if part.arrival:
                    while self._pace and not wait([part.arrival], SECONDS_BETWEEN_LOOKS).done:
                        request_more(waiting)
                    part.arrival.result()
                hashing.finish(part, descriptor)
                self._leave_window(queue.popleft().memory)
                if self._pace:
                    request_more(waiting)  # Or the core would wait for the disk.
                flusher.done_up_to(part.end)
                if download.grown:
                    download.grown(part.end)
            flusher.finish()
            return digests
        finally:
            abandoned.set()
            for part in queue:
                # Its stream may still write to the buffer, so the next part gets a new one.
                self._leave_window(part.memory and pages.aligned_buffer(len(part.memory)))
            self._active.discard(descriptor)
            os.close(descriptor)

    def _share(self) -> int:
        """How many parts a file may have in the window."""
        if pace := self._pace:
            if pace.keeps_up():
                return 1
            self._pace = None
            log.debug("one stream for each file leaves the core idle, so ranges are fetched in parallel")
        # Files take turns unless there are cores to hash them side by side.
        return max(1, self._budget.window // min(len(self._active), self._budget.cpus))

    def _leave_window(self, memory: memoryview | None) -> None:
        if memory:
            self._memory.append(memory)
        self._window.release()

    def close(self) -> None:
        self._streams.close()
        self._second_hashes.close()


def take_joined(waiting: deque[tuple[int, int, bool]], longest: int) -> tuple[int, int, bool]:
    """Take the next part, and the missing ones that follow a missing one, up to this length in all."""
    start, end, missing = waiting.popleft()
    while missing and waiting and waiting[0][2] and waiting[0][1] - start <= longest:
        _, end, _ = waiting.popleft()
    return start, end, missing


def divide(size: int, kept: Sequence[tuple[int, int]], part_size: int) -> Iterator[tuple[int, int, bool]]:
    """Yield each part's start and end, and whether it is missing.

    Missing parts start on a block, for O_DIRECT. The last block is always missing, so that at least one
    reply is seen, with the checksum and version that only a reply may carry.
    """
    cursor = 0
    for start, end in [*kept, (size, size)]:
        kept_up_to = min(end, size - 1) // pages.BLOCK * pages.BLOCK
        for stop, missing in ((min(start, size), True), (kept_up_to, False)):
            while cursor < stop:
                yield cursor, (cursor := min(cursor + part_size, stop)), missing
