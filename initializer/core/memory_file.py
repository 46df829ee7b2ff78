"""Creates files that exist only in memory, for libraries that need a path on a read-only file system."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(name: str, content: bytes) -> int:
    """Create a file with this content, and return its descriptor. Its path is /proc/self/fd/NUMBER."""
    # Pythons that were built against an old C library, as conda-forge's are, have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.write(descriptor, content)
    return descriptor
