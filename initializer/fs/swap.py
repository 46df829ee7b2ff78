"""Makes an update of several top-level names appear in one step.

A stand-in, which holds hard links to the whole new model, is exchanged with DEST. DEST is updated out of
sight and exchanged back. It has to return, as a container that mounts DEST itself (with subPath, or
`docker -v`) keeps that very directory whatever its name becomes.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from initializer.core.log import log
from initializer.fs.directory import Directory
from initializer.fs.work_area import WorkArea

_PREFIX = "stand-in-"


def build(
    dest: Directory, area: WorkArea, directories: set[str], files: Iterable[tuple[Directory, str, str]]
) -> bool:
    """`files` gives where each lies now, and its path. False if the volume has no room or cannot do it."""
    if not area.can_exchange:
        return False
    top = _name_for(dest)
    try:
        area.make(top, stat.S_IMODE(os.fstat(dest.descriptor).st_mode))
        for directory in sorted(directories):
            area.make(f"{top}/{directory}")
        for holder, name, path in files:
            holder.link(name, area, f"{top}/{path}")
    except OSError as error:
        log.warning("each top-level name is updated by itself, as hard links fail: %s", error.strerror)
        area.remove(top)
        return False
    return True


@contextlib.contextmanager
def covering(root: str, dest: Directory, area: WorkArea) -> Iterator[None]:
    _exchange(root, dest, area)
    try:
        yield
    finally:
        uncover(root, dest, area)


def covered(area: WorkArea) -> Directory | None:
    """The real DEST, if a crash has left it in the work area."""
    for name in area.names():
        if (status := area.status(name)) and name == f"{_PREFIX}{status.st_ino}":
            return area.child(name)
    return None


def uncover(root: str, dest: Directory, area: WorkArea) -> None:
    if not os.path.samestat(os.lstat(root), os.fstat(dest.descriptor)):
        _exchange(root, dest, area)


def _exchange(root: str, dest: Directory, area: WorkArea) -> None:
    with Directory.open(os.path.dirname(root)) as parent:
        if area.exchange(_name_for(dest), parent, os.path.basename(root)):
            parent.sync()


def _name_for(dest: Directory) -> str:
    return f"{_PREFIX}{os.fstat(dest.descriptor).st_ino}"
