"""Reads, hashes and removes files by path, measures free space, and explains a volume's errors."""

import contextlib
import errno
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator

from initializer.core import paths
from initializer.core.errors import BadConfig, BadDestination, InitializerError, NoSpace
from initializer.core.log import human_size
from initializer.fs import limits
from initializer.fs.directory import Directory, add_mode
from initializer.fs.mounts import FileSystem, file_system_of
from initializer.fs.pagecache import PageFlusher

CHUNK_BYTES = 256 * 2**10

# The errors of object store mounts that can only stream whole files. A lack of permission is EACCES instead.
_UNSUPPORTED_BY_FUSE = (errno.EPERM, errno.ESPIPE, errno.EBADF, errno.ENOTSUP, errno.ENOSYS)


class CacheEmptied(NoSpace):
    """The volume was full and the cache on it has been emptied, so a retry without the cache may succeed."""


def read_range(descriptor: int, start: int, end: int, buffer: memoryview) -> Iterator[memoryview]:
    """Yield the bytes from `start` to `end`, or to the end of the file. Each chunk overwrites the last."""
    while start < end and (count := os.preadv(descriptor, [buffer[: end - start]], start)):
        yield buffer[:count]
        start += count


def read_file(location: str) -> Iterator[memoryview]:
    yield from read_descriptor(os.open(location, os.O_RDONLY | os.O_NONBLOCK))


def read_descriptor(descriptor: int, max_bytes: int = sys.maxsize) -> Iterator[memoryview]:
    """Yield a file's bytes without filling the page cache, and then close the descriptor."""
    try:
        size, offset = min(max_bytes, os.fstat(descriptor).st_size), 0
        pages = PageFlusher(descriptor, writing=False)
        for chunk in read_range(descriptor, 0, size, memoryview(bytearray(min(size, CHUNK_BYTES)))):
            yield chunk
            offset += len(chunk)
            pages.done_up_to(offset)
    finally:
        os.close(descriptor)


def sha256_of(location: str) -> str:
    return sha256_of_chunks(read_file(location))


def sha256_of_chunks(chunks: Iterable[memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def make_directory(location: str, mode: int | None = None) -> None:
    """Create a directory and its missing parents. A `mode` overrides the umask for those that are new."""
    for directory in reversed(list(itertools.takewhile(_is_missing, (location, *paths.parents(location))))):
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory)
            if mode:
                add_mode(directory, mode)


def _is_missing(location: str) -> bool:
    return not os.path.lexists(location)


def remove_file(location: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(location)


def remove_tree(location: str) -> None:
    """Remove a file or a tree if it exists, following no link at or below `location`."""
    if os.path.lexists(location):
        with Directory.open(os.path.dirname(location)) as parent:
            parent.remove(os.path.basename(location))


def free_space(directory: str | int) -> int | None:
    """Return how many bytes this container can still write. On a tmpfs, its memory limit counts too."""
    free, memory = free_on_volume(directory), limits.free_memory(directory)
    return memory.size if memory and (free is None or memory.size < free) else free


def free_on_volume(directory: str | int) -> int | None:
    """Return the volume's free bytes, or None if it reports no size, as with some FUSE mounts."""
    volume = os.statvfs(directory)
    return volume.f_bavail * volume.f_frsize if volume.f_blocks else None


def require_space(directory: str, needed: int, subject: str) -> None:
    """Raise NoSpace unless `needed` bytes fit in `directory`. `subject` names them in the message."""
    limits.require_memory(directory, needed, subject)
    free = free_on_volume(directory)
    if free is not None and needed > free:
        raise NoSpace(
            f"{subject} needs {human_size(needed)} of space, and its volume has {human_size(free)} free",
            "give it a larger volume; an update needs space for the old and the new files.",
        )


@contextlib.contextmanager
def reporting_volume_errors(directory: str) -> Iterator[None]:
    """Turn an OSError in the block into the error that `volume_error` gives."""
    try:
        yield
    except OSError as error:
        raise volume_error(error, directory) from None


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, NoSpace) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def volume_error(error: OSError, directory: str) -> InitializerError:
    """Translate an OSError from the volume of `directory` into an error with a cause and a fix."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return BadConfig(
            f"no more files can be opened ({error.strerror})",
            "raise the limit on open files (ulimit -n), or lower STORAGE_CONNECTIONS.",
        )
    if isinstance(error, limits.MemoryFull):
        return NoSpace(f"{directory} is full: {error.strerror}", limits.MEMORY_FIX)
    if is_out_of_space(error) or error.errno == errno.EFBIG:
        return NoSpace(
            f"the volume of {directory} is full ({error.strerror})",
            "give it more space or inodes; an archive or an update needs space for two copies.",
        )
    name = str(error.filename or "")
    if error.errno in _UNSUPPORTED_BY_FUSE and _file_system_at(directory).is_fuse:
        return BadDestination(
            f"{directory} is on a FUSE volume that cannot rewrite, reread or rename a file"
            f" ({error.strerror})",
            "give the mount a write cache, as with rclone's --vfs-cache-mode writes, or use another volume.",
        )
    is_denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT)
    return BadDestination(
        f"cannot write to {directory}: {error.strerror or error}"
        + (f" ({name[:200]})" if name and not name.startswith("/proc/") else ""),
        f"mount a directory there that UID {os.getuid()} may write, with fsGroup if need be."
        if is_denied
        else "check the volume, and that nothing else is changing the destination.",
    )


def _file_system_at(location: str) -> FileSystem:
    with contextlib.suppress(OSError):
        return file_system_of(location)
    return FileSystem()
