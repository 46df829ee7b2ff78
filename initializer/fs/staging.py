"""Files that are whole but not yet visible.

Staging is flat, with names of our own: a model's paths exist only as keys of a `StagedTree`
until they are published. So no name or link from a source is ever followed while writing.
"""

import contextlib
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import BinaryIO, TypeVar

from initializer.fs.directory import FILE_MODE, Directory, current_umask
from initializer.fs.files import read_descriptor, remove_file
from initializer.fs.pagecache import PageFlusher
from initializer.fs.work_area import WorkArea

T = TypeVar("T")

# Before the umask.
EXECUTABLE_MODE = 0o777
UNCHECKED = ("size-only", "none")


@dataclass(slots=True)
class StagedFile:
    # Where the bytes are now: an absolute path, or one in `holder`, which is the work area or DEST.
    location: str
    size: int
    sha256: str
    # The store's checksum that matched, "size-only", "none", or "generated".
    verified_by: str
    # Index of the SRC that it came from, and the object there. None for a generated file.
    source: int | None = None
    key: str | None = None
    version: str | None = None
    version_id: str | None = None
    # Its path before it was arranged, if it was unpacked or decrypted out of its object.
    member: str | None = None
    # What it links to, if it stays on a volume that the server shares.
    link: str | None = None
    # The object's date, from `Entry.modified`.
    modified: float | None = None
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
        """None if it lies elsewhere."""
        is_name = self.holder is area and not self.location.startswith("/")
        return self.location if is_name else area.name_of(self.location)

    @property
    def unchecked(self) -> bool:
        return self.verified_by in UNCHECKED


@dataclass
class StagedTree:
    """A model by its paths relative to DEST."""

    files: dict[str, StagedFile] = field(default_factory=dict)
    # Directories that the sources declare. Only a layout that needs an empty one creates it.
    directories: set[str] = field(default_factory=set)

    def sizes(self) -> Mapping[str, int]:
        return _View(self.files, attrgetter("size"))

    def hashes(self) -> Mapping[str, str]:
        return _View(self.files, attrgetter("sha256"))

    def open(self, path: str) -> BinaryIO:
        return self.files[path].open()


class _View(Mapping[str, T]):
    """One field of each file. A copy for 100,000 files would add to the run's peak memory."""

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
    """Open for writing. The umask decides who else may use the file."""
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
    done = os.pwrite(descriptor, data, offset)
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


class GeneratedFiles:
    """Holds files made here: unpacked, decrypted or generated. Emptied at the start of each run."""

    def __init__(self, prefix: str) -> None:
        """Each file's location is `prefix` and a number."""
        self.directory = os.path.dirname(prefix)
        self._prefix = prefix
        self._numbers = itertools.count()

    def new_location(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def second_name(self, directory: Directory, path: str) -> str:
        """A hard link, or a copy on a volume that has none."""
        (above, name), second = directory.at(path), self.new_location()
        try:
            os.link(name, second, src_dir_fd=above, follow_symlinks=False)
        except OSError:
            original = directory.open_file(path)
            executable = bool(os.fstat(original).st_mode & stat.S_IXUSR)
            return self.write(read_descriptor(original), executable=executable).location
        return second

    def write(self, chunks: Iterable[bytes | memoryview], *, executable: bool = False) -> StagedFile:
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
