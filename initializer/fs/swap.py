"""Makes an update of several top-level names in DEST appear to a running server in one step.

A stand-in directory, which holds hard links to the whole new model, is exchanged with DEST. The real DEST is
updated out of sight and then exchanged back. It has to return, because a container that mounts DEST itself
(with subPath, or `docker -v`) keeps that directory whatever its name becomes.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from initializer.core.log import log
from initializer.fs.directory import Directory
from initializer.fs.staging import WorkArea

_PREFIX = "stand-in-"


def build_stand_in(
    dest: Directory, area: WorkArea, directories: set[str], files: Iterable[tuple[Directory, str, str]]
) -> bool:
    """Build the stand-in in the work area. Return False if the volume is full or cannot link or exchange.

    Each of `files` is a directory, the file's present path in it, and its path in the new model.
    """
    if not area.can_exchange:
        return False
    top = _stand_in_name(dest)
    try:
        area.make(top, stat.S_IMODE(os.fstat(dest.descriptor).st_mode))
        for directory in sorted(directories):
            area.make(f"{top}/{directory}")
        for origin, name, path in files:
            origin.link(name, area, f"{top}/{path}")
    except OSError as error:
        log.warning("each top-level name is updated by itself, as hard links fail: %s", error.strerror)
        area.remove(top)
        return False
    return True


@contextlib.contextmanager
def swapped_out(dest_path: str, dest: Directory, area: WorkArea) -> Iterator[None]:
    """Show the stand-in at DEST's path for the duration of the block."""
    _exchange(dest_path, dest, area)
    try:
        yield
    finally:
        swap_back(dest_path, dest, area)


def find_swapped_out(area: WorkArea) -> Directory | None:
    """Return the real DEST, if a crash has left it in the work area."""
    for name in area.names():
        if (status := area.status(name)) and name == f"{_PREFIX}{status.st_ino}":
            return area.child(name)
    return None


def swap_back(dest_path: str, dest: Directory, area: WorkArea) -> None:
    """Return the real DEST to its path, unless it is there already."""
    if not os.path.samestat(os.lstat(dest_path), os.fstat(dest.descriptor)):
        _exchange(dest_path, dest, area)


def _exchange(dest_path: str, dest: Directory, area: WorkArea) -> None:
    with Directory.open(os.path.dirname(dest_path)) as parent:
        if area.exchange(_stand_in_name(dest), parent, os.path.basename(dest_path)):
            parent.sync()


def _stand_in_name(dest: Directory) -> str:
    """Name the stand-in after DEST's inode, so that recovery can tell which directory is the real DEST."""
    return f"{_PREFIX}{os.fstat(dest.descriptor).st_ino}"
