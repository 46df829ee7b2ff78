"""A mutex between processes, on one node or on several nodes that share a volume.

On a local disk the mutex is a flock, which the kernel frees when its holder dies. On other volumes flock may
be missing, or may succeed on every node at once. There the mutex is the file itself, which names its holder
and the scope of the holder's flock: the set of processes that would see it. A free flock proves that the
holder is dead only within that scope. From outside it, the caller polls the file for heartbeats and decides
when to take the mutex over.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import threading
import time
from typing import NamedTuple, Self

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.fs.directory import add_mode
from initializer.fs.files import is_out_of_space
from initializer.fs.mounts import file_system_of
from initializer.fs.write_behind import sync_data

# The file holds no secret, and a run under any UID may have to take it over.
_MUTEX_MODE = 0o666
_NO_LINK_NO_WAIT = os.O_NOFOLLOW | os.O_NONBLOCK
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_GONE = (errno.ENOENT, errno.ESTALE)
_RECORD = re.compile(rb"(process \d+ on [\w.-]+)\n(?:token (\w+) scope (\S+) beat \d+\n)?")
_RECORD_BYTES = 256
_LOCAL, _NO_SCOPE = "local", "none"
# After a takeover, wait this long for the write of any other run that took over at the same moment.
_SETTLE_SECONDS = 1.0
# A new mutex file denies other UIDs until its creator has changed its mode, so EACCES is retried this often.
_MAX_DENIED_OPENS = 20
# SMB closes a cached handle in the background, so the wait for that is longer than the mount says.
_HANDLE_CACHE_FACTOR = 1.5


class _HolderRecord(NamedTuple):
    """The content of the mutex file. `token` is random, and identifies one `Mutex` object."""

    holder: str = "another run"
    token: str | None = None
    scope: str | None = None


class Mutex:
    """A non-blocking mutex in a file. `touch` and `confirm` may be called from another thread."""

    def __init__(self, location: str, directory: int | None = None) -> None:
        """`location` is relative to the descriptor `directory`, if that is given."""
        self._location = location
        self._directory = directory
        self._file_system = file_system_of(os.path.dirname(location) if directory is None else directory)
        self._descriptor: int | None = None
        self._guard = threading.RLock()
        self._token = os.urandom(8).hex()
        self._scope = _NO_SCOPE
        # The tokens that the file may hold while it is ours. Until we have written ours, that includes the
        # previous holder's.
        self._tokens: set[str | None] = set()
        self._may_write = self._has_created = self._has_stale_handle = False
        # The token in the last mutex file whose flock we found free.
        self._unlocked_token: str | None = None
        self._heartbeats = self._denied_opens = 0
        # Whether the mutex was taken from a holder that is not known to be dead.
        self.was_taken_over = False

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    @property
    def needs_heartbeat(self) -> bool:
        """Whether other runs may be unable to see our flock, and so depend on `touch`."""
        return self._scope != _LOCAL

    def try_acquire(self) -> bool:
        """Take the mutex if it is free or its holder is known to be dead, and return whether that worked."""
        unlocked_before = self._unlocked_token
        if self._acquire(expired=False, force=False):
            return True
        return self._unlocked_token != unlocked_before and self._acquire(expired=False, force=False)

    def take_over(self, *, force: bool = False) -> bool:
        """Take the mutex from a holder whose heartbeat has stopped, but which may still be running.

        A holder that has its flock keeps the mutex, unless `force` is set and the volume is not local.
        `force` is for NFS version 3, whose server keeps the locks of a dead node.
        """
        return self._acquire(expired=True, force=force)

    def _acquire(self, *, expired: bool, force: bool) -> bool:
        if self._has_stale_handle:
            self._has_stale_handle = False
            time.sleep(self._file_system.handle_cache_seconds * _HANDLE_CACHE_FACTOR)
        try:
            return self._open_and_claim(expired=expired, force=force)
        except OSError:
            # A mount of an object store may fail only when we reopen the file that an earlier try created.
            if self._has_created:
                self._remove()
            raise
        finally:
            self._has_created &= self._file_system.is_fuse and not self.held

    def _open_and_claim(self, *, expired: bool, force: bool) -> bool:
        if (opened := self._open()) is None:
            return False
        descriptor, created = opened
        self._has_created |= created
        try:
            if self._claim(descriptor, created=created, expired=expired, force=force):
                self._descriptor = descriptor
        except OSError as error:
            # SMB's locks are mandatory, so only the holder can even read the file.
            is_locked = error.errno == errno.EACCES and self._file_system.is_smb and not created
            if not (is_locked or error.errno in _GONE):
                raise
        finally:
            if not self.held:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        return self.held

    def _claim(self, descriptor: int, *, created: bool, expired: bool, force: bool) -> bool:
        """Try to become the holder of the open mutex file. `expired` says that its heartbeat has stopped."""
        record = _HolderRecord() if created else _parse_record(os.pread(descriptor, _RECORD_BYTES, 0))
        scope = self._scope_of(descriptor)
        flock_decides = record.scope == scope or (scope == _LOCAL and record.scope is None)
        if not (created or expired or flock_decides):
            return False
        locked = self._flock(descriptor)
        if locked is False and not (force and record.scope not in (None, _LOCAL)):
            return False
        # The last holder removes the file, so the one that we opened may no longer be the mutex.
        if not os.path.samestat(status := os.fstat(descriptor), self._status()):
            return False
        self._scope = scope if locked and self._flock_excludes() else _NO_SCOPE
        self._tokens = {self._token, record.token}
        # Never write through a hard link that is not a mutex file: it could be anybody's file.
        self._may_write = status.st_nlink == 1 or record.token is not None
        if self._scope == _LOCAL:
            self.was_taken_over = not flock_decides
            self._write_record(descriptor)
            return True
        if not self._may_write:
            self._remove()
            return False
        if not (created or expired) and record.token != self._unlocked_token:
            # The holder may just have released it, while NFS still shows the name and record from its cache.
            # So it counts as abandoned only on a second try, whose exclusive create always asks the server.
            self._unlocked_token = record.token
            return False
        self.was_taken_over = not (created or self._is_abandoned(descriptor, record))
        if self.was_taken_over:
            if not expired:
                return False
            self._tokens = {self._token}
        self._write_record(descriptor)
        if self.was_taken_over:
            time.sleep(_SETTLE_SECONDS)
        return self._read(descriptor).token in self._tokens

    def _is_abandoned(self, descriptor: int, record: _HolderRecord) -> bool:
        """Whether our flock proves that the holder died. A holder that released it has blanked the record."""
        return record.scope == self._scope != _NO_SCOPE and self._read(descriptor) == record

    def _scope_of(self, descriptor: int) -> str:
        """Return a name that is equal for two runs only if each would see the other's flock."""
        if self._file_system.is_local:
            return _LOCAL
        status = os.fstat(descriptor)
        return (
            self._file_system.lock_service or f"{_boot_id() or self._token}:{status.st_dev}:{status.st_ino}"
        )

    def _flock(self, descriptor: int) -> bool | None:
        """Try to flock. Return False if another process has the flock, and None if the volume has none."""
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
        """Whether a second flock is denied, as it should be. Some file systems grant every flock."""
        if self._file_system.lock_service:
            return True
        second = os.open(self._location, os.O_RDWR | _NO_LINK_NO_WAIT, dir_fd=self._directory)
        try:
            return not self._flock(second)
        finally:
            os.close(second)

    def _open(self) -> tuple[int, bool] | None:
        """Open or create the mutex file, replacing a link or a FIFO.

        Return its descriptor and whether it is new, or None if its holder is creating or removing it just
        now.
        """
        location, directory, flags = self._location, self._directory, os.O_RDWR | _NO_LINK_NO_WAIT
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(self._status().st_mode):
                os.unlink(location, dir_fd=directory)
        try:
            descriptor = os.open(location, flags | os.O_CREAT | os.O_EXCL, _MUTEX_MODE, dir_fd=directory)
        except FileExistsError:
            return self._open_existing(flags)
        except FileNotFoundError:
            # SMB keeps a deleted file's name in use until everybody has closed it.
            if self._file_system.is_smb and os.stat(os.path.dirname(location) or ".", dir_fd=directory):
                return None
            raise
        add_mode(descriptor, _MUTEX_MODE)
        return descriptor, True

    def _open_existing(self, flags: int) -> tuple[int, bool] | None:
        try:
            descriptor = self._reopen(flags)
        except OSError as error:
            self._denied_opens += error.errno == errno.EACCES
            if error.errno not in (*_GONE, errno.EACCES) or self._denied_opens > _MAX_DENIED_OPENS:
                raise
            return None
        self._denied_opens = 0
        return descriptor, False

    def _reopen(self, flags: int) -> int:
        """Open the existing mutex file, and notice if SMB has a stale handle on it.

        An open that races with the holder's removal can leave the SMB client with a handle on the deleted
        file, and other opens of that name then fail with ENOENT or EINVAL. The client keeps a closed handle
        for as long as it is opened again soon, so the next try first leaves the file alone.
        """
        try:
            return os.open(self._location, flags, dir_fd=self._directory)
        except OSError as error:
            if not self._file_system.is_smb or error.errno not in (*_GONE, errno.EINVAL):
                raise
            self._has_stale_handle = True
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), self._location) from None

    def _status(self) -> os.stat_result:
        return os.lstat(self._location, dir_fd=self._directory)

    def _write_record(self, descriptor: int) -> None:
        """Write our record. Its heartbeat count makes each write differ from the last."""
        self._heartbeats += 1
        host = re.sub(r"[^\w.-]", "-", os.uname().nodename, flags=re.ASCII) or "-"
        text = f"process {os.getpid()} on {host}\n"
        text += f"token {self._token} scope {self._scope} beat {self._heartbeats}\n"
        try:
            if self._may_write:
                self._write(descriptor, text.encode())
                self._tokens = {self._token}
        except OSError as error:
            # A full volume must not keep a run from undoing an update, or from finding the model up to date.
            if not is_out_of_space(error) or (self.was_taken_over and self.needs_heartbeat and not self.held):
                raise

    def _write(self, descriptor: int, record: bytes) -> None:
        os.pwrite(descriptor, record.ljust(_RECORD_BYTES), 0)
        if self.needs_heartbeat:
            sync_data(descriptor)

    def _read(self, own_descriptor: int) -> _HolderRecord:
        try:
            return _parse_record(self._contents()[0])
        except PermissionError:  # On SMB, only the descriptor that has the flock can read.
            return _parse_record(os.pread(own_descriptor, _RECORD_BYTES, 0))

    def _contents(self) -> tuple[bytes, int]:
        """Return the file's bytes and mtime. It is opened anew, which makes NFS ask its server."""
        descriptor = self._reopen(_NO_LINK_NO_WAIT)
        try:
            return os.pread(descriptor, _RECORD_BYTES, 0), os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)

    def holder(self) -> str:
        """Describe the holder for a message. In Kubernetes, the host's name is the pod's."""
        with contextlib.suppress(OSError):
            return _parse_record(self._contents()[0]).holder
        return _HolderRecord().holder

    def confirm(self) -> bool:
        """Whether this run still holds the mutex. Raise OSError if the file cannot be read."""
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
        """Write a heartbeat, and return whether this run still holds the mutex. May raise OSError."""
        with self._guard:
            if self._descriptor is None or not self.confirm():
                return False
            if self.needs_heartbeat:
                self._write_record(self._descriptor)
            if self._may_write:
                with contextlib.suppress(OSError):  # On SMB, others can read only the mtime.
                    os.utime(self._location, dir_fd=self._directory, follow_symlinks=False)
            return True

    def last_touched(self) -> object:
        """Return a value that changes with each heartbeat."""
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
                    # Blank the record, or a node that still sees the file would take it for abandoned.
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


def _parse_record(contents: bytes) -> _HolderRecord:
    if not (match := _RECORD.match(contents)):
        return _HolderRecord()
    holder, token, scope = (group and group.decode(errors="replace") for group in match.groups())
    return _HolderRecord(str(holder), token or None, scope or None)


def _boot_id() -> str | None:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None


# A holder with no heartbeat for this long loses its lease. Read at each use, so that tests can shorten it.
EXPIRY_SECONDS = 30.0

_HEARTBEATS_PER_EXPIRY = 15
# After a heartbeat, the holder assumes that it still has the lease for this fraction of the expiry.
_TRUSTED_FRACTION = 0.2
# A holder that still has its flock is probably alive, so its expiry is this many times as long.
_EXPIRY_FACTOR_WITH_FLOCK = 4
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 0.25
# The most that one poll adds to a holder's silence. A longer gap means that the volume or this run stalled.
_MAX_SILENCE_PER_POLL_SECONDS = 1.0


class Lease:
    """A context manager that waits for DEST's mutex, and renews it until the block ends.

    Clocks of different nodes are never compared: a waiting run measures by its own clock how long the mutex
    file has not changed.
    """

    def __init__(self, dest: str) -> None:
        self._dest = dest
        self._mutex = Mutex(f"{dest}/{paths.MUTEX}")
        self._ended = threading.Event()
        self._trusted_until = 0.0
        self._lost = False

    @property
    def was_taken_over(self) -> bool:
        """Whether the last holder's lease expired. It may be alive, and still write to its open files."""
        return self._mutex.was_taken_over

    def __enter__(self) -> Self:
        if not self._mutex.try_acquire():
            log.info("waiting for %s to finish with %s", self._mutex.holder(), self._dest)
            self._wait()
        if self._mutex.needs_heartbeat:
            # If no thread can be started, `require` renews the lease, and detects it if that came too late.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return self

    def _wait(self) -> None:
        """Poll until the mutex is free, or its holder's lease has expired and it can be taken over."""
        mutex, pause, silence = self._mutex, _FIRST_PAUSE_SECONDS, 0.0
        heartbeat, polled_at = mutex.last_touched(), time.monotonic()
        while not mutex.try_acquire():
            time.sleep(pause)
            pause = min(pause * 1.1, _MAX_PAUSE_SECONDS)
            latest, now = mutex.last_touched(), time.monotonic()
            elapsed = min(now - polled_at, _MAX_SILENCE_PER_POLL_SECONDS)
            silence = silence + elapsed if latest == heartbeat else 0.0
            heartbeat, polled_at = latest, now
            if silence > EXPIRY_SECONDS:
                holder = mutex.holder()
                if mutex.take_over(force=silence > EXPIRY_SECONDS * _EXPIRY_FACTOR_WITH_FLOCK):
                    if mutex.was_taken_over:
                        log.info(
                            "%s has been silent for %d seconds, so its lease has expired", holder, silence
                        )
                    return

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(EXPIRY_SECONDS / _HEARTBEATS_PER_EXPIRY):
            with contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        started = time.monotonic()
        if not self._lost and self._mutex.touch():
            self._trusted_until = started + EXPIRY_SECONDS * _TRUSTED_FRACTION
        else:
            self._lost = True

    def require(self, *, confirm: bool = False) -> None:
        """Raise BadDestination if the lease is lost. With `confirm`, a recent heartbeat is no proof."""
        if confirm or (self._mutex.needs_heartbeat and time.monotonic() > self._trusted_until):
            self._renew()
        if self._lost:
            raise BadDestination(
                f"this run lost its lease on {self._dest} to another, and stopped without publishing",
                f"run it again. That happens if a run is frozen, or cut off from the volume, for over"
                f" {EXPIRY_SECONDS:.0f} seconds, or if {paths.MUTEX} is deleted.",
            )

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._mutex.release()
