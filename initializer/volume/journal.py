"""The only code that changes visible files: a list of steps that can be repeated until all are done.

Until the journal exists, the old model is untouched. Once it does, any run finishes it. In between
there is no manifest, so a manifest never names a file that is missing or of another version.
"""

import json
import os
import stat
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from initializer.core import paths
from initializer.core.log import log
from initializer.volume.files import make_folder, remove_file, remove_tree, sync, sync_volume
from initializer.volume.staged import create_file

_JOURNAL = f"{paths.WORK}/journal"
NEW_MANIFEST = f"{paths.WORK}/manifest"

# One call that syncs the volume beats this many that each wait for the disk. It is no default,
# as it also waits for whatever other pods have written to the node's disk.
_MOST_SINGLE_SYNCS = 64
_LONGEST_CLOCK_TICK = 0.02


@dataclass(frozen=True)
class Steps:
    """Paths are relative to the root; a move's first is relative to the work folder."""

    remove: list[str]
    # Folders to remove if they are empty, and then to create.
    prune: list[str]
    folders: list[str]
    moves: list[tuple[str, str]]


def exists(root: str) -> bool:
    return os.path.lexists(f"{root}/{_JOURNAL}")


def commit(root: str, steps: Steps) -> None:
    """The new manifest is already at NEW_MANIFEST."""
    draft = f"{root}/{_JOURNAL}.draft"
    remove_file(draft)
    with open(create_file(draft), "w") as file:
        json.dump({"schema_version": 1, **vars(steps)}, file)
    work = f"{root}/{paths.WORK}"
    staged = [f"{work}/{name}" for name, _ in steps.moves]
    folders = {location.rpartition("/")[0] for location in staged}
    _sync_all(root, [*staged, *folders, f"{root}/{NEW_MANIFEST}", draft])
    del staged
    os.rename(draft, f"{root}/{_JOURNAL}")
    sync(work)
    _apply(root, steps, recovering=False)


def recover(root: str) -> None:
    if not exists(root):
        return
    if steps := _read(f"{root}/{_JOURNAL}"):
        log.info("finishing an update of %s that was interrupted", root)
        _apply(root, steps, recovering=True)
    else:
        log.warning("the journal in %s is damaged, so the run starts afresh", root)
    remove_file(f"{root}/{_JOURNAL}")
    remove_tree(f"{root}/{paths.WORK}")


def _read(location: str) -> Steps | None:
    try:
        with open(location, "rb") as file:
            saved = json.load(file)
        steps = Steps(saved["remove"], saved["prune"], saved["folders"], [(a, b) for a, b in saved["moves"]])
        named = [
            *steps.remove,
            *steps.prune,
            *steps.folders,
            *(path for move in steps.moves for path in move),
        ]
        return steps if all(map(paths.is_plain, named)) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _apply(root: str, steps: Steps, *, recovering: bool) -> None:
    manifest, new_manifest = f"{root}/{paths.MANIFEST}", f"{root}/{NEW_MANIFEST}"
    if not os.path.lexists(new_manifest):
        return
    if os.path.lexists(manifest):
        os.unlink(manifest)
        sync(root)
    for path in steps.remove:
        if _is_ours_to_change(root, path) and not _is_folder(f"{root}/{path}"):
            remove_file(f"{root}/{path}")
    for folder in sorted(steps.prune, reverse=True):
        location = f"{root}/{folder}"
        if _is_ours_to_change(root, folder) and _is_folder(location) and not os.listdir(location):
            os.rmdir(location)
    for folder in sorted(steps.folders):
        if _is_ours_to_change(root, folder):
            make_folder(f"{root}/{folder}")
    newest = _move(root, steps.moves, recovering=recovering)
    touched = (f"{root}/{folder}" for folder in {*steps.folders, *steps.prune})
    _sync_all(root, [root, *filter(_is_folder, touched)])
    _seal(new_manifest, None if recovering else newest)
    os.rename(new_manifest, manifest)
    sync(root)


def _move(root: str, moves: Iterable[tuple[str, str]], *, recovering: bool) -> int:
    """Return the time of the last change."""
    target = root
    for name, path in moves:
        staged, target = f"{root}/{paths.WORK}/{name}", f"{root}/{path}"
        if not recovering or (os.path.lexists(staged) and _is_ours_to_change(root, path)):
            os.rename(staged, target)
    return 0 if recovering else os.lstat(target).st_ctime_ns


def _seal(manifest: str, newest_change: int | None) -> None:
    """A rerun trusts files older than the manifest. After a crash it must trust none."""
    try:
        if newest_change is None:
            os.utime(manifest, ns=(0, 0))
            return
        deadline = time.monotonic() + _LONGEST_CLOCK_TICK
        os.utime(manifest)
        while os.stat(manifest).st_mtime_ns <= newest_change and time.monotonic() < deadline:
            time.sleep(0.001)
            os.utime(manifest)
    except OSError:
        pass  # Then the manifest looks older than its files, which only costs a rehash.


def _sync_all(root: str, locations: Collection[str]) -> None:
    if len(locations) <= _MOST_SINGLE_SYNCS or not sync_volume(root):
        for location in locations:
            if not os.path.islink(location):
                sync(location)


def _is_folder(location: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(location).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _is_ours_to_change(root: str, path: str) -> bool:
    """False behind a link that somebody has put in a folder's place."""
    return all(_is_folder(f"{root}/{folder}") for folder in paths.parents(path))
