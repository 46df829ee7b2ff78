"""One attempt at one object, and the simple way to make it: in a single stream, hashed as it arrives."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.types import Checksum, Entry
from initializer.fs.pagecache import PageFlusher
from initializer.fs.staging import create_file, write_at
from initializer.sources.base import Body, Source
from initializer.transfer import reader
from initializer.transfer.checksums import Digests, worth_checking
from initializer.transfer.progress import Progress
from initializer.transfer.verification import Unverified


@dataclass(slots=True)
class Download:
    """What an attempt starts from, and what it learns on the way, in a single stream or in parts."""

    source: Source
    entry: Entry
    location: str
    retry: Retry
    settings: Settings
    progress: Progress
    # Called with how many of the first bytes are on disk, and with zero whenever the file starts again.
    on_growth: Callable[[int], None] | None = None

    size: int = 0
    version_id: str | None = None
    # The bytes that this attempt has added to `progress`.
    counted: int = 0
    # The checksums that the source and its responses have given.
    offered: set[Checksum | None] = field(default_factory=set)

    def checksums(self) -> list[Checksum]:
        """The checksums that the bytes must match."""
        return worth_checking((self.entry.checksum, *self.offered), md5=self.settings.md5)

    def new_digests(self) -> Digests:
        return Digests(next(iter(self.checksums()), None), self.entry.size)

    def opened(self, body: Body) -> None:
        """Record what a response says about the object."""
        self.version_id = body.version_id
        self.offered.add(body.checksum)
        if self.settings.require_checksum and not self.checksums():
            raise Unverified(self.entry.key)

    def count(self, size: int) -> None:
        self.counted += size
        self.progress.advance(size)

    def start_again(self) -> None:
        self.count(-self.counted)
        self.offered.clear()
        if self.on_growth:
            self.on_growth(0)


class _HashingSink:
    """Hashes the bytes and counts them, and starts again whenever the stream does."""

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
    """Also writes the bytes to a file."""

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
        if self._download.on_growth:
            self._download.on_growth(offset + len(data))


def fetch_stream(download: Download) -> Digests:
    """Download the object to its location in one stream."""
    descriptor = create_file(download.location, executable=download.entry.executable)
    try:
        sink = _FileSink(download, descriptor)
        download.size = reader.read(download.source, download.entry, 0, None, sink, download.retry)
        sink.pages.finish()
    finally:
        os.close(descriptor)
    return sink.digests


def hash_in_place(download: Download) -> Digests:
    """Hash a local file that will be linked to, and not copied."""
    sink = _HashingSink(download)
    download.size = reader.read(download.source, download.entry, 0, None, sink, download.retry)
    return sink.digests
