"""Compares what is in DEST with the model that is to be published, and rejects paths that conflict."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.fs.workspace import Workspace


@dataclass
class DestinationDiff:
    """What the directories of the old and the new model hold now."""

    # The directories of either model that exist.
    directories: set[str] = field(default_factory=set)
    # Files and links to remove or replace.
    stale: set[str] = field(default_factory=set)
    # The stale paths that we did not write, or that were edited after we wrote them.
    unowned: set[str] = field(default_factory=set)
    # Other people's entries that stay in place, and whether each is a directory.
    foreign: dict[str, bool] = field(default_factory=dict)


def diff_destination(
    workspace: Workspace,
    files: Collection[str],
    arriving: Collection[str],
    directories: set[str],
    owned: set[str],
    displaced: set[str],
    old_directories: set[str],
) -> DestinationDiff:
    """Walk DEST and classify its entries. Raise BadDestination if a file and a directory conflict.

    `files` and `directories` are the new model's. Of its files, those that are not `arriving` are already in
    place. `owned` are the old model's files to delete. `displaced` must leave too, but are not ours to
    delete.
    """
    dest, found, pending = workspace.dest, DestinationDiff(), [""]
    folded = {path.casefold() for path in arriving} if _ignores_case(workspace) else ()
    while pending:
        directory = pending.pop()
        for name, is_directory in dest.scan(directory):
            path = paths.join(directory, name)
            if is_bookkeeping(path):
                continue
            if is_directory and (path in directories or path in old_directories):
                found.directories.add(path)
                pending.append(path)
            elif not is_directory and (path in owned or path in displaced or path in arriving):
                found.stale.add(path)
                if path not in owned:
                    found.unowned.add(path)
            elif path in directories:
                kind = "a link" if os.path.islink(f"{workspace.path}/{path}") else "a file"
                raise conflict_error(workspace, path, f"is {kind}, and the model needs a directory there")
            elif not is_directory and path not in files and path.casefold() in folded:
                found.stale.add(path)
                found.unowned.add(path)
            elif is_directory or path not in files:
                found.foreign[path] = is_directory
    for path in with_parents(found.foreign):
        if path in files:
            raise conflict_error(workspace, path, "is a directory, and the model has a file of that name")
    return found


def reject_case_collisions(workspace: Workspace, files: Collection[str]) -> None:
    """Reject paths that differ only in case if the volume ignores case, as one would replace the other."""
    if _ignores_case(workspace):
        seen: dict[str, str] = {}
        for path in files:
            if (other := seen.setdefault(path.casefold(), path)) != path:
                raise conflict_error(
                    workspace, path, f"and {other} are one file on this volume, which ignores case"
                )


def _ignores_case(workspace: Workspace) -> bool:
    """Probe with the mutex file, which exists for as long as the workspace is open."""
    return bool(workspace.dest.status(paths.MUTEX.upper()))


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def with_parents(found: Iterable[str]) -> set[str]:
    """Return these paths and every directory above them, except ""."""
    result: set[str] = set()
    for start in found:
        path = start
        while path and path not in result:
            result.add(path)
            path = parent_of(path)
    return result


def conflict_error(workspace: Workspace, path: str, problem: str) -> BadDestination:
    return BadDestination(f"{workspace.path}/{path} {problem}", "move it away, or use another destination.")


def is_bookkeeping(path: str) -> bool:
    """Whether `path` is the manifest, the mutex, or a file of a work area or of `watch`."""
    return path in (paths.MANIFEST, paths.MUTEX) or path.startswith((paths.WORK, paths.WATCH))
