"""A network of the test's own, with no way out of it."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator

# Reserved for documentation. Here it is a second address of the private loopback device.
ADDRESS = "192.0.2.1"

_CLONE_NEWNET = 0x40000000
_SET_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 1


@contextlib.contextmanager
def private_network() -> Iterator[None]:
    """Holds this thread and the processes that it starts. Install what they need beforehand."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        if libc.unshare(_CLONE_NEWNET):
            raise OSError(f"a network namespace needs root: {os.strerror(ctypes.get_errno())}")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
                request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(ADDRESS))
                fcntl.ioctl(control, _SET_ADDRESS, request)
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0
