"""Decides what stays in the page cache, which counts against the container's memory limit.

Where the model fits in the limit, its pages stay, so that the server does not read it from the
disk again. Otherwise they are dropped or bypassed. Either way few are dirty at a time: the kernel
can reclaim clean pages, but on NFS it lets dirty ones grow until the pod is killed.

The pages of a volume in memory cannot be dropped at all, so writing there stops short of the limit.
"""

import errno
import functools
import mmap
import os
from typing import Any

from initializer.fs.limits import free_memory, memory_full, memory_limit, node_memory, resident_memory
from initializer.fs.write_behind import UNSUPPORTED, WriteBehind, sync_data

# O_DIRECT needs offsets and lengths in whole blocks. No common disk has larger ones.
BLOCK_BYTES = 4096

_BYTES_BETWEEN_RELEASES = 8 * 2**20
# Starting the write-back of each tiny file would cost more than it saves.
_MIN_RELEASED_FILE_BYTES = 2**20
_MIN_BYTES_BETWEEN_SYNCS = 16 * 2**20
_MIN_BYTES_BETWEEN_CHECKS = 2**20
_MAX_BYTES_BETWEEN_CHECKS = 64 * 2**20
_KEEP_SIZE_AND_PUNCH = 0x3
_SYNC_FILE_RANGE_WRITE = 0x2


class _PagePolicy:
    """Whether pages stay in memory, and how often files are synced, for a model of one size."""

    def __init__(self, size: int | None) -> None:
        free = (memory_limit() or node_memory()) - resident_memory()
        self.bytes_between_syncs = max(_MIN_BYTES_BETWEEN_SYNCS, free // 4)
        self._size_is_unknown = size is None
        self._left = free * 3 // 4 - (size or 0)

    def keeps(self, length: int = 0) -> bool:
        """Whether `length` more bytes stay. For a model of unknown size, they do until memory is full."""
        if self._size_is_unknown:
            self._left -= length
        return self._left >= 0


class _MemoryGuard:
    """Stops writes to a volume in memory before the kernel kills us, where their size was not known."""

    def __init__(self) -> None:
        # By device: the bytes that may still be written before the next check.
        self._allowance: dict[int, int] = {}

    def wrote(self, descriptor: int, device: int, count: int) -> None:
        left = self._allowance[device] = self._allowance.get(device, 0) - count
        if left >= 0:
            return
        free = free_memory(descriptor)
        if free and not free.size:
            raise memory_full(free)
        # A quarter, as our own memory and other volumes may grow too.
        share = min(free.size // 4, _MAX_BYTES_BETWEEN_CHECKS) if free else _MAX_BYTES_BETWEEN_CHECKS
        self._allowance[device] = max(_MIN_BYTES_BETWEEN_CHECKS, share)


# One of each for the process, as the limit is.
_policy: _PagePolicy | None = None
_guard = _MemoryGuard()


def expect(size: int | None) -> bool:
    """Set the policy for a model of this size, and return whether its pages will stay."""
    global _policy  # noqa: PLW0603
    _policy = _PagePolicy(size)
    return _policy.keeps()


def _current_policy() -> _PagePolicy:
    if _policy is None:
        expect(None)
    assert _policy
    return _policy


def release(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Start writing the range's dirty pages, and drop its clean ones unless pages stay. Does not wait."""
    if _current_policy().keeps(length):
        _libc("sync_file_range")(descriptor, start, length, _SYNC_FILE_RANGE_WRITE)
    else:
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def write_out(descriptor: int, start: int, length: int) -> None:
    """Wait until the file's pages are on the disk, so that those of the range can be dropped."""
    sync_data(descriptor)
    release(descriptor, start, length)


def punch_hole(descriptor: int, start: int, length: int) -> None:
    """Give a range's disk space back, if the volume can."""
    _libc("fallocate")(descriptor, _KEEP_SIZE_AND_PUNCH, start, length)


@functools.cache
def _libc(name: str) -> Any:
    """A Linux call that `os` does not offer, which takes a descriptor and three numbers."""
    from ctypes import CDLL, c_int, c_int64

    function = CDLL(None)[name]
    function.argtypes = (c_int, c_int64, c_int64, c_int64)
    return function


def aligned_buffer(size: int) -> memoryview:
    """A buffer that starts on a page, as O_DIRECT needs."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def write_direct(descriptor: int, data: memoryview, offset: int) -> int:
    """Write whole blocks from the start of an aligned buffer, past the page cache. Return how many bytes.

    The caller writes the rest in the usual way. That is everything on a volume that refuses O_DIRECT.
    """
    size = 0 if offset % BLOCK_BYTES else len(data) - len(data) % BLOCK_BYTES
    try:
        # Opened anew, as the flag would apply to every duplicate of a descriptor.
        direct = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_DIRECT)
        try:
            return os.pwrite(direct, data[:size], offset)
        finally:
            os.close(direct)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.ENOENT, errno.EACCES):
            raise
        return 0


class PageFlusher:
    """Follows a reader or writer through a file, and syncs and releases the pages behind it.

    It also raises MemoryFull before a volume in memory passes the memory limit.
    """

    def __init__(self, descriptor: int, *, writing: bool = True) -> None:
        self._descriptor = descriptor
        self._writing = writing
        self._device = os.fstat(descriptor).st_dev if writing else 0
        self._write_behind = WriteBehind(descriptor)
        self._ahead = 0
        self._reached = 0
        self._released = 0
        self._synced = 0

    def wrote_ahead(self, count: int) -> None:
        """Report bytes that were written beyond `done_up_to`'s offset. Any thread may call it."""
        self._ahead += count
        self._write_behind.wrote(self._ahead)
        _guard.wrote(self._descriptor, self._device, count)

    def done_up_to(self, offset: int) -> None:
        """Report that the bytes before `offset` are not needed again."""
        if self._writing:
            self._write_behind.wrote(max(offset, self._ahead))
            # However small a file is, it takes a page.
            _guard.wrote(
                self._descriptor, self._device, max(BLOCK_BYTES, offset - max(self._reached, self._ahead))
            )
        self._reached = offset
        if offset - self._released < _BYTES_BETWEEN_RELEASES:
            return
        if self._writing and offset - self._synced >= _current_policy().bytes_between_syncs:
            write_out(self._descriptor, self._synced, offset - self._synced)
            self._synced = offset
        else:
            release(self._descriptor, self._released, offset - self._released)
        self._released = offset

    def finish(self) -> None:
        """Release the rest after the last byte, and raise if a background sync has failed."""
        self._write_behind.finish()
        if self._reached >= _MIN_RELEASED_FILE_BYTES:
            release(self._descriptor, self._released, self._reached - self._released)
            release(self._descriptor)  # Earlier pages may have been dirty when they were first released.
