"""Makes a local directory behave as a network volume does. tests/node checks the same on real ones."""

import errno
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

from initializer.fs import mounts, mutex
from initializer.fs.directory import Directory
from initializer.fs.mounts import FileSystem

Patch = Callable[[object, str, object], object]

_flock, _rename, _unlink = fcntl.flock, os.rename, os.unlink


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mount_as(name: str, *options: str, patch: Patch = setattr) -> None:
    patch(mounts, "_on_device", lambda _: FileSystem(name, frozenset(options)))
    patch(Directory, "exchange", lambda *_: False)


def no_flock() -> None:
    def flock(*_: int) -> None:
        raise os_error(errno.ENOLCK)

    fcntl.flock = flock


def flock_always_granted() -> None:
    fcntl.flock = lambda *_: None


def flock_local_to_the_node() -> None:
    """Each process is a node of its own, as far as a volume mounted with `nolock` is concerned."""
    holders: dict[int, int] = {}

    def flock(descriptor: int, _: int) -> None:
        if holders.setdefault(inode := os.fstat(descriptor).st_ino, descriptor) != descriptor:
            del holders[inode]
            raise os_error(errno.EAGAIN)

    mount_as("nfs", "nolock", "local_lock=all")
    fcntl.flock, mutex._boot_id = flock, lambda: f"node-{os.getpid()}"


def nfs_locks() -> None:
    mount_as("nfs4", "local_lock=none")


def smb_locks() -> None:
    def flock(descriptor: int, operation: int) -> None:
        try:
            _flock(descriptor, operation)
        except BlockingIOError:
            raise os_error(errno.EACCES) from None

    mount_as("cifs", "closetimeo=0.1")
    fcntl.flock = flock


class OpenFiles:
    """A reader's open files, and what NFS or SMB does to whoever deletes or replaces one."""

    def __init__(self, kind: str, patch: Patch, *files: Path) -> None:
        self._is_smb = kind == "cifs"
        self._descriptors = [os.open(file, os.O_RDONLY) for file in files]
        self._deleted: set[int] = set()
        mount_as(kind, "local_lock=none", patch=patch)
        patch(os, "unlink", self._unlink)
        patch(os, "rename", self._rename)

    def _open_at(self, name: str, directory: int | None, *, below: bool = False) -> int | None:
        path = name if directory is None else os.path.join(os.readlink(f"/proc/self/fd/{directory}"), name)
        for descriptor in self._descriptors:
            opened = os.readlink(f"/proc/self/fd/{descriptor}")
            if opened.startswith(f"{path}/") if below else opened == path:
                return descriptor
        return None

    def _unlink(self, name: str, *, dir_fd: int | None = None) -> None:
        if (descriptor := self._open_at(name, dir_fd)) is None:
            return _unlink(name, dir_fd=dir_fd)
        if not self._is_smb:
            if descriptor in self._deleted:
                raise os_error(errno.EBUSY)
            _rename(name, f".nfs{descriptor:024x}", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        return self._deleted.add(descriptor)

    def _rename(self, old: str, new: str, *, src_dir_fd: int, dst_dir_fd: int) -> None:
        if self._open_at(old, src_dir_fd) in self._deleted:
            raise os_error(errno.ENOENT if self._is_smb else errno.EBUSY)
        if self._is_smb and self._open_at(old, src_dir_fd, below=True) is not None:
            raise os_error(errno.EACCES)
        if self._open_at(new, dst_dir_fd) is not None:
            self._unlink(new, dir_fd=dst_dir_fd)
            if self._is_smb:
                raise os_error(errno.EACCES)
        _rename(old, new, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    def close(self) -> None:
        while self._descriptors:
            if (descriptor := self._descriptors.pop()) in self._deleted:
                _unlink(os.readlink(f"/proc/self/fd/{descriptor}"))
            os.close(descriptor)
