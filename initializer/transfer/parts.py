"""Fetches a large object in parallel ranges, straight into place.

SHA-256 needs the bytes in order, so the file is the reorder buffer: its own thread reads each
finished part back, normally from the page cache, while later ones arrive.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple

from initializer.core.retry import Cancelled
from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.budget import Budget
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.volume.files import CHUNK, read_range
from initializer.volume.pages import PageFlusher, reserve
from initializer.volume.staged import create_file, write_at


class _Part(NamedTuple):
    start: int
    end: int
    # False for bytes that an earlier run left.
    missing: bool


class _PartSink:
    def __init__(self, download: Download, descriptor: int, start: int, abandoned: threading.Event) -> None:
        self._download = download
        self._descriptor = descriptor
        self._abandoned = abandoned
        self._span = download.ledger.new_span(download.location, start)

    def opened(self, body: Body, offset: int) -> None:
        self._download.version_id = body.version_id

    def write(self, data: memoryview, offset: int) -> None:
        if self._abandoned.is_set():
            raise Cancelled
        write_at(self._descriptor, data, offset)
        self._span.extend(data)
        self._download.count(len(data))


class PartFetcher:
    """Shared by all large files, so that together they stay inside one window."""

    def __init__(self, budget: Budget, connections: AbstractContextManager[object]) -> None:
        self._budget = budget
        self._connections = connections
        self._window = threading.Semaphore(budget.window)
        self._streams = ThreadPoolExecutor(budget.streams)
        self._second_hashes = ThreadPoolExecutor(budget.cpus)
        self._active: set[int] = set()

    def fetch(self, download: Download) -> Digests:
        """After a failure, remove the file before writing it again: parts may still be on their way."""
        size = download.size = download.entry.size or 0
        descriptor = create_file(download.location, executable=download.entry.executable, keep=True)
        abandoned = threading.Event()
        queue: deque[tuple[_Part, Future[None]]] = deque()
        self._active.add(descriptor)
        try:
            kept = list(download.ledger.take_spans(download.location, descriptor))
            os.ftruncate(descriptor, size)
            reserve(descriptor, size)
            waiting = deque(_divide(size, kept, self._budget.part_size))

            def request_more() -> None:
                # Files take turns unless there are cores to hash them side by side. Only a file
                # with nothing on its way may block, so that the window always drains.
                share = max(1, self._budget.window // min(len(self._active), self._budget.cpus))
                while waiting and len(queue) < share and self._window.acquire(blocking=not queue):
                    part = waiting.popleft()
                    queue.append((part, self._request(download, descriptor, part, abandoned)))

            request_more()
            digests = download.digests_for(download.retry(lambda: download.source.checksum(download.entry)))
            pages = PageFlusher(descriptor)
            buffer = memoryview(bytearray(CHUNK if self._budget.cpus == 1 else 4 * CHUNK))
            while queue:
                part, arrival = queue[0]
                arrival.result()
                self._hash(read_range(descriptor, part.start, part.end, buffer), digests)
                queue.popleft()
                self._window.release()
                request_more()
                pages.done_up_to(part.end)
            pages.finish()
            return digests
        finally:
            abandoned.set()
            for _ in queue:
                self._window.release()
            self._active.discard(descriptor)
            os.close(descriptor)

    def _request(
        self, download: Download, descriptor: int, part: _Part, abandoned: threading.Event
    ) -> Future[None]:
        if not part.missing:
            download.count(part.end - part.start)
            done: Future[None] = Future()
            done.set_result(None)
            return done
        # A descriptor of its own lets the file's thread give up without waiting for a stalled part.
        own = os.dup(descriptor)

        def receive() -> None:
            try:
                with self._connections:
                    if not abandoned.is_set():
                        sink = _PartSink(download, own, part.start, abandoned)
                        reader.read(
                            download.source, download.entry, part.start, part.end, sink, download.retry
                        )
            finally:
                os.close(own)

        return self._streams.submit(receive)

    def _hash(self, chunks: Iterable[memoryview], digests: Digests) -> None:
        slow = digests.expected is not None and not digests.expected.algorithm.startswith("crc")
        for chunk in chunks:
            if slow and digests.other and self._budget.cpus > 1:
                other = self._second_hashes.submit(digests.other.update, chunk)
                digests.sha256.update(chunk)
                other.result()
            else:
                digests.update(chunk)

    def close(self) -> None:
        self._streams.shutdown()
        self._second_hashes.shutdown()


def _divide(size: int, kept: list[tuple[int, int]], part_size: int) -> Iterator[_Part]:
    cursor = 0
    for start, end in [*kept, (size, size)]:
        for stop, missing in ((min(start, size), True), (min(end, size), False)):
            while cursor < stop:
                yield _Part(cursor, cursor := min(cursor + part_size, stop), missing)
