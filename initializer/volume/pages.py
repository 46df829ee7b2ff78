"""Keeps a model's pages from counting against the pod's memory limit."""

import os
import threading

_STEP = 8 * 2**20
# Starting the write-back of each tiny file would cost more than the pages that it frees.
_SMALLEST_RELEASED = 2**20
# Dirty pages cannot be reclaimed, and on NFS the kernel lets them grow until the pod is killed.
_SYNC_EVERY = 64 * 2**20
_KEEP_SIZE_AND_PUNCH = 0x3


def release(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Start writing the range's dirty pages, and drop its clean ones. Does not wait."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks at once, which makes each write cheaper."""
    _fallocate(descriptor, 0, 0, size)


def punch_hole(descriptor: int, start: int, length: int) -> None:
    """Give a range's disk space back."""
    _fallocate(descriptor, _KEEP_SIZE_AND_PUNCH, start, length)


def _fallocate(descriptor: int, mode: int, start: int, length: int) -> None:
    """Does nothing where the file system cannot. os.posix_fallocate would write every block instead."""
    import ctypes

    if fallocate := getattr(ctypes.CDLL(None), "fallocate", None):
        fallocate(descriptor, mode, ctypes.c_int64(start), ctypes.c_int64(length))


class PageFlusher:
    """Follows a cursor through a file, and releases the pages behind it."""

    def __init__(self, descriptor: int, *, writing: bool = True) -> None:
        self._descriptor = descriptor
        self._writing = writing
        self._reached = 0
        self._started = 0
        self._synced = 0
        self._syncer: threading.Thread | None = None
        self._failure: OSError | None = None

    def done_up_to(self, offset: int) -> None:
        self._reached = offset
        if offset - self._started < _STEP:
            return
        release(self._descriptor, self._started, offset - self._started)
        self._started = offset
        if self._writing and offset - self._synced >= _SYNC_EVERY:
            # The writer waits only if the disk is a whole round behind.
            self._await_sync()
            arguments = (os.dup(self._descriptor), self._synced, offset)
            self._syncer = threading.Thread(target=self._sync, args=arguments, daemon=True)
            self._syncer.start()
            self._synced = offset

    def _sync(self, descriptor: int, start: int, end: int) -> None:
        try:
            os.fsync(descriptor)
            release(descriptor, start, end - start)
        except OSError as error:
            self._failure = error
        finally:
            os.close(descriptor)

    def _await_sync(self) -> None:
        if self._syncer:
            self._syncer.join()
        # The kernel reports a failed write once, so a later sync would succeed.
        if self._failure:
            raise self._failure

    def finish(self) -> None:
        self._await_sync()
        if self._reached >= _SMALLEST_RELEASED:
            release(self._descriptor)
