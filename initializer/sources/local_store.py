"""Writes to a directory on a volume. Each file is synced under a hidden name before it gets its own."""

import contextlib
import errno
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from initializer.core import paths
from initializer.core.errors import Transient, changed
from initializer.core.types import Entry
from initializer.fs.directory import Directory
from initializer.fs.files import make_directory, remove_file, reporting_volume_errors
from initializer.fs.mutex import Lease
from initializer.fs.pagecache import PageFlusher
from initializer.fs.staging import create_file, write_at
from initializer.fs.write_behind import sync_data
from initializer.sources.base import Context
from initializer.sources.local import SNAPSHOT_DIRECTORIES, version_of
from initializer.sources.store import Condition, Document, Exists, Store
from initializer.sources.target import Advance, ModelFile

if TYPE_CHECKING:
    from initializer.sources.local import LocalSource

_TEMPORARY = f"{paths.WORK}-push-"
_CHUNK_BYTES = 2**20
_MAX_COPY_BYTES = 128 * 2**20
# A pointer differs from every other within these first bytes.
_MAX_COMPARED_BYTES = 2**16
# What NFS renames a deleted file to while it is open.
_NFS_LEFTOVER = ".nfs"


class DirectoryStore(Store):
    """A document's version is a hash of it, as two writes may fall within one tick of a volume's clock."""

    def __init__(self, source: "LocalSource", context: Context, uri: str) -> None:
        super().__init__(source, context)
        self.uri = uri
        self._sweeping = threading.Lock()
        self._is_swept = False

    def key_of(self, path: str) -> str:
        return os.path.join(self.prefix, path) if path else self.prefix

    def find(self, path: str) -> Entry | None:
        location = self.key_of(path)
        with reporting_volume_errors(self.prefix):
            return _entry(path, location, os.stat(location)) if os.path.isfile(location) else None

    def walk(self, directory: str = "") -> Iterator[Entry]:
        """Links are yielded as files, and never followed."""
        pending = [directory]
        while pending:
            parent = pending.pop()
            absent = contextlib.suppress(FileNotFoundError, NotADirectoryError)
            with reporting_volume_errors(self.prefix), absent, os.scandir(self.key_of(parent)) as children:
                for child in children:
                    path = paths.join(parent, child.name)
                    if not child.is_dir(follow_symlinks=False):
                        if parent or not (paths.is_reserved(path) or path.startswith(_NFS_LEFTOVER)):
                            yield _entry(path, child.path, child.stat(follow_symlinks=False))
                    elif parent or child.name not in (*SNAPSHOT_DIRECTORIES, paths.LOST_AND_FOUND):
                        pending.append(path)

    def read(self, path: str, max_bytes: int) -> Document | None:
        data = self.context.retry(lambda: self.source.read_key(self.key_of(path), max_bytes))
        return None if data is None else Document(data, _version_of_document(data))

    def write(self, path: str, data: bytes, condition: Condition | None = None) -> bool:
        location = self.key_of(path)
        top = self.prefix if path else os.path.dirname(location)
        with self._temporary_file(top, location) as (descriptor, temporary):
            write_at(descriptor, data, 0)
            sync_data(descriptor)
            with Lease(top) if condition else contextlib.nullcontext() as lease:
                if condition and lease:
                    if _version_at(location) != condition.version:
                        return False
                    lease.require(confirm=True)
                _flock(descriptor, fcntl.LOCK_UN)
                os.replace(temporary, location)
            for directory in dict.fromkeys((os.path.dirname(location), top)):
                _sync_directory(directory)
        return True

    def upload(self, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        def attempt() -> None:
            with self._new_file(path, file) as descriptor:
                reader, pages = file.open(), PageFlusher(descriptor)
                while chunk := reader.read(_CHUNK_BYTES):
                    write_at(descriptor, chunk, reader.tell() - len(chunk))
                    pages.done_up_to(reader.tell())
                    advance(len(chunk))
                pages.finish()

        self.context.retry(attempt)

    def copy(self, original: Entry, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        """Let the volume share the blocks, or copy them on its server.

        A hard link would change the original's ctime, which a pod that is reading it takes for a write.
        """
        with self._new_file(path, file) as descriptor, open(original.key, "rb") as stream:
            copied = 0
            while count := _copy_some(stream.fileno(), descriptor):
                copied += count
                advance(count)
            if copied != file.size or version_of(os.fstat(stream.fileno())) != original.version:
                raise changed(original.key)

    def sync(self, directory: str) -> None:
        with reporting_volume_errors(self.prefix):
            for location, _, _ in os.walk(self.key_of(directory)):
                _sync_directory(location)
            for parent in (*paths.parents(directory), ""):
                _sync_directory(self.key_of(parent))
            with contextlib.suppress(PermissionError):
                _sync_directory(os.path.dirname(self.prefix))

    @contextlib.contextmanager
    def _new_file(self, path: str, file: ModelFile) -> Iterator[int]:
        """Yield a descriptor to fill. The file then appears at `path`, unless one is there."""
        location = self.key_of(path)
        with self._temporary_file(self.prefix, location, executable=file.executable) as (
            descriptor,
            temporary,
        ):
            yield descriptor
            sync_data(descriptor)
            _flock(descriptor, fcntl.LOCK_UN)
            try:
                os.link(temporary, location)
            except OSError:  # It exists, or the volume has no hard links.
                if os.path.lexists(location):
                    raise Exists from None
                os.rename(temporary, location)

    @contextlib.contextmanager
    def _temporary_file(
        self, top: str, location: str, *, executable: bool = False
    ) -> Iterator[tuple[int, str]]:
        """Yield the descriptor and the path of a hidden file in `top`, which is to become `location`."""
        temporary = os.path.join(top, _TEMPORARY + os.urandom(8).hex())
        with reporting_volume_errors(top):
            make_directory(os.path.dirname(location))
            self._sweep(top)
            descriptor = create_file(temporary, executable=executable)
            try:
                _flock(descriptor, fcntl.LOCK_EX)
                yield descriptor, temporary
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE) and not os.path.lexists(temporary):
                    raise Transient(f"another push took {temporary} for a leftover") from None
                raise
            finally:
                os.close(descriptor)
                remove_file(temporary)

    def _sweep(self, top: str) -> None:
        """Remove the hidden files of pushes that were killed, which are those with no flock."""
        with self._sweeping:
            for name in () if self._is_swept else os.listdir(top):
                if name.startswith(_TEMPORARY):
                    _remove_if_unlocked(os.path.join(top, name))
            self._is_swept = True


def _copy_some(source: int, destination: int) -> int:
    # Pythons that were built against an old C library, as conda-forge's are, have no copy_file_range.
    if hasattr(os, "copy_file_range"):
        return os.copy_file_range(source, destination, _MAX_COPY_BYTES)
    return os.sendfile(destination, source, None, _MAX_COPY_BYTES)


def _flock(descriptor: int, operation: int) -> None:
    """Mark a hidden file as in use, or end that before it is visible: on SMB a flock keeps readers out."""
    with contextlib.suppress(OSError):  # The volume may have no flock.
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)


def _remove_if_unlocked(location: str) -> None:
    with contextlib.suppress(OSError), open(os.open(location, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(location)


def _entry(path: str, location: str, status: os.stat_result) -> Entry:
    return Entry(path, location, status.st_size, version_of(status))


def _version_at(location: str) -> str | None:
    with contextlib.suppress(FileNotFoundError), open(location, "rb") as file:
        return _version_of_document(file.read(_MAX_COMPARED_BYTES))
    return None


def _version_of_document(data: bytes) -> str:
    return hashlib.sha256(data[:_MAX_COMPARED_BYTES]).hexdigest()


def _sync_directory(location: str) -> None:
    with Directory.open(location) as directory:
        directory.sync("")
