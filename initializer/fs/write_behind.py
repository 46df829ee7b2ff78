"""Syncs a large file while it grows, so that the sync before publishing finds little left to do.

Starting the write-back is not enough: a virtual disk holds much in its own cache until it is flushed.
"""

import contextlib
import errno
import os
import threading

# What a volume says to a call that it does not implement.
UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)

_MIN_BYTES_PER_SYNC = 16 * 2**20
# The thread ends if nothing arrives for this long.
_MAX_IDLE_SECONDS = 0.06


def sync_data(descriptor: int) -> None:
    """Wait until the file's data is on the disk, if the volume supports that."""
    try:
        os.fdatasync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _is_on_disk(descriptor: int) -> bool:
    """Whether the file is on a block device. NFS, FUSE and tmpfs have no major number."""
    return os.major(os.fstat(descriptor).st_dev) != 0


class WriteBehind:
    """Syncs one file from a background thread, for as long as the file grows.

    It is thread-safe. A writer that gives up need not call `finish`.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._synced = 0
        # Held for as long as the thread runs.
        self._running = threading.Lock()
        self._finishing: threading.Event | None = None
        # Linux reports a failed write to one sync only, so a later one would succeed.
        self._failure: OSError | None = None

    def wrote(self, total: int) -> None:
        """Report that `total` bytes have been written so far, and start the thread if a sync is due."""
        self._written = total
        if not self._running.locked() and self._is_due() and self._running.acquire(blocking=False):
            self._synced = total
            self._start()

    def _is_due(self) -> bool:
        return self._written - self._synced >= _MIN_BYTES_PER_SYNC

    def _start(self) -> None:
        """Start the thread. With no thread or descriptor to spare, the final sync does its work."""
        with contextlib.suppress(RuntimeError, OSError), contextlib.ExitStack() as unless_started:
            unless_started.callback(self._running.release)
            # A FUSE volume may upload the whole file for each sync.
            if _is_on_disk(self._descriptor):
                unless_started.callback(os.close, own := os.dup(self._descriptor))
                self._finishing = threading.Event()
                threading.Thread(
                    target=self._sync_while_growing, args=(own, self._finishing), daemon=True
                ).start()
                unless_started.pop_all()

    def _sync_while_growing(self, descriptor: int, finishing: threading.Event) -> None:
        try:
            with open(descriptor, "rb", 0):
                sync_data(descriptor)
                while self._wait_until_due(finishing):
                    self._synced = self._written
                    sync_data(descriptor)
        except OSError as error:
            self._failure = error
        finally:
            self._running.release()

    def _wait_until_due(self, finishing: threading.Event) -> bool:
        while not self._is_due():
            before = self._written
            if finishing.wait(_MAX_IDLE_SECONDS) or self._written == before:
                return False
        return not finishing.is_set()

    def finish(self) -> None:
        """Call after the last write. Wait for the sync that is under way, and raise if any has failed."""
        if self._finishing:
            self._finishing.set()
        with self._running:
            if self._failure:
                raise self._failure
