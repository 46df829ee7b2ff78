"""Holds files that are complete but not yet visible in DEST.

Staging is flat, and uses names of our own. A model's paths exist only as the keys of a `StagedTree` until
they are published, so no name or link from a source is ever followed while writing.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, BinaryIO, TypeVar

from initializer.fs.directory import FILE_MODE, Directory, current_umask
from initializer.fs.files import read_descriptor, remove_file
from initializer.fs.mutex import Lease
from initializer.fs.pagecache import PageFlusher

# Above this many files, one syncfs is faster than an fsync for each. It is not always used, because it also
# waits for whatever other pods have written to the node's disk.
_MAX_FSYNC_FILES = 64
_MAX_LINE_BYTES = 16 * 2**20
_PROBES = ("probe-0", "probe-1")


class WorkArea(Directory):
    """The names in one directory that start with a prefix, used as if they were a directory.

    A real directory inside DEST would not do, as servers take any directory there for a model.
    """

    def __init__(self, location: str, prefix: str = "", lease: Lease | None = None) -> None:
        super().__init__(os.open(location, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        self.path = location
        self._prefix = prefix
        self._lease = lease
        # A path through /proc starts at the descriptor, even if a link has since taken the directory's place.
        anchored = f"/proc/self/fd/{self.descriptor}"
        self.directory = anchored if os.path.isdir(anchored) else location

    def at(self, path: str) -> tuple[int, str]:
        return super().at(self._prefix + path)

    def child(self, path: str) -> Directory:
        return super().child(self._prefix + path)

    def require_lease(self, *, confirm: bool = False) -> None:
        """Raise if another run has taken DEST over. See `Lease.require`."""
        if self._lease:
            self._lease.require(confirm=confirm)

    @functools.cached_property
    def can_exchange(self) -> bool:
        """Whether the volume can swap two names atomically, which only trying it can tell."""
        for name in _PROBES:
            self.write_text(name, ())
        try:
            return self.exchange(_PROBES[0], self, _PROBES[1])
        finally:
            for name in _PROBES:
                self.remove(name)

    def location(self, name: str) -> str:
        """Return a path to `name` that is valid only in this process, and so is of no use in a message."""
        self.require_lease()
        return f"{self.directory}/{self._prefix}{name}"

    def name_of(self, location: str) -> str | None:
        """Return the name that `location` was made from, or None if it is not in this work area."""
        start = self.location("")
        return location[len(start) :] if location.startswith(start) else None

    def names(self) -> list[str]:
        return [name[len(self._prefix) :] for name, _ in self.scan() if name.startswith(self._prefix)]

    def write_lines(self, name: str, values: Iterable[object]) -> None:
        """Write each value as a line of JSON."""
        self.write_text(name, (json.dumps(value) + "\n" for value in values))

    def write_text(self, name: str, pieces: Iterable[str]) -> None:
        self.require_lease()
        self.remove(name)
        try:
            with open(self.create_file(name), "w") as file:
                file.writelines(pieces)
        except OSError:
            self.remove(name)
            raise

    def read_lines(self, name: str) -> Iterator[Any]:
        """Yield each line that is valid JSON, ignoring a trailing comma. An unreadable file has none."""
        with contextlib.suppress(OSError), open(self.open_file(name), "rb") as file:
            while 0 < len(line := file.readline(_MAX_LINE_BYTES)) < _MAX_LINE_BYTES:
                with contextlib.suppress(ValueError, RecursionError):
                    yield json.loads(line.rstrip(b",\n"))


def sync_all(directory: Directory, paths: Iterable[str]) -> None:
    """Make these files and directories durable."""
    rest = iter(paths)
    first = list(itertools.islice(rest, _MAX_FSYNC_FILES + 1))
    if len(first) > _MAX_FSYNC_FILES:
        import ctypes  # The standard library has no syncfs, and os.sync waits for every volume.

        syncfs = getattr(ctypes.CDLL(None), "syncfs", None)
        if syncfs and syncfs(directory.descriptor) == 0:
            return
    for path in itertools.chain(first, rest):
        directory.sync(path)


T = TypeVar("T")

# Before the umask is applied.
EXECUTABLE_MODE = 0o777
# The values of `verified_by` that mean that no checksum was compared.
UNCHECKED = ("size-only", "none")


@dataclass(slots=True)
class StagedFile:
    """A complete file of the next model: where its bytes are, and where they came from."""

    # An absolute path, or a path relative to `holder`.
    location: str
    size: int
    sha256: str
    # The store's checksum that matched, "size-only", "none", or "generated".
    verified_by: str
    # The index of its SRC, and the object there. None for a generated file.
    source: int | None = None
    key: str | None = None
    version: str | None = None
    version_id: str | None = None
    # Its path before the layout was arranged, if it was unpacked or decrypted from its object.
    member: str | None = None
    # The target of its link, if the file stays on a volume that the server also mounts.
    link: str | None = None
    # The object's date, from `Entry.modified`.
    modified: float | None = None
    # The directory that `location` is relative to: the work area, or DEST for a file that is reused.
    holder: Directory | None = None

    def open(self) -> BinaryIO:
        if self.holder is None or self.location.startswith("/"):
            return open(self.location, "rb")
        if isinstance(self.holder, WorkArea):
            return open(self.holder.location(self.location), "rb")
        # A descriptor of its own, as several threads may be reading.
        with self.holder.child("") as dest:
            return open(dest.open_file(self.location), "rb")

    def name_in(self, area: WorkArea) -> str | None:
        """Return the file's name in `area`, or None if it is elsewhere."""
        is_name = self.holder is area and not self.location.startswith("/")
        return self.location if is_name else area.name_of(self.location)

    @property
    def unchecked(self) -> bool:
        return self.verified_by in UNCHECKED


@dataclass
class StagedTree:
    """A model's staged files, by their paths relative to DEST."""

    files: dict[str, StagedFile] = field(default_factory=dict)
    # Directories that the sources list. An empty one is created only if the server's layout needs it.
    directories: set[str] = field(default_factory=set)

    def sizes(self) -> Mapping[str, int]:
        return _FieldView(self.files, attrgetter("size"))

    def hashes(self) -> Mapping[str, str]:
        return _FieldView(self.files, attrgetter("sha256"))

    def open(self, path: str) -> BinaryIO:
        return self.files[path].open()


class _FieldView(Mapping[str, T]):
    """A read-only mapping to one field of each file. A copy for 100,000 files would raise peak memory."""

    def __init__(self, files: dict[str, StagedFile], field_of: Callable[[StagedFile], T]) -> None:
        self._files = files
        self._field_of = field_of

    def __getitem__(self, path: str) -> T:
        return self._field_of(self._files[path])

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def create_file(location: str, *, executable: bool = False, keep: bool = False, append: bool = False) -> int:
    """Open a file for writing, with the mode that the umask allows. It is truncated unless `keep` is set."""
    mode = EXECUTABLE_MODE if executable else FILE_MODE
    flags = (
        os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | (0 if keep else os.O_TRUNC) | (os.O_APPEND if append else 0)
    )
    with contextlib.suppress(FileExistsError):
        return os.open(location, flags | os.O_EXCL, mode)
    descriptor = os.open(location, flags, mode)
    with contextlib.suppress(OSError):  # SMB and some FUSE volumes fix modes at mount time.
        os.fchmod(descriptor, mode & ~current_umask())
    return descriptor


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data` at `offset`, continuing after a short write."""
    done = os.pwrite(descriptor, data, offset)
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


class GeneratedFiles:
    """Creates the files that a run unpacks, decrypts or generates. A later run never resumes them."""

    def __init__(self, prefix: str) -> None:
        """Each file's location is `prefix` and a number."""
        self.directory = os.path.dirname(prefix)
        self._prefix = prefix
        self._numbers = itertools.count()

    def new_location(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def link_or_copy(self, directory: Directory, path: str) -> str:
        """Return the location of a new hard link to `path`, or of a copy on a volume without hard links."""
        (parent, name), location = directory.at(path), self.new_location()
        try:
            os.link(name, location, src_dir_fd=parent, follow_symlinks=False)
        except OSError:
            original = directory.open_file(path)
            executable = bool(os.fstat(original).st_mode & stat.S_IXUSR)
            return self.write(read_descriptor(original), executable=executable).location
        return location

    def write(self, chunks: Iterable[bytes | memoryview], *, executable: bool = False) -> StagedFile:
        """Write and hash a new file. It is removed if anything fails."""
        location, digest, size = self.new_location(), hashlib.sha256(), 0
        descriptor = create_file(location, executable=executable)
        try:
            pages = PageFlusher(descriptor)
            for chunk in chunks:
                write_at(descriptor, chunk, size)
                digest.update(chunk)
                size += len(chunk)
                pages.done_up_to(size)
            pages.finish()
        except BaseException:
            remove_file(location)
            raise
        finally:
            os.close(descriptor)
        return StagedFile(location, size, digest.hexdigest(), "generated")
