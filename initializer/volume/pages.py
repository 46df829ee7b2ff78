"""Keeps written pages from counting against the pod's memory limit."""

import os

_STEP = 8 * 2**20
# Dirty pages cannot be reclaimed, and on NFS the kernel lets them grow until the pod is killed.
_MOST_UNSYNCED = 64 * 2**20


def release(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Start writing the range's dirty pages, and drop its clean ones. Does not wait."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


class PageFlusher:
    """Follows a cursor through a file, and releases the pages behind it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._started = 0
        self._synced = 0

    def done_up_to(self, offset: int) -> None:
        if offset - self._started < _STEP:
            return
        if self._started - self._synced >= _MOST_UNSYNCED:
            os.fsync(self._descriptor)
            release(self._descriptor, self._synced, offset - self._synced)
            self._synced = offset
        else:
            release(self._descriptor, self._started, offset - self._started)
        self._started = offset

    def finish(self) -> None:
        if self._started:
            release(self._descriptor)
