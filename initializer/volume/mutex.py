"""A mutex between processes, built on flock so that the kernel frees it when its holder is killed."""

import contextlib
import errno
import fcntl
import os

from initializer.core.log import log
from initializer.volume.files import remove_file

_SHARED_BY_ALL_UIDS = 0o666


class Mutex:
    def __init__(self, location: str) -> None:
        self.location = location
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def try_acquire(self) -> bool:
        descriptor = os.open(self.location, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, _SHARED_BY_ALL_UIDS)
        try:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, _SHARED_BY_ALL_UIDS)
            _flock(descriptor, self.location)
            # The last holder removes the file, so the one that we opened may no longer be the mutex.
            if os.path.samestat(os.fstat(descriptor), os.stat(self.location)):
                self._descriptor = descriptor
        except (BlockingIOError, FileNotFoundError):
            pass
        finally:
            if self._descriptor is None:
                os.close(descriptor)
        return self.held

    def release(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                remove_file(self.location)
            os.close(self._descriptor)
            self._descriptor = None


def _flock(descriptor: int, location: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
        log.warning("the volume of %s has no flock, so two runs must not use it at once", location)
