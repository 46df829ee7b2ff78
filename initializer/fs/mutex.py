"""A mutex between processes, on one node or on several that share a volume.

On a local disk it is flock, which the kernel frees when its holder is killed. On any other volume flock may
be missing, or may succeed on every node at once. There the mutex is the file itself, which names its holder
and the scope of the holder's flock. A free flock proves the holder dead only within that scope. From outside
it, the caller watches the file for signs of life, and decides when to take it over.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import threading
import time
from typing import NamedTuple

from initializer.fs.directory import add_mode
from initializer.fs.files import is_out_of_space
from initializer.fs.mounts import file_system_of
from initializer.fs.write_behind import sync_data

# It holds no secret, and a run under any UID may have to take it over.
_SHARED_BY_ALL_UIDS = 0o666
_UNTRUSTING = os.O_NOFOLLOW | os.O_NONBLOCK
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_GONE = (errno.ENOENT, errno.ESTALE)
_RECORD = re.compile(rb"(process \d+ on [\w.-]+)\n(?:token (\w+) scope (\S+) beat \d+\n)?")
_RECORD_SIZE = 256
_LOCAL, _NO_SCOPE = "local", "none"
# Long enough for the write of any other run that decided on a takeover at the same moment.
_SECONDS_TO_SETTLE = 1.0
# A new file is closed to other UIDs until its maker has changed its mode.
_MAX_REFUSALS = 20


class _Record(NamedTuple):
    holder: str = "another run"
    token: str | None = None
    scope: str | None = None


class Mutex:
    """`touch` and `confirm` may be called from another thread."""

    def __init__(self, location: str, directory: int | None = None) -> None:
        """`location` is relative to the descriptor `directory`, if that is given."""
        self._location = location
        self._directory = directory
        self._file_system = file_system_of(os.path.dirname(location) if directory is None else directory)
        self._descriptor: int | None = None
        self._guard = threading.RLock()
        self._token = os.urandom(8).hex()
        self._scope = _NO_SCOPE
        # What the file may say while it is ours. That includes what it said before, until we have signed it.
        self._tokens: set[str | None] = set()
        self._may_write = False
        self._beats = self._refusals = 0
        # Whether it was taken from a holder that is not known to be dead.
        self.was_taken_over = False

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    @property
    def needs_heartbeat(self) -> bool:
        """Whether others may have only `touch` to tell them that this holder lives."""
        return self._scope != _LOCAL

    def try_acquire(self) -> bool:
        """Succeeds if nobody holds it, or if its holder is known to be dead."""
        return self._acquire(silent=False, force=False)

    def take_over(self, *, force: bool = False) -> bool:
        """Take it from a holder that has fallen silent, and may still be running.

        A holder that has its flock keeps the mutex, unless `force` is set and the volume is not local. That
        is for NFS version 3, whose server keeps the locks of a dead node.
        """
        return self._acquire(silent=True, force=force)

    def _acquire(self, *, silent: bool, force: bool) -> bool:
        if (opened := self._open()) is None:
            return False
        descriptor, created = opened
        failed = False
        try:
            if self._claim(descriptor, created=created, silent=silent, force=force):
                self._descriptor = descriptor
        except OSError as error:
            # SMB's locks are mandatory, so that nobody else can even read the file.
            is_locked = error.errno == errno.EACCES and self._file_system.is_smb and not created
            if not (is_locked or error.errno in _GONE):
                failed = True
                raise
        finally:
            if not self.held:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            # Only now, as a mount of an object store cannot delete a file that it is still writing.
            if failed and created:
                self._remove()
        return self.held

    def _claim(self, descriptor: int, *, created: bool, silent: bool, force: bool) -> bool:
        record = _Record() if created else _parse(os.pread(descriptor, _RECORD_SIZE, 0))
        scope = self._scope_of(descriptor)
        flock_decides = record.scope == scope or (scope == _LOCAL and record.scope is None)
        if not (created or silent or flock_decides):
            return False
        locked = self._flock(descriptor)
        if locked is False and not (force and record.scope not in (None, _LOCAL)):
            return False
        # The last holder removes the file, so the one that we opened may no longer be the mutex.
        if not os.path.samestat(status := os.fstat(descriptor), self._status()):
            return False
        self._scope = scope if locked and self._flock_excludes() else _NO_SCOPE
        self._tokens = {self._token, record.token}
        # A hard link might lead to anybody's file.
        self._may_write = status.st_nlink == 1 or record.token is not None
        if self._scope == _LOCAL:
            self.was_taken_over = not flock_decides
            self._sign(descriptor)
            return True
        if not self._may_write:
            self._remove()
            return False
        self.was_taken_over = not (created or self._is_abandoned(descriptor, record))
        if self.was_taken_over:
            if not silent:
                return False
            self._tokens = {self._token}
        self._sign(descriptor)
        if self.was_taken_over:
            time.sleep(_SECONDS_TO_SETTLE)
        return self._read(descriptor).token in self._tokens

    def _is_abandoned(self, descriptor: int, record: _Record) -> bool:
        """Whether our flock proves its holder dead. One that has just released it has blanked the record."""
        return record.scope == self._scope != _NO_SCOPE and self._read(descriptor) == record

    def _scope_of(self, descriptor: int) -> str:
        """A name that is equal for two runs only if each would see the other's flock."""
        if self._file_system.is_local:
            return _LOCAL
        status = os.fstat(descriptor)
        return (
            self._file_system.lock_service or f"{_boot_id() or self._token}:{status.st_dev}:{status.st_ino}"
        )

    def _flock(self, descriptor: int) -> bool | None:
        """False if another has it, and None if the volume has no flock."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EAGAIN or (error.errno == errno.EACCES and self._file_system.is_smb):
                return False
            if error.errno not in (*_NO_FLOCK, errno.EACCES):
                raise
            return None
        return True

    def _flock_excludes(self) -> bool:
        """Some file systems grant every flock that is asked for."""
        if self._file_system.lock_service:
            return True
        second = os.open(self._location, os.O_RDWR | _UNTRUSTING, dir_fd=self._directory)
        try:
            return not self._flock(second)
        finally:
            os.close(second)

    def _open(self) -> tuple[int, bool] | None:
        """The file, and whether it is new. None if it is being released. A link or a FIFO is removed."""
        location, directory, flags = self._location, self._directory, os.O_RDWR | _UNTRUSTING
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(self._status().st_mode):
                os.unlink(location, dir_fd=directory)
        try:
            descriptor = os.open(
                location, flags | os.O_CREAT | os.O_EXCL, _SHARED_BY_ALL_UIDS, dir_fd=directory
            )
        except FileExistsError:
            return self._open_existing(flags)
        except FileNotFoundError:
            # SMB keeps a deleted file's name in use until everybody has closed it.
            if self._file_system.is_smb and os.stat(os.path.dirname(location) or ".", dir_fd=directory):
                return None
            raise
        add_mode(descriptor, _SHARED_BY_ALL_UIDS)
        return descriptor, True

    def _open_existing(self, flags: int) -> tuple[int, bool] | None:
        try:
            descriptor = os.open(self._location, flags, dir_fd=self._directory)
        except OSError as error:
            self._refusals += error.errno == errno.EACCES
            if error.errno not in (*_GONE, errno.EACCES) or self._refusals > _MAX_REFUSALS:
                raise
            return None
        self._refusals = 0
        return descriptor, False

    def _status(self) -> os.stat_result:
        return os.lstat(self._location, dir_fd=self._directory)

    def _sign(self, descriptor: int) -> None:
        self._beats += 1
        host = re.sub(r"[^\w.-]", "-", os.uname().nodename, flags=re.ASCII) or "-"
        text = (
            f"process {os.getpid()} on {host}\ntoken {self._token} scope {self._scope} beat {self._beats}\n"
        )
        try:
            if self._may_write:
                self._write(descriptor, text.encode())
                self._tokens = {self._token}
        except OSError as error:
            # A full volume must not keep a run from undoing an update, or from finding the model up to date.
            if not is_out_of_space(error) or (self.was_taken_over and self.needs_heartbeat and not self.held):
                raise

    def _write(self, descriptor: int, record: bytes) -> None:
        os.pwrite(descriptor, record.ljust(_RECORD_SIZE), 0)
        if self.needs_heartbeat:
            sync_data(descriptor)

    def _read(self, own: int) -> _Record:
        try:
            return _parse(self._contents()[0])
        except PermissionError:  # On SMB, only the descriptor that has the flock can read.
            return _parse(os.pread(own, _RECORD_SIZE, 0))

    def _contents(self) -> tuple[bytes, int]:
        """The record and the file's mtime. The file is opened anew, which makes NFS ask its server."""
        descriptor = os.open(self._location, _UNTRUSTING, dir_fd=self._directory)
        try:
            return os.pread(descriptor, _RECORD_SIZE, 0), os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)

    def holder(self) -> str:
        """Who holds it, for a message. In Kubernetes the host's name is the pod's."""
        with contextlib.suppress(OSError):
            return _parse(self._contents()[0]).holder
        return _Record().holder

    def confirm(self) -> bool:
        """Whether this run still holds it. Raises OSError if the volume does not say."""
        with self._guard:
            if self._descriptor is None:
                return False
            try:
                return self._read(self._descriptor).token in self._tokens
            except OSError as error:
                if error.errno not in _GONE:
                    raise
                return False

    def touch(self) -> bool:
        """Show a sign of life, and return whether this run still holds the mutex. May raise OSError."""
        with self._guard:
            if self._descriptor is None or not self.confirm():
                return False
            if self.needs_heartbeat:
                self._sign(self._descriptor)
            if self._may_write:
                with contextlib.suppress(OSError):  # On SMB the date is all that others can read.
                    os.utime(self._location, dir_fd=self._directory, follow_symlinks=False)
            return True

    def last_touched(self) -> object:
        """A value that changes with each sign of life."""
        with contextlib.suppress(OSError):
            return self._contents()
        with contextlib.suppress(OSError):
            return self._status().st_mtime_ns
        return None

    def release(self) -> None:
        with self._guard:
            if self._descriptor is None:
                return
            with contextlib.suppress(OSError):
                if self.confirm():
                    # Another node may still find the file under its name, and must not think it abandoned.
                    if self.needs_heartbeat:
                        with contextlib.suppress(OSError):
                            self._write(self._descriptor, b"")
                    self._remove()
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._location, dir_fd=self._directory)


def _parse(contents: bytes) -> _Record:
    if not (match := _RECORD.match(contents)):
        return _Record()
    holder, token, scope = (group and group.decode(errors="replace") for group in match.groups())
    return _Record(str(holder), token or None, scope or None)


def _boot_id() -> str | None:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None
