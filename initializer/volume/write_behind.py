"""Syncs a large file while it grows, so that the sync before publishing finds little left to do.

Starting the write-back is not enough: a virtual disk holds much in its own cache until it is flushed.
"""

import contextlib
import errno
import os
import threading

UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)

_LEAST_PER_SYNC = 8 * 2**20


def sync_data(descriptor: int) -> None:
    try:
        os.fdatasync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


class WriteBehind:
    """Thread-safe. At most one sync is under way. A writer that gives up need not call `finish`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsynced = 0
        self._busy = threading.Lock()
        # Linux reports a failed write to one sync only, so a later one would succeed.
        self._failure: OSError | None = None

    def wrote(self, count: int) -> None:
        self._unsynced += count
        if self._unsynced < _LEAST_PER_SYNC or not self._busy.acquire(blocking=False):
            return
        self._unsynced = 0
        # With no thread or descriptor to spare, the last sync does the work.
        with contextlib.suppress(RuntimeError, OSError), contextlib.ExitStack() as unless_started:
            unless_started.callback(self._busy.release)
            # Only a disk has a major number. A FUSE volume may upload the whole file for each sync.
            if os.major(os.fstat(self._descriptor).st_dev):
                unless_started.callback(os.close, own := os.dup(self._descriptor))
                threading.Thread(target=self._sync, args=(own,), daemon=True).start()
                unless_started.pop_all()

    def _sync(self, descriptor: int) -> None:
        try:
            with open(descriptor, "rb", 0):
                sync_data(descriptor)
        except OSError as error:
            self._failure = error
        finally:
            self._busy.release()

    def finish(self) -> None:
        """Wait for the sync that is under way, and raise if any has failed."""
        with self._busy:
            if self._failure:
                raise self._failure
