"""Takes one range of a large object to the disk, the ledger and the file's digests.

SHA-256 needs the bytes in order. The part whose turn it is gets hashed as it arrives. Later ones wait
in the page cache, or in our own memory if they bypass the cache, and are hashed from there.
"""

import os
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from initializer.core.retry import Cancelled
from initializer.fs import pagecache
from initializer.fs.files import read_range
from initializer.fs.mapped import mapped_range
from initializer.fs.staging import write_at
from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.budget import LARGE_CHUNK, MIB
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.transfer.resume import ResumeLog, Span
from initializer.transfer.workers import Workers

# At full speed, the ledger hears of this much at a time. A kill costs each stream no more.
_BYTES_BETWEEN_SAVES = 2 * MIB


@dataclass(slots=True)
class Part:
    start: int
    end: int
    # False for bytes that an earlier run left.
    missing: bool
    # The ledger's records of it, with their CRCs. A new one begins with each part of the upload.
    spans: list[Span] = field(default_factory=list)
    # Holds the whole part, if it bypasses the page cache.
    memory: memoryview | None = None
    arrival: Future[None] | None = None


class OrderedHash:
    """A file's digests, and how far they have come. Only the part at the cursor feeds them, so no lock."""

    def __init__(self, digests: Digests, helpers: Workers | None, mappings: threading.Semaphore) -> None:
        """`mappings` bounds how many files are mapped into memory at once."""
        self.digests = digests
        self.cursor = 0
        self._helpers = helpers
        self._mappings = mappings
        self._buffer: memoryview | None = None

    def catch_up(self, part: Part, descriptor: int, offset: int) -> None:
        if self.cursor < offset and part.memory:
            self.update(part, part.memory[self.cursor - part.start : offset - part.start])
        if self.cursor < offset and self._mappings.acquire(blocking=False):
            try:
                for chunk in mapped_range(descriptor, self.cursor, offset):
                    self.update(part, chunk)
            finally:
                self._mappings.release()
        if self.cursor < offset:
            self._buffer = self._buffer or pagecache.aligned_buffer(MIB)
            for chunk in read_range(descriptor, self.cursor, offset, self._buffer):
                self.update(part, chunk)

    def update(self, part: Part, data: memoryview) -> None:
        digests = self.digests
        if not digests.other or (digests.crc_algorithm and part.missing):  # The spans have the CRC.
            digests.sha256.update(data)
        elif self._helpers:
            other = self._helpers.submit(partial(digests.other.update, data))
            digests.sha256.update(data)
            other.result()
        else:
            digests.update(data)
        self.cursor += len(data)

    def finish(self, part: Part, descriptor: int) -> None:
        self.catch_up(part, descriptor, part.end)
        if self.digests.crc_algorithm:
            for span in part.spans:
                self.digests.append_crc(span.crc, span.length)


@dataclass(slots=True)
class PartSink:
    download: Download
    part: Part
    ledger: ResumeLog
    # Its own, so that the file's thread can give up without waiting for a stalled part.
    descriptor: int
    hash: OrderedHash
    flusher: pagecache.PageFlusher
    abandoned: threading.Event
    _span_end: int = 0
    _unsaved: int = 0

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
                done = pagecache.write_direct(self.descriptor, data, part.start)
                write_at(self.descriptor, data[done:], part.start + done)
                if not done:
                    pagecache.write_out(self.descriptor, part.start, len(data))
                self._record(data, part.start)
            self._save()
        finally:
            os.close(self.descriptor)

    def _record(self, data: memoryview, offset: int) -> None:
        spans = self.part.spans
        while offset + len(data) > self._span_end:
            if spans:
                spans[-1].extend(piece := data[: self._span_end - offset])
                spans[-1].save()
                data, offset = data[len(piece) :], self._span_end
            digests = self.hash.digests
            self._span_end = digests.crc_edge_after(offset)
            spans.append(
                self.ledger.new_span(self.download.location, offset, digests.crc_algorithm or "crc32")
            )
        spans[-1].extend(data)

    def _save(self) -> None:
        self.part.spans[-1].save()
        if self._unsaved:
            self.flusher.wrote_ahead(self._unsaved)
            self._unsaved = 0

    def opened(self, body: Body, offset: int) -> None:
        if self.abandoned.is_set():
            raise Cancelled
        self.download.opened(body)

    def write(self, data: memoryview, offset: int) -> None:
        if self.abandoned.is_set():
            raise Cancelled
        size = len(data)
        if not self.part.memory:
            write_at(self.descriptor, data, offset)
            if offset + size <= self._span_end:
                self.part.spans[-1].extend(data)
            else:
                self._record(data, offset)
            self._unsaved += size
            # After a short chunk, the next may be long in coming.
            if self._unsaved >= _BYTES_BETWEEN_SAVES or size < LARGE_CHUNK:
                self._save()
        if self.hash.cursor >= self.part.start:
            if self.hash.cursor < offset:
                self.hash.catch_up(self.part, self.descriptor, offset)
            self.hash.update(self.part, data)
        self.download.count(size)
