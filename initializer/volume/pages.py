"""Keeps a model's pages from counting against the pod's memory limit."""

import os

_STEP = 8 * 2**20
# Starting the write-back of each tiny file would cost more than the pages that it frees.
_SMALLEST_RELEASED = 2**20
# Dirty pages cannot be reclaimed, and on NFS the kernel lets them grow until the pod is killed.
_MOST_UNSYNCED = 64 * 2**20


def release(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Start writing the range's dirty pages, and drop its clean ones. Does not wait."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def punch_hole(descriptor: int, start: int, length: int) -> None:
    """Give a range's disk space back, where the file system can."""
    import ctypes

    keep_size_and_punch = 0x3
    if fallocate := getattr(ctypes.CDLL(None), "fallocate", None):
        fallocate(descriptor, keep_size_and_punch, ctypes.c_int64(start), ctypes.c_int64(length))


class PageFlusher:
    """Follows a cursor through a file, and releases the pages behind it."""

    def __init__(self, descriptor: int, *, writing: bool = True) -> None:
        self._descriptor = descriptor
        self._writing = writing
        self._reached = 0
        self._started = 0
        self._synced = 0

    def done_up_to(self, offset: int) -> None:
        self._reached = offset
        if offset - self._started < _STEP:
            return
        if self._writing and self._started - self._synced >= _MOST_UNSYNCED:
            os.fsync(self._descriptor)
            release(self._descriptor, self._synced, offset - self._synced)
            self._synced = offset
        else:
            release(self._descriptor, self._started, offset - self._started)
        self._started = offset

    def finish(self) -> None:
        if self._reached >= _SMALLEST_RELEASED:
            release(self._descriptor)
