"""Fetches an object in one stream, hashing it on the way to the disk."""

import os

from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.transfer.ledger import Span
from initializer.volume.files import CHUNK
from initializer.volume.pages import PageFlusher
from initializer.volume.staged import create_file, write_at


class _HashingSink:
    digests: Digests

    def __init__(self, download: Download) -> None:
        self._download = download

    def opened(self, body: Body, offset: int) -> None:
        if offset == 0:
            download = self._download
            download.uncount()
            download.version_id = body.version_id
            self.digests = download.digests_for(body.checksum or download.entry.checksum)

    def write(self, data: memoryview, offset: int) -> None:
        self.digests.update(data)
        self._download.count(len(data))


class _FileSink(_HashingSink):
    def __init__(self, download: Download, descriptor: int) -> None:
        super().__init__(download)
        self._descriptor = descriptor
        self._span: Span | None = None
        self.pages = PageFlusher(descriptor)

    def opened(self, body: Body, offset: int) -> None:
        download, entry = self._download, self._download.entry
        if offset == 0 and download.counted:
            os.ftruncate(self._descriptor, 0)
            self.pages = PageFlusher(self._descriptor)
        if offset == 0 and (entry.size or 0) > CHUNK and reader.can_resume(entry):
            self._span = download.ledger.new_span(download.location, 0)
        super().opened(body, offset)

    def write(self, data: memoryview, offset: int) -> None:
        write_at(self._descriptor, data, offset)
        if self._span:
            self._span.extend(data)
        self.pages.done_up_to(offset + len(data))
        super().write(data, offset)


def fetch_stream(download: Download) -> Digests:
    descriptor = create_file(download.location, executable=download.entry.executable)
    try:
        sink = _FileSink(download, descriptor)
        download.size = reader.read(download.source, download.entry, 0, None, sink, download.retry)
        sink.pages.finish()
    finally:
        os.close(descriptor)
    return sink.digests


def hash_in_place(download: Download) -> Digests:
    """For a file that will be linked to, and not copied."""
    sink = _HashingSink(download)
    download.size = reader.read(download.source, download.entry, 0, None, sink, download.retry)
    return sink.digests
