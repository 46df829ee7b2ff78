"""File operations relative to a directory's descriptor, which never follow a link.

Others can write to DEST and to the cache, so a link planted there must not lead a run outside them.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Self

from initializer.fs.mounts import FileSystem, file_system_of

# Modes before the umask is applied.
DIRECTORY_MODE = 0o777
FILE_MODE = 0o666
# A hidden directory that holds directories which could not be removed yet, because a file in them is open.
REMOVED = ".initializer-removed"

_OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RENAME_EXCHANGE = 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# NFS and FUSE rename a deleted file like this while it is open. It can be neither moved nor removed.
_DELETED_BUT_OPEN = re.compile(rf"\.nfs[0-9a-f]{{24}}|\.fuse_hidden[0-9a-f]{{16}}|{re.escape(REMOVED)}")


class Directory:
    """An open directory. Its methods take relative paths with no `..`, and follow no link in them.

    Only a path without a slash is safe to use from several threads, as the last subdirectory is cached.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # The subdirectory that was used last stays open, as paths mostly come in order.
        self._recent = ("", descriptor)

    @classmethod
    def open(cls, location: str) -> Self:
        """Open a directory. Links in `location` are followed, since the user chose it."""
        return cls(os.open(location, os.O_RDONLY | os.O_DIRECTORY))

    @property
    def file_system(self) -> FileSystem:
        return file_system_of(self.descriptor)

    def child(self, path: str) -> "Directory":
        return Directory(os.dup(self._enter(path)))

    def _enter(self, path: str) -> int:
        """Open a subdirectory one name at a time. The descriptor is valid until the next call."""
        if not path:
            return self.descriptor
        if not f"{path}/".startswith(f"{self._recent[0]}/"):
            self._set_recent("", self.descriptor)
        for name in filter(None, path[len(self._recent[0]) :].split("/")):
            parent, descriptor = self._recent
            self._set_recent(
                f"{parent}/{name}" if parent else name, os.open(name, _OPEN_DIRECTORY, dir_fd=descriptor)
            )
        return self._recent[1]

    def _set_recent(self, path: str, descriptor: int) -> None:
        if self._recent[0]:
            os.close(self._recent[1])
        self._recent = (path, descriptor)

    def at(self, path: str) -> tuple[int, str]:
        """Return the descriptor of `path`'s parent, which is valid until the next call, and its last name."""
        parent, _, name = path.rpartition("/")
        if not parent and self._recent[0].partition("/")[0] == name:
            self._set_recent("", self.descriptor)  # The caller may be about to move it.
        return self._enter(parent), name

    def status(self, path: str) -> os.stat_result | None:
        """Return `lstat` of `path`, or None if it is missing or one of its parents is a link."""
        try:
            parent, name = self.at(path)
            return os.lstat(name, dir_fd=parent)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
            return None

    def is_directory(self, path: str) -> bool:
        return (status := self.status(path)) is not None and stat.S_ISDIR(status.st_mode)

    def is_writable(self, path: str) -> bool:
        parent, name = self.at(path)
        return os.access(name, os.W_OK, dir_fd=parent, effective_ids=True)

    def scan(self, path: str = "") -> Iterator[tuple[str, bool]]:
        """Yield each name in a directory and whether it is a directory, skipping deleted but open files."""
        # A descriptor of its own, as a listing moves the descriptor's position.
        descriptor = os.open(".", _OPEN_DIRECTORY, dir_fd=self._enter(path))
        try:
            with os.scandir(descriptor) as found:
                for item in found:
                    if not _DELETED_BUT_OPEN.fullmatch(item.name) or self.file_system.is_local:
                        yield item.name, item.is_dir(follow_symlinks=False)
        finally:
            os.close(descriptor)

    def open_file(self, path: str, flags: int = os.O_RDONLY, mode: int = FILE_MODE) -> int:
        """Open a regular file. A link, a FIFO or a device raises OSError, without blocking."""
        parent, name = self.at(path)
        descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, mode, dir_fd=parent)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return descriptor

    def create_file(self, path: str, mode: int | None = None) -> int:
        """Create a file that must not exist yet. A `mode` overrides the umask."""
        descriptor = self.open_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode or FILE_MODE)
        if mode:
            add_mode(descriptor, mode)
        return descriptor

    def make(self, path: str, mode: int | None = None) -> None:
        """Create a directory unless the name exists. A `mode` overrides the umask."""
        parent, name = self.at(path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode or DIRECTORY_MODE, dir_fd=parent)
            if mode:
                with Directory(os.open(name, _OPEN_DIRECTORY, dir_fd=parent)) as created:
                    add_mode(created.descriptor, mode)

    def rename(self, path: str, other: "Directory", new_path: str) -> None:
        with self._at_both(path, other, new_path) as (parent, name, new_parent, new_name):
            os.rename(name, new_name, src_dir_fd=parent, dst_dir_fd=new_parent)

    def link(self, path: str, other: "Directory", new_path: str) -> None:
        with self._at_both(path, other, new_path) as (parent, name, new_parent, new_name):
            os.link(name, new_name, src_dir_fd=parent, dst_dir_fd=new_parent, follow_symlinks=False)

    def exchange(self, path: str, other: "Directory", other_path: str) -> bool:
        """Swap two entries atomically. Return False if the volume cannot, as with NFS and SMB."""
        import ctypes  # The standard library has no renameat2.

        if not (renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)):
            return False
        with self._at_both(path, other, other_path) as (parent, name, other_parent, other_name):
            if renameat2(parent, os.fsencode(name), other_parent, os.fsencode(other_name), _RENAME_EXCHANGE):
                if (number := ctypes.get_errno()) in _UNSUPPORTED:
                    return False
                raise OSError(number, os.strerror(number), other_path)
        return True

    @contextlib.contextmanager
    def _at_both(self, path: str, other: "Directory", other_path: str) -> Iterator[tuple[int, str, int, str]]:
        """Like `at` for two paths. The first descriptor is duplicated, as `other` may be this object."""
        parent, name = self.at(path)
        with Directory(os.dup(parent)) as held:
            yield held.descriptor, name, *other.at(other_path)

    def touch(self, path: str) -> None:
        parent, name = self.at(path)
        os.utime(name, dir_fd=parent, follow_symlinks=False)

    def remove_empty(self, path: str) -> None:
        parent, name = self.at(path)
        os.rmdir(name, dir_fd=parent)

    def remove(self, path: str) -> None:
        """Remove a file or a tree, if it exists.

        Unlike `shutil.rmtree`, this needs only two descriptors and no recursion at any depth. It removes all
        that it can, and then raises the first error.
        """
        parent, name = self.at(path)
        here, pending = Directory(os.dup(parent)), [name]
        ancestors: list[tuple[str, list[str], os.stat_result]] = []
        errors: list[OSError] = []
        try:
            while pending or ancestors:
                if not pending:
                    name, pending, expected = ancestors.pop()
                    here = here._move_to("..")
                    if not os.path.samestat(os.fstat(here.descriptor), expected):
                        raise OSError(errno.EBUSY, "Moved while it was being removed", path)
                    _try_removal(os.rmdir, name, here.descriptor, errors)
                elif here.is_directory(name := pending.pop()):
                    ancestors.append((name, pending, os.fstat(here.descriptor)))
                    here = here._move_to(name)
                    pending = os.listdir(here.descriptor)
                else:
                    _try_removal(os.unlink, name, here.descriptor, errors)
        finally:
            here.close()
        if errors:
            raise errors[0]

    def _move_to(self, name: str) -> "Directory":
        """Open the subdirectory `name`, and close this one."""
        entered = Directory(os.open(name, _OPEN_DIRECTORY, dir_fd=self.descriptor))
        self.close()
        return entered

    def sync(self, path: str = "") -> None:
        """Call fsync on a file or a directory. Links, and volumes with no fsync, are skipped."""
        parent, name = self.at(path) if path else (self.descriptor, ".")
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ELOOP):
                raise

    def close(self) -> None:
        self._set_recent("", self.descriptor)
        os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _try_removal(remove: Callable[..., None], name: str, parent: int, errors: list[OSError]) -> None:
    try:
        remove(name, dir_fd=parent)
    except FileNotFoundError:
        pass
    except OSError as error:
        errors[1:] = [error]


def current_umask() -> int:
    """Read the umask from /proc if possible, as `os.umask` reads it only by changing it for every thread."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"^Umask:\s+([0-7]+)", status.read(), re.MULTILINE):
            return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def add_mode(target: int | str, mode: int) -> None:
    """Add permission bits and keep the others, as a volume with fsGroup relies on the setgid bit."""
    with contextlib.suppress(OSError):  # SMB and some FUSE volumes fix modes at mount time.
        current = stat.S_IMODE(os.stat(target).st_mode)
        if current & mode != mode:
            os.chmod(target, current | mode)
