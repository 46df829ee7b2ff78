"""Saves other people's files that an interrupted update, or undoing it, has left in the work area.

The area is about to be deleted. It may hold a file that the update was carrying over to a new directory, or
one that somebody saved over a file of the new model after the interruption.
"""

import contextlib
import stat
from collections.abc import Iterator, Mapping

from initializer.core.log import log
from initializer.fs import kept
from initializer.fs.directory import Directory
from initializer.fs.files import read_descriptor, sha256_of_chunks
from initializer.fs.work_area import WorkArea


def all_in(dest: Directory, area: WorkArea, places: Mapping[str, str]) -> None:
    """`places` maps names in the work area to the paths that they had in the destination."""
    for name, path, _ in _files(area, places):
        _keep(dest, area, name, path)


def written_after(
    dest: Directory, area: WorkArea, places: Mapping[str, str], time: int, ours: set[str]
) -> None:
    """The files that are newer than `time`, by the volume's clock, unless their SHA-256 is one of `ours`."""
    for name, path, modified in _files(area, places):
        if modified > time and _sha256(area, name) not in ours:
            _keep(dest, area, name, path)


def _sha256(area: WorkArea, name: str) -> str | None:
    with contextlib.suppress(OSError):
        return sha256_of_chunks(read_descriptor(area.open_file(name)))
    return None


def _files(area: WorkArea, places: Mapping[str, str]) -> Iterator[tuple[str, str, int]]:
    pending = list(places.items())
    while pending:
        name, path = pending.pop()
        with contextlib.suppress(OSError, ValueError):
            if (status := area.status(name)) and stat.S_ISREG(status.st_mode):
                yield name, path, status.st_mtime_ns
            elif status and stat.S_ISDIR(status.st_mode):
                with area.child(name) as directory:
                    pending += [(f"{name}/{inner}", f"{path}/{inner}") for inner, _ in directory.scan()]


def _keep(dest: Directory, area: WorkArea, name: str, path: str) -> None:
    area.rename(name, dest, free := kept.free_names(dest, [path])[path])
    log.warning("moved %s to %s: we did not write it, and an interrupted update had displaced it", path, free)
