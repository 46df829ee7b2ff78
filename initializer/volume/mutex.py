"""A mutex between processes, built on flock so that the kernel frees it when its holder is killed."""

import contextlib
import errno
import fcntl
import os
import re
import stat

from initializer.core.log import log
from initializer.volume.folder import add_mode

_SHARED_BY_ALL_UIDS = 0o666
_UNTRUSTING = os.O_NOFOLLOW | os.O_NONBLOCK
_SIGNATURE = re.compile(rb"process \d+ on [\w.-]+")
_SIGNATURE_SIZE = 100


class Mutex:
    def __init__(self, location: str, folder: int | None = None) -> None:
        """`location` is relative to the descriptor `folder`, if that is given."""
        self._location = location
        self._folder = folder
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def try_acquire(self) -> bool:
        if (descriptor := self._open()) is None:
            return False
        try:
            _flock(descriptor, self._location)
            # The last holder removes the file, so the one that we opened may no longer be the mutex.
            if os.path.samestat(os.fstat(descriptor), os.lstat(self._location, dir_fd=self._folder)):
                self._descriptor = descriptor
                _sign(descriptor)
        except (BlockingIOError, FileNotFoundError):
            pass
        finally:
            if self._descriptor is None:
                os.close(descriptor)
        return self.held

    def _open(self) -> int | None:
        """None if it has just been released. A link or a FIFO in its place is removed."""
        location, folder, flags = self._location, self._folder, os.O_RDWR | _UNTRUSTING
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.lstat(location, dir_fd=folder).st_mode):
                os.unlink(location, dir_fd=folder)
        try:
            descriptor = os.open(location, flags | os.O_CREAT | os.O_EXCL, _SHARED_BY_ALL_UIDS, dir_fd=folder)
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                return os.open(location, flags, dir_fd=folder)
            return None
        add_mode(descriptor, _SHARED_BY_ALL_UIDS)
        return descriptor

    def holder(self) -> str:
        """Who holds it, for a message. In Kubernetes the host's name is the pod's."""
        with (
            contextlib.suppress(OSError),
            open(os.open(self._location, _UNTRUSTING, dir_fd=self._folder), "rb") as file,
        ):
            if named := _SIGNATURE.match(file.read(_SIGNATURE_SIZE) or b""):
                return named[0].decode()
        return "another run"

    def touch(self) -> None:
        """Show those who wait that the holder is making progress."""
        if self.held:
            with contextlib.suppress(OSError):
                os.utime(self._location, dir_fd=self._folder, follow_symlinks=False)

    def last_touched(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return os.lstat(self._location, dir_fd=self._folder).st_mtime_ns
        return None

    def release(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._location, dir_fd=self._folder)
            os.close(self._descriptor)
            self._descriptor = None


def _sign(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_nlink == 1:  # A hard link might lead to anybody's file.
            os.pwrite(descriptor, os.fsencode(f"process {os.getpid()} on {os.uname().nodename}\n"), 0)


def _flock(descriptor: int, location: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
        log.warning("the volume of %s has no flock, so two runs must not use it at once", location)
