"""Compares a destination with the model that is to replace it, and refuses what stands in the way."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.fs.workspace import Workspace


@dataclass
class DestinationDiff:
    """What lies in the directories of the old model and of the new one."""

    directories: set[str] = field(default_factory=set)
    # Files and links to remove or replace.
    stale: set[str] = field(default_factory=set)
    # Those of them that we did not write, or that somebody has changed since.
    unowned: set[str] = field(default_factory=set)
    # What others have put there, and whether each is a directory.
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
    """Of `files`, those not `arriving` are in place.

    `owned` are the old model's other files. `displaced` have to leave too, but are not ours to delete.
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
                kind = "a link" if os.path.islink(f"{workspace.root}/{path}") else "a file"
                raise in_the_way(workspace, path, f"is {kind}, and the model needs a directory there")
            elif not is_directory and path not in files and path.casefold() in folded:
                found.stale.add(path)
                found.unowned.add(path)
            elif is_directory or path not in files:
                found.foreign[path] = is_directory
    for path in with_parents(found.foreign):
        if path in files:
            raise in_the_way(workspace, path, "is a directory, and the model has a file of that name")
    return found


def refuse_names_that_fold_together(workspace: Workspace, files: Collection[str]) -> None:
    """On SMB and macOS volumes, the second of `a` and `A` would replace the first."""
    if _ignores_case(workspace):
        seen: dict[str, str] = {}
        for path in files:
            if (other := seen.setdefault(path.casefold(), path)) != path:
                raise in_the_way(
                    workspace, path, f"and {other} are one file on this volume, which ignores case"
                )


def _ignores_case(workspace: Workspace) -> bool:
    return bool(workspace.dest.status(paths.MUTEX.upper()))


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def with_parents(found: Iterable[str]) -> set[str]:
    """These paths and every directory above them, without the root."""
    every: set[str] = set()
    for deepest in found:
        path = deepest
        while path and path not in every:
            every.add(path)
            path = parent_of(path)
    return every


def in_the_way(workspace: Workspace, path: str, problem: str) -> BadDestination:
    return BadDestination(f"{workspace.root}/{path} {problem}", "move it away, or use another destination.")


def is_bookkeeping(path: str) -> bool:
    return path in (paths.MANIFEST, paths.MUTEX) or path.startswith((paths.WORK, paths.WATCH))
