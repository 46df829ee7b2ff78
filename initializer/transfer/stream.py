"""Fetches an object in one stream, hashing it on the way to the disk."""

import os

from initializer.fs.pagecache import PageFlusher
from initializer.fs.staging import create_file, write_at
from initializer.sources.base import Body
from initializer.transfer import reader
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download


class _HashingSink:
    digests: Digests

    def __init__(self, download: Download) -> None:
        self._download = download

    def opened(self, body: Body, offset: int) -> None:
        if offset == 0:
            self._download.start_again()
        self._download.opened(body)
        if offset == 0:
            self.digests = self._download.new_digests()

    def write(self, data: memoryview, offset: int) -> None:
        self.digests.update(data)
        self._download.count(len(data))


class _FileSink(_HashingSink):
    def __init__(self, download: Download, descriptor: int) -> None:
        super().__init__(download)
        self._descriptor = descriptor
        self.pages = PageFlusher(descriptor)

    def opened(self, body: Body, offset: int) -> None:
        written = self._download.counted
        super().opened(body, offset)
        if offset == 0 and written:
            os.ftruncate(self._descriptor, 0)
            self.pages = PageFlusher(self._descriptor)

    def write(self, data: memoryview, offset: int) -> None:
        write_at(self._descriptor, data, offset)
        super().write(data, offset)
        self.pages.done_up_to(offset + len(data))
        if self._download.grown:
            self._download.grown(offset + len(data))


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
