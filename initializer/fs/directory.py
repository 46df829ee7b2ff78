"""A directory that others may write to, used through its descriptor so that no link in it is followed."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Self

from initializer.fs.mounts import FileSystem, file_system_of

# Before the umask.
DIRECTORY_MODE = 0o777
FILE_MODE = 0o666
# Holds directories that could not be removed yet.
REMOVED = ".initializer-removed"

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RENAME_EXCHANGE = 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# NFS and FUSE give a deleted file such a name for as long as it is open. It can be neither moved nor removed.
_DELETED = re.compile(rf"\.nfs[0-9a-f]{{24}}|\.fuse_hidden[0-9a-f]{{16}}|{re.escape(REMOVED)}")


class Directory:
    """Paths are relative and hold no `..`. Only those of a single name are safe to use from many threads."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # The subdirectory that was used last stays open, as paths mostly come in order.
        self._recent = ("", descriptor)

    @classmethod
    def open(cls, location: str) -> Self:
        """`location` is the user's own choice, so it may lead through links."""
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
            self._remember("", self.descriptor)
        for name in filter(None, path[len(self._recent[0]) :].split("/")):
            above, descriptor = self._recent
            self._remember(f"{above}/{name}" if above else name, os.open(name, _DIRECTORY, dir_fd=descriptor))
        return self._recent[1]

    def _remember(self, path: str, descriptor: int) -> None:
        if self._recent[0]:
            os.close(self._recent[1])
        self._recent = (path, descriptor)

    def at(self, path: str) -> tuple[int, str]:
        """The descriptor of the directory that holds `path`, and the name in it."""
        above, _, name = path.rpartition("/")
        if not above and self._recent[0].partition("/")[0] == name:
            self._remember("", self.descriptor)  # The caller may be about to move it.
        return self._enter(above), name

    def status(self, path: str) -> os.stat_result | None:
        """None if nothing is there, or if the way there leads through a link."""
        try:
            above, name = self.at(path)
            return os.lstat(name, dir_fd=above)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
            return None

    def is_directory(self, path: str) -> bool:
        return (status := self.status(path)) is not None and stat.S_ISDIR(status.st_mode)

    def is_writable(self, path: str) -> bool:
        above, name = self.at(path)
        return os.access(name, os.W_OK, dir_fd=above, effective_ids=True)

    def scan(self, path: str = "") -> Iterator[tuple[str, bool]]:
        """Each name in a directory, and whether it is a directory itself. Lingering deleted files are left out."""
        # A descriptor of its own, as a listing moves the descriptor's position.
        descriptor = os.open(".", _DIRECTORY, dir_fd=self._enter(path))
        try:
            with os.scandir(descriptor) as found:
                for item in found:
                    if not _DELETED.fullmatch(item.name) or self.file_system.is_local:
                        yield item.name, item.is_dir(follow_symlinks=False)
        finally:
            os.close(descriptor)

    def open_file(self, path: str, flags: int = os.O_RDONLY, mode: int = FILE_MODE) -> int:
        """Refuses a link, a FIFO or a device, without waiting for it."""
        above, name = self.at(path)
        descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, mode, dir_fd=above)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return descriptor

    def create_file(self, path: str, mode: int | None = None) -> int:
        """A new file, with the mode that the umask leaves unless one is given."""
        descriptor = self.open_file(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode or FILE_MODE)
        if mode:
            add_mode(descriptor, mode)
        return descriptor

    def make(self, path: str, mode: int | None = None) -> None:
        """A directory, with the mode that the umask leaves unless one is given. What is there already stays."""
        above, name = self.at(path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode or DIRECTORY_MODE, dir_fd=above)
            if mode:
                with Directory(os.open(name, _DIRECTORY, dir_fd=above)) as made:
                    add_mode(made.descriptor, mode)

    def rename(self, path: str, other: "Directory", new_path: str) -> None:
        with self._beside(path, other, new_path) as (above, name, new_above, new_name):
            os.rename(name, new_name, src_dir_fd=above, dst_dir_fd=new_above)

    def link(self, path: str, other: "Directory", new_path: str) -> None:
        with self._beside(path, other, new_path) as (above, name, new_above, new_name):
            os.link(name, new_name, src_dir_fd=above, dst_dir_fd=new_above, follow_symlinks=False)

    def exchange(self, path: str, other: "Directory", other_path: str) -> bool:
        """Swap two entries in one step. False if the volume cannot, as NFS and SMB cannot."""
        import ctypes

        if not (renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)):
            return False
        with self._beside(path, other, other_path) as (above, name, other_above, other_name):
            if renameat2(above, os.fsencode(name), other_above, os.fsencode(other_name), _RENAME_EXCHANGE):
                if (number := ctypes.get_errno()) in _UNSUPPORTED:
                    return False
                raise OSError(number, os.strerror(number), other_path)
        return True

    @contextlib.contextmanager
    def _beside(self, path: str, other: "Directory", other_path: str) -> Iterator[tuple[int, str, int, str]]:
        above, name = self.at(path)
        with Directory(os.dup(above)) as held:
            yield held.descriptor, name, *other.at(other_path)

    def touch(self, path: str) -> None:
        above, name = self.at(path)
        os.utime(name, dir_fd=above, follow_symlinks=False)

    def remove_empty(self, path: str) -> None:
        above, name = self.at(path)
        os.rmdir(name, dir_fd=above)

    def remove(self, path: str) -> None:
        """A file or a whole tree, of any depth, with two descriptors. It need not exist.

        What cannot be removed does not keep the rest, and is reported at the end.
        """
        above, name = self.at(path)
        here, pending = Directory(os.dup(above)), [name]
        trail: list[tuple[str, list[str], os.stat_result]] = []
        failures: list[OSError] = []
        try:
            while pending or trail:
                if not pending:
                    name, pending, expected = trail.pop()
                    here = here._leave_for("..")
                    if not os.path.samestat(os.fstat(here.descriptor), expected):
                        raise OSError(errno.EBUSY, "Moved while it was being removed", path)
                    _try_removal(os.rmdir, name, here.descriptor, failures)
                elif here.is_directory(name := pending.pop()):
                    trail.append((name, pending, os.fstat(here.descriptor)))
                    here = here._leave_for(name)
                    pending = os.listdir(here.descriptor)
                else:
                    _try_removal(os.unlink, name, here.descriptor, failures)
        finally:
            here.close()
        if failures:
            raise failures[0]

    def _leave_for(self, name: str) -> "Directory":
        entered = Directory(os.open(name, _DIRECTORY, dir_fd=self.descriptor))
        self.close()
        return entered

    def sync(self, path: str = "") -> None:
        """A file's data, or a directory's names. A link has neither."""
        above, name = self.at(path) if path else (self.descriptor, ".")
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=above)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ELOOP):
                raise

    def close(self) -> None:
        self._remember("", self.descriptor)
        os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _try_removal(remove: Callable[..., None], name: str, above: int, failures: list[OSError]) -> None:
    try:
        remove(name, dir_fd=above)
    except FileNotFoundError:
        pass
    except OSError as error:
        failures[1:] = [error]


def current_umask() -> int:
    """From /proc where there is one, as os.umask can only tell by changing it for every thread."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"^Umask:\s+([0-7]+)", status.read(), re.MULTILINE):
            return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def add_mode(target: int | str, mode: int) -> None:
    """Keeps the other bits, as a volume with fsGroup passes its group down through the setgid bit."""
    with contextlib.suppress(OSError):  # SMB and some FUSE volumes fix modes at mount time.
        current = stat.S_IMODE(os.stat(target).st_mode)
        if current & mode != mode:
            os.chmod(target, current | mode)
