"""Small file-system operations that several parts share."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator

from initializer.core.errors import BadDestination, InitializerError, NoSpace
from initializer.core.text import human_size
from initializer.volume.pages import PageFlusher

CHUNK = 256 * 2**10
FOLDER_MODE = 0o755


def read_range(descriptor: int, start: int, end: int, buffer: memoryview) -> Iterator[memoryview]:
    """Each chunk is valid until the next. Stops early if the file does."""
    while start < end and (count := os.preadv(descriptor, [buffer[: end - start]], start)):
        yield buffer[:count]
        start += count


def read_file(location: str) -> Iterator[memoryview]:
    """A whole file, without leaving it in the page cache."""
    descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size, offset = os.fstat(descriptor).st_size, 0
        pages = PageFlusher(descriptor, writing=False)
        for chunk in read_range(descriptor, 0, size, memoryview(bytearray(min(size, CHUNK)))):
            yield chunk
            offset += len(chunk)
            pages.done_up_to(offset)
    finally:
        os.close(descriptor)


def sha256_of(location: str) -> str:
    digest = hashlib.sha256()
    for chunk in read_file(location):
        digest.update(chunk)
    return digest.hexdigest()


def make_folder(location: str, mode: int = FOLDER_MODE) -> None:
    """With its parents, open to every UID whatever the umask. Folders that exist stay as they are."""
    try:
        os.mkdir(location)
    except FileExistsError:
        return
    except FileNotFoundError:
        make_folder(os.path.dirname(location), mode)
        make_folder(location, mode)
        return
    try:
        # A volume with fsGroup passes its group down through the setgid bit.
        current = stat.S_IMODE(os.stat(location).st_mode)
        if current & mode != mode:
            os.chmod(location, current | mode)
    except OSError:
        pass  # SMB and some FUSE volumes fix modes at mount time.


def remove_file(location: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(location)


def remove_tree(location: str) -> None:
    """Follows no link. shutil does the same, but loads three compression libraries with it."""
    try:
        if not stat.S_ISDIR(os.lstat(location).st_mode):
            os.unlink(location)
            return
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in os.listdir(location):
        remove_tree(f"{location}/{name}")
    os.rmdir(location)


def sync(location: str) -> None:
    """A file's data, or a folder's names."""
    descriptor = os.open(location, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def sync_volume(folder: str) -> bool:
    """Everything on the volume in one call, if the system has that call."""
    import ctypes

    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return syncfs is not None and syncfs(descriptor) == 0
    finally:
        os.close(descriptor)


def free_space(folder: str) -> int | None:
    """None where the file system does not say, as some FUSE ones do not."""
    volume = os.statvfs(folder)
    return volume.f_bavail * volume.f_frsize if volume.f_blocks else None


def require_space(folder: str, needed: int, subject: str) -> None:
    free = free_space(folder)
    if free is not None and needed > free:
        raise NoSpace(
            f"{subject} needs {human_size(needed)} of space, and its volume has {human_size(free)} free",
            "give it a larger volume; an update needs room for the old and the new files.",
        )


@contextlib.contextmanager
def reporting_volume_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise volume_error(error, folder) from None


def volume_error(error: OSError, folder: str) -> InitializerError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return NoSpace(
            f"the volume of {folder} is full ({error.strerror})",
            "give it a larger volume; an archive or an update needs room for two copies.",
        )
    return BadDestination(
        f"cannot write to {folder}: {error.strerror or error}"
        + (f" ({error.filename})" if error.filename else ""),
        f"mount a folder there that UID {os.getuid()} may write, with fsGroup if need be.",
    )
