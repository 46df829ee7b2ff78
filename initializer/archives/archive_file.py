"""Reads a staged archive from start to end, even while it is still being downloaded."""

import io
import os
import threading
from typing import TYPE_CHECKING

from initializer.core.retry import Cancelled
from initializer.fs.pagecache import PageFlusher, punch_hole

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HOLE = 2**20


class Growth:
    """How much of a download may be read. The download's threads write it, and one reader waits on it."""

    def __init__(self, size: int, available: int) -> None:
        self.size = size
        self.available = available
        self.abandoned = False
        self.changed = threading.Condition()

    def reach(self, available: int) -> None:
        with self.changed:
            self.available = available
            self.changed.notify()

    def abandon(self) -> None:
        """Once this returns, the reader no longer changes the file."""
        with self.changed:
            self.abandoned = True
            self.changed.notify()

    def wait_for(self, end: int) -> int:
        """Return how much is available, once that is `end` bytes or the whole file."""
        with self.changed:
            self.changed.wait_for(lambda: self.abandoned or self.available >= min(end, self.size))
            if self.abandoned:
                raise Cancelled
            return self.available


class ArchiveFile(io.RawIOBase):
    """If `consume` is set, the file's disk space is freed as it is read."""

    def __init__(self, location: str, growth: Growth, *, consume: bool = False) -> None:
        self._descriptor = os.open(location, os.O_RDWR | os.O_NOFOLLOW if consume else os.O_RDONLY)
        self.location = location
        self._pages = PageFlusher(self._descriptor, writing=False)
        self._growth = growth
        self._consume = consume
        self._offset = self._freed = 0

    def readable(self) -> bool:
        return True

    def head(self, size: int) -> bytes:
        return os.pread(self._descriptor, min(size, self._growth.wait_for(size)), 0)

    def rewind(self) -> bool:
        """False if the start has been consumed."""
        if not self._freed:
            self._offset = 0
        return not self._freed

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        ready = self._growth.wait_for(self._offset + 1) - self._offset
        count = os.preadv(self._descriptor, [memoryview(buffer)[:ready]], self._offset)
        self._offset += count
        self._pages.done_up_to(self._offset)
        if self._consume and (end := self._offset - self._offset % _HOLE) > self._freed:
            with self._growth.changed:
                if not self._growth.abandoned:
                    punch_hole(self._descriptor, self._freed, end - self._freed)
            self._freed = end
        return count

    def close(self) -> None:
        if not self.closed and hasattr(self, "_descriptor"):
            os.close(self._descriptor)
        super().close()
