"""The mutex, with the stale caches and handles that real NFS, SMB and FUSE clients have."""

import errno
import fcntl
import os
import time
from pathlib import Path

from initializer.fs.mutex import Mutex
from tests.fs import simulated
from tests.support.command import Exit, tree, write_tree
from tests.support.quick import quick

LOCK = ".initializer-lock"
MODEL = {"a.txt": b"1"}
_open, _lstat, _flock = os.open, os.lstat, fcntl.flock


def test_a_released_mutex_that_nfs_still_shows_is_not_taken_for_abandoned(dest: Path, monkeypatch) -> None:
    simulated.mount_as("nfs4", "local_lock=none", patch=monkeypatch.setattr)
    holder, waiter = Mutex(str(dest / LOCK)), Mutex(str(dest / LOCK))
    assert holder.try_acquire()
    record, cached = (dest / LOCK).read_bytes(), dest / "cached"

    def release_and_flock(descriptor: int, operation: int) -> None:
        if holder.held:
            os.link(dest / LOCK, cached)
            holder.release()
            cached.write_bytes(record)
            monkeypatch.setattr(os, "open", open_from_cache)
            monkeypatch.setattr(os, "lstat", lambda path, **at: _lstat(from_cache(path), **at))
        _flock(descriptor, operation)

    def from_cache(path):
        return cached if str(path).endswith(LOCK) and os.access(cached, os.F_OK) else path

    def open_from_cache(path, flags, *mode, **at):
        if flags & os.O_EXCL:
            cached.unlink()
        return _open(from_cache(path), flags, *mode, **at)

    monkeypatch.setattr(fcntl, "flock", release_and_flock)

    assert waiter.try_acquire()

    cached.unlink(missing_ok=True)
    assert waiter.confirm()
    waiter.release()


def test_a_stale_smb_handle_is_left_alone_until_it_closes(tmp_path: Path, dest: Path, monkeypatch) -> None:
    simulated.mount_as("cifs", "closetimeo=0.4", patch=monkeypatch.setattr)
    source, opens = write_tree(tmp_path / "source", MODEL), []

    def open_stale(path, flags, *mode, **at):
        if str(path).endswith(LOCK) and (not opens or time.monotonic() - opens[-1] < 0.4):
            opens.append(time.monotonic())
            assert len(opens) < 100, "the polls keep the handle open"
            raise simulated.os_error(errno.EEXIST if flags & os.O_EXCL else errno.EINVAL)
        return _open(path, flags, *mode, **at)

    monkeypatch.setattr(os, "open", open_stale)

    quick(str(source), dest).ok()

    assert tree(dest) == MODEL


def test_a_fuse_mount_that_cannot_reopen_the_mutex_is_left_clean(tmp_path: Path, dest: Path, monkeypatch):
    """rclone with no cache hides a file that is being written, and later refuses to open it for writing."""
    simulated.mount_as("fuse.rclone", patch=monkeypatch.setattr)
    source, errors = write_tree(tmp_path / "source", MODEL), [errno.ENOENT]

    def open_once(path, flags, *mode, **at):
        if str(path).endswith(LOCK) and not flags & os.O_EXCL:
            raise simulated.os_error(errors.pop() if errors else errno.EPERM)
        return _open(path, flags, *mode, **at)

    monkeypatch.setattr(os, "open", open_once)

    quick(str(source), dest).fails(Exit.BAD_DESTINATION, "--vfs-cache-mode writes")

    assert os.listdir(dest) == []
