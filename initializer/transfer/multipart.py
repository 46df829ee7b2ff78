"""Downloads a large object in parallel ranges, called parts, which are written straight into place.

SHA-256 needs the bytes in order. The first unfinished part is hashed as it arrives. Later parts wait in
the page cache, or in our own memory if they bypass the page cache, and are hashed from there.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from initializer.core.retry import Cancelled
from initializer.core.threads import ThreadPool
from initializer.fs import pagecache
from initializer.fs.files import read_range
from initializer.fs.staging import create_file, write_at
from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.budget import (
    LARGE_CHUNK_BYTES,
    MIB,
    SMALL_CHUNK_BYTES,
    TransferBudget,
    part_size_for,
)
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.transfer.resume import ResumeLog, Span

# A fast stream updates the resume log this often, so a kill costs it no more than this.
_BYTES_BETWEEN_SAVES = 2 * MIB


@dataclass(slots=True)
class _PartProgress:
    start: int
    end: int
    # False for bytes that an earlier run left.
    missing: bool
    # Its records in the resume log, with their CRCs. A new one begins with each part of the upload.
    spans: list[Span] = field(default_factory=list)
    # Holds the whole part, if it bypasses the page cache.
    buffer: memoryview | None = None
    # Done once the part is written.
    arrival: Future[None] | None = None


class PartFetcher:
    """Downloads large files in parts. They all share one, so that together they stay inside the budget."""

    def __init__(
        self,
        budget: TransferBudget,
        connections: AbstractContextManager[object],
        resume_log: ResumeLog,
        *,
        total: int,
        direct: bool,
    ) -> None:
        """`connections` is held for each request, and `total` is the size of all the files.

        With `direct`, parts bypass the page cache as far as the budget has buffers for them.
        """
        self._budget = budget
        self._connections = connections
        self._resume_log = resume_log
        self._part_size = budget.part_size if direct else part_size_for(total)
        self._window = threading.Semaphore(budget.window)
        self._streams = ThreadPool(budget.streams)
        # Computes a slow checksum of the store's, such as MD5, on another core than SHA-256.
        self._checksum_pool = ThreadPool(budget.cpus) if budget.cpus > 1 else None
        self._buffers = [
            pagecache.aligned_buffer(budget.part_size) for _ in range(budget.buffered_parts * direct)
        ]
        # The descriptors of the files that are being downloaded.
        self._active: set[int] = set()

    def fetch(self, download: Download) -> Digests:
        """Download one file. After a failure, remove it before writing it again: parts may still arrive."""
        size = download.size = download.entry.size or 0
        download.start_again()
        download.offered.add(download.retry(lambda: download.source.checksum(download.entry)))
        hasher = _OrderedHasher(download.new_digests(), self._checksum_pool)
        descriptor = create_file(download.location, executable=download.entry.executable, keep=True)
        flusher, abandoned = pagecache.PageFlusher(descriptor), threading.Event()
        in_window: deque[_PartProgress] = deque()
        self._active.add(descriptor)

        def request(part: _PartProgress) -> None:
            in_window.append(part)
            if not part.missing:
                download.count(part.end - part.start)
                return
            with contextlib.suppress(IndexError):
                part.buffer = self._buffers.pop()
            sink = _PartSink(download, part, self._resume_log, os.dup(descriptor), hasher, flusher, abandoned)
            part.arrival = self._streams.submit(sink.receive, self._connections)
            # With no threads it has run already, and its failure should stop the rest.
            if part.arrival.done():
                part.arrival.result()

        try:
            kept = list(self._resume_log.take_spans(download.location, descriptor))
            os.ftruncate(descriptor, size)
            waiting = deque(divide(size, kept, self._part_size))
            while waiting or in_window:
                # Only a file with no part in the window may block, so that the window always drains.
                share = self._share_of_window()
                while waiting and len(in_window) < share and self._window.acquire(blocking=not in_window):
                    request(_PartProgress(*waiting.popleft()))
                part = in_window[0]
                if part.arrival:
                    part.arrival.result()
                hasher.finish(part, descriptor)
                self._leave_window(in_window.popleft().buffer)
                flusher.done_up_to(part.end)
                if download.on_growth:
                    download.on_growth(part.end)
            flusher.finish()
            return hasher.digests
        finally:
            abandoned.set()
            for part in in_window:
                # Its stream may still write to the buffer, so the next part gets a new one.
                self._leave_window(part.buffer and pagecache.aligned_buffer(len(part.buffer)))
            self._active.discard(descriptor)
            os.close(descriptor)

    def _share_of_window(self) -> int:
        """How many parts one file may have. Files take turns, unless there are cores to hash them at once."""
        return max(1, self._budget.window // min(len(self._active), self._budget.cpus))

    def _leave_window(self, buffer: memoryview | None) -> None:
        if buffer:
            self._buffers.append(buffer)
        self._window.release()

    def close(self) -> None:
        self._streams.close()
        if self._checksum_pool:
            self._checksum_pool.close()


def divide(size: int, kept: Sequence[tuple[int, int]], part_size: int) -> Iterator[tuple[int, int, bool]]:
    """Yield each part's start and end, and whether it is missing, given the ranges that a run has left.

    Missing parts start on a block, for O_DIRECT. The last block is always missing, so that at least one
    response is seen, with the checksum and version that only a response may carry.
    """
    cursor = 0
    for start, end in [*kept, (size, size)]:
        kept_up_to = min(end, size - 1) // pagecache.BLOCK_BYTES * pagecache.BLOCK_BYTES
        for stop, missing in ((min(start, size), True), (kept_up_to, False)):
            while cursor < stop:
                yield cursor, (cursor := min(cursor + part_size, stop)), missing


class _OrderedHasher:
    """Feeds a file's digests in order. Only the part at the cursor does so, which is why it needs no lock."""

    def __init__(self, digests: Digests, checksum_pool: ThreadPool | None) -> None:
        self.digests = digests
        # How many of the file's bytes are hashed.
        self.cursor = 0
        self._checksum_pool = checksum_pool
        self._read_buffer: memoryview | None = None

    def catch_up(self, part: _PartProgress, descriptor: int, offset: int) -> None:
        """Hash the bytes up to `offset`, which arrived before it was this part's turn."""
        if self.cursor >= offset:
            return
        if part.buffer:
            self.update(part, part.buffer[self.cursor - part.start : offset - part.start])
            return
        self._read_buffer = self._read_buffer or pagecache.aligned_buffer(MIB)
        for chunk in read_range(descriptor, self.cursor, offset, self._read_buffer):
            self.update(part, chunk)

    def update(self, part: _PartProgress, data: memoryview) -> None:
        digests = self.digests
        if not digests.other or (digests.crc_algorithm and part.missing):  # The spans have the CRC.
            digests.sha256.update(data)
        elif self._checksum_pool:
            other = self._checksum_pool.submit(digests.other.update, data)
            digests.sha256.update(data)
            other.result()
        else:
            digests.update(data)
        self.cursor += len(data)

    def finish(self, part: _PartProgress, descriptor: int) -> None:
        """Hash the rest of a part that has arrived, and add its CRCs to the store's checksum."""
        self.catch_up(part, descriptor, part.end)
        if self.digests.crc_algorithm:
            for span in part.spans:
                self.digests.append_crc(span.crc, span.length)


@dataclass(slots=True)
class _PartSink:
    """Takes one part to the disk, the resume log and the file's digests."""

    download: Download
    part: _PartProgress
    resume_log: ResumeLog
    # A duplicate, so that the file's thread can give up without waiting for a stalled part.
    descriptor: int
    hasher: _OrderedHasher
    flusher: pagecache.PageFlusher
    abandoned: threading.Event
    # Where the current span must end, and how many of its bytes the resume log does not yet have.
    _span_end: int = 0
    _unsaved: int = 0

    def receive(self, connections: AbstractContextManager[object]) -> None:
        download, part = self.download, self.part
        try:
            with connections:
                if self.abandoned.is_set():
                    return
                # The budget counts a part's buffer in place of its connection's large one.
                size = SMALL_CHUNK_BYTES if part.buffer else None
                reader.read(download.source, download.entry, part.start, part.end, self, download.retry, size)
            if part.buffer:
                self._write_direct(part.buffer[: part.end - part.start])
            self._save()
        finally:
            os.close(self.descriptor)

    def opened(self, body: Body, offset: int) -> None:
        if self.abandoned.is_set():
            raise Cancelled
        self.download.opened(body)

    def write(self, data: memoryview, offset: int) -> None:
        if self.abandoned.is_set():
            raise Cancelled
        if self.part.buffer:
            at = offset - self.part.start
            self.part.buffer[at : at + len(data)] = data
        else:
            write_at(self.descriptor, data, offset)
            self._extend_spans(data, offset)
            self._unsaved += len(data)
            # After a short chunk, the next may be long in coming.
            if self._unsaved >= _BYTES_BETWEEN_SAVES or len(data) < LARGE_CHUNK_BYTES:
                self._save()
        if self.hasher.cursor >= self.part.start:
            self.hasher.catch_up(self.part, self.descriptor, offset)
            self.hasher.update(self.part, data)
        self.download.count(len(data))

    def _write_direct(self, data: memoryview) -> None:
        start = self.part.start
        done = pagecache.write_direct(self.descriptor, data, start)
        write_at(self.descriptor, data[done:], start + done)
        if not done:
            pagecache.write_out(self.descriptor, start, len(data))
        self._extend_spans(data, start)

    def _extend_spans(self, data: memoryview, offset: int) -> None:
        """Add written bytes to the part's CRCs, with a new span wherever a composite CRC begins a part."""
        spans, digests = self.part.spans, self.hasher.digests
        while offset + len(data) > self._span_end:
            if spans:
                spans[-1].extend(piece := data[: self._span_end - offset])
                spans[-1].save()
                data, offset = data[len(piece) :], self._span_end
            self._span_end = digests.crc_edge_after(offset)
            algorithm = digests.crc_algorithm or "crc32"
            spans.append(self.resume_log.new_span(self.download.location, offset, algorithm))
        spans[-1].extend(data)

    def _save(self) -> None:
        self.part.spans[-1].save()
        if self._unsaved:
            self.flusher.wrote_ahead(self._unsaved)
            self._unsaved = 0
