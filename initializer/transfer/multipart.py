"""Fetches a large object in ranges, straight into place, and decides how many are on their way."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager
from functools import partial

from initializer.core.log import log
from initializer.fs import pagecache
from initializer.fs.staging import create_file
from initializer.transfer.budget import MAX_PART, MIB, Budget, roomy_part_size
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.transfer.pace import Pace
from initializer.transfer.part_sink import OrderedHash, Part, PartSink
from initializer.transfer.resume import ResumeLog
from initializer.transfer.workers import Workers

# Should the store slow down, the other streams get only a window ahead of such a part.
_MAX_PART = 64 * MIB
# Long parts are read in larger chunks, which the budget has room for only a few times.
_MAX_FILES_IN_LONG_PARTS = 4


class PartFetcher:
    """Shared by all large files, so that together they stay inside one window."""

    def __init__(
        self,
        budget: Budget,
        connections: AbstractContextManager[object],
        ledger: ResumeLog,
        pace: Pace | None,
        *,
        total: int,
        direct: bool,
    ) -> None:
        """`total` is the size of all the files. While `pace` keeps up, each has only one part on its way."""
        self._pace = pace
        self._budget = budget
        self._connections = connections
        self._ledger = ledger
        self._part_size = budget.part_size if direct else roomy_part_size(total)
        # The last window keeps to the usual length, so that the streams end together.
        self._left_for_double_parts = 0 if direct else total - budget.window * self._part_size
        self._window = threading.Semaphore(budget.window)
        self._streams = Workers(budget.streams)
        self._second_hashes = Workers(budget.cpus)
        # One byte more than a part, so that a reply that runs over is seen.
        self._memory = [
            pagecache.aligned_buffer(budget.part_size + 1) for _ in range(budget.held_parts * direct)
        ]
        # Pages that are mapped cannot be dropped, so none are where memory is short.
        self._mappings = threading.Semaphore(0 if direct else budget.mappings)
        self._active: set[int] = set()

    def fetch(self, download: Download) -> Digests:
        """After a failure, remove the file before writing it again: parts may still be on their way."""
        size = download.size = download.entry.size or 0
        download.start_again()
        download.offered.add(download.retry(lambda: download.source.checksum(download.entry)))
        digests = download.new_digests()
        hashing = OrderedHash(digests, self._second_hashes if self._budget.cpus > 1 else None, self._mappings)
        descriptor = create_file(download.location, executable=download.entry.executable, keep=True)
        flusher, abandoned = pagecache.PageFlusher(descriptor), threading.Event()
        queue: deque[Part] = deque()
        self._active.add(descriptor)

        def request(start: int, end: int, missing: bool) -> None:
            queue.append(part := Part(start, end, missing))
            self._left_for_double_parts -= end - start
            if not missing:
                download.count(end - start)
                return
            with contextlib.suppress(IndexError):
                part.memory = self._memory.pop()
            sink = PartSink(download, part, self._ledger, os.dup(descriptor), hashing, flusher, abandoned)
            part.arrival = self._streams.submit(partial(sink.receive, self._connections))
            # With no threads it has run already, and its failure should stop the rest.
            if part.arrival.done():
                part.arrival.result()

        def request_more(waiting: deque[tuple[int, int, bool]]) -> None:
            # Only a file with nothing on its way may block, so that the window always drains.
            share = self._share()
            while waiting and len(queue) < share and self._window.acquire(blocking=not queue):
                request(*take_joined(waiting, self._longest_part(hashing.cursor)))

        try:
            kept = list(self._ledger.take_spans(download.location, descriptor))
            os.ftruncate(descriptor, size)
            pagecache.reserve(descriptor, size)
            waiting = deque(divide(size, kept, self._part_size))
            while waiting or queue:
                request_more(waiting)
                part = queue[0]
                if part.arrival:
                    while (pace := self._pace) and not wait([part.arrival], pace.seconds_in_hand).done:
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
                self._leave_window(part.memory and pagecache.aligned_buffer(len(part.memory)))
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

    def _longest_part(self, delivered: int) -> int:
        """How far a file's next parts may be joined, as each request costs time in Python."""
        if self._pace and len(self._active) <= _MAX_FILES_IN_LONG_PARTS:
            # Few streams leave the core idle between parts, so theirs grow with what they have delivered.
            return min(delivered, _MAX_PART)
        return min(2 * self._part_size, MAX_PART) if self._left_for_double_parts > 0 else 0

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
        kept_up_to = min(end, size - 1) // pagecache.BLOCK * pagecache.BLOCK
        for stop, missing in ((min(start, size), True), (kept_up_to, False)):
            while cursor < stop:
                yield cursor, (cursor := min(cursor + part_size, stop)), missing
