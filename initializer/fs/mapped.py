"""Reads what was just written from the page cache itself, which saves copying it."""

import functools
import mmap
from collections.abc import Iterator
from typing import Any

from initializer.fs.write_behind import is_on_disk

# Mapped pages count as resident, so only this much is mapped at a time.
WINDOW = 4 * 2**20
# Linux 5.14 and later. It reports a page that cannot be read, where touching that page would raise SIGBUS.
_MADV_POPULATE_READ = 22


def mapped_range(descriptor: int, start: int, end: int) -> Iterator[memoryview]:
    """Each chunk is valid until the next. Stops where mapping fails, and the caller reads the rest."""
    from ctypes import addressof, c_char

    first = start - start % mmap.PAGESIZE
    try:
        # To map a file on NFS or FUSE may mean to upload it first.
        if not is_on_disk(descriptor):
            return
        # Nothing is written, but ctypes tells the address only of writable memory.
        view = memoryview(mmap.mmap(descriptor, end - first, access=mmap.ACCESS_COPY, offset=first))
    except (OSError, ValueError):
        return
    address, advise = addressof(c_char.from_buffer(view)), _madvise()
    for offset in range(0, len(view), WINDOW):
        size = min(WINDOW, len(view) - offset)
        if advise(address + offset, size, _MADV_POPULATE_READ):
            return
        yield view[offset or start - first : offset + size]
        advise(address + offset, size, mmap.MADV_DONTNEED)


@functools.cache
def _madvise() -> Any:
    """The method of `mmap` would hold the interpreter lock."""
    from ctypes import CDLL, c_int, c_size_t, c_void_p

    function = CDLL(None).madvise
    function.argtypes = (c_void_p, c_size_t, c_int)
    return function
