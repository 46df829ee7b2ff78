"""Runs a transfer until a chunk of its body has arrived.

libcurl returns after each burst of about 176 KiB, and coming back to Python that often is about a third of
a download's time under the interpreter lock. So gather.c has the same loop, and is used where the
installation could compile it.
"""

import ctypes
import os
import time
from collections.abc import Callable
from ctypes import c_int, c_long, c_void_p
from functools import cache, partial
from typing import Any

from initializer.core.log import log
from initializer.http.libcurl import PERFORM, POLL, Handle

# After a burst of this size, more is probably waiting.
FULL_BURST = 128 * 2**10
MAX_MILLISECONDS = 200
# A long body is collected with naps in between, and not packet by packet.
_NAP_MILLISECONDS = 4

_LIBRARY = os.path.join(os.path.dirname(__file__), "libgather.so")

# Takes the C stream of the handle's body, the bytes wanted, and the count after which naps begin.
Gather = Callable[[c_void_p, int, int], int]


class _Transfer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("perform", "poll", "multi")),
        *((name, c_int) for name in ("full_burst", "nap_milliseconds", "most_milliseconds")),
    )


@cache
def compiled() -> Any:
    """The C function, or None if it was not built for this machine."""
    try:
        function = ctypes.CDLL(_LIBRARY).gather
    except OSError as error:
        log.debug("downloads take a little more CPU time without the compiled loop: %s", error)
        return None
    function.restype = c_long
    return function


def gatherer(handle: Handle) -> Gather:
    """The function overwrites the body's spool, and returns how many bytes it then holds.

    That is less than was wanted if the transfer has ended, or if MAX_MILLISECONDS have passed.
    """
    if not (function := compiled()):
        return partial(_interpreted, handle)
    transfer = _Transfer(PERFORM, POLL, handle.multi, FULL_BURST, _NAP_MILLISECONDS, MAX_MILLISECONDS)
    return partial(function, ctypes.byref(transfer))


def _interpreted(handle: Handle, _file: c_void_p, wanted: int, naps_after: int) -> int:
    deadline, held = time.monotonic() + MAX_MILLISECONDS / 1000, 0
    handle.body.clear()
    while True:
        running = handle.perform()
        before, held = held, handle.body.count()
        if not running or held >= wanted:
            return held
        if held - before >= FULL_BURST:
            continue
        if (left := int((deadline - time.monotonic()) * 1000)) <= 0:
            return held
        if held > before and held > naps_after:
            time.sleep(_NAP_MILLISECONDS / 1000)
        else:
            handle.wait(left)
