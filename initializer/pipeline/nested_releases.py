"""Puts the current release in the place of each prefix inside a listing that `push` writes to.

A repository of models is fetched as one directory, while each model in it is pushed by its own name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from initializer.core import paths, release
from initializer.core.errors import NotFound
from initializer.core.types import Checksum, Snapshot

if TYPE_CHECKING:
    from initializer.policy.release_lock import ReleaseLock

COPY_FIX = "push the model again. If the prefix is being copied here, give STORAGE_WAIT long enough."


def find_prefixes(listed: Sequence[str]) -> list[str]:
    """Return the directories that have a pointer and a release, other than those inside another one."""
    suffix = f"/{release.POINTER}"
    found = {path.removesuffix(suffix) for path in listed if path.endswith(suffix)}
    parents = {parent for path in listed if f"/{release.RELEASES}/" in path for parent in paths.parents(path)}
    found &= {split[0] for split in map(release.split_release_directory, parents) if split}
    return sorted(prefix for prefix in found if found.isdisjoint(paths.parents(prefix)))


def with_current_releases(snapshot: Snapshot, locks: Mapping[str, "ReleaseLock"]) -> Snapshot:
    """Return the listing with only these releases' files in their prefixes, and held to their lock files."""
    inside = tuple(f"{prefix}/" for prefix in locks)
    entries = [entry for entry in snapshot.entries if not entry.path.startswith(inside)]
    directories = [path for path in snapshot.directories if not f"{path}/".startswith(inside)]
    stored = {entry.path: entry for entry in snapshot.entries if entry.path.startswith(inside)}
    for prefix, lock in locks.items():
        directories += (f"{prefix}/{path}" for path in lock.directories)
        for file in lock.files:
            path = f"{prefix}/{release.release_path(lock.digest)}/{file.path}"
            if not (entry := stored.get(path)):
                raise NotFound(f"the current release of {prefix} lacks {file.path}", COPY_FIX)
            checksum = Checksum("sha256", bytes.fromhex(file.sha256), from_lock=True)
            entries.append(
                replace(entry, path=f"{prefix}/{file.path}", checksum=checksum, executable=file.executable)
            )
    entries.sort(key=lambda entry: entry.path)
    return replace(snapshot, entries=tuple(entries), directories=tuple(directories))
