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
from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.budget import MIB
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.transfer.ledger import Ledger, Span
from initializer.transfer.workers import Workers
from initializer.volume import pages
from initializer.volume.files import read_range
from initializer.volume.staged import write_at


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

    def __init__(self, digests: Digests, helpers: Workers | None) -> None:
        self.digests = digests
        self.cursor = 0
        self._helpers = helpers
        self._buffer: memoryview | None = None

    def catch_up(self, part: Part, descriptor: int, offset: int) -> None:
        if self.cursor < offset and part.memory:
            self.update(part, part.memory[self.cursor - part.start : offset - part.start])
        elif self.cursor < offset:
            self._buffer = self._buffer or memoryview(bytearray(MIB))
            for chunk in read_range(descriptor, self.cursor, offset, self._buffer):
                self.update(part, chunk)

    def update(self, part: Part, data: memoryview) -> None:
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

    def finish(self, part: Part, descriptor: int) -> None:
        self.catch_up(part, descriptor, part.end)
        if self.digests.crc_algorithm:
            for span in part.spans:
                self.digests.append_crc(span.crc, span.length)


@dataclass(slots=True)
class PartSink:
    download: Download
    part: Part
    ledger: Ledger
    # Its own, so that the file's thread can give up without waiting for a stalled part.
    descriptor: int
    hash: OrderedHash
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
