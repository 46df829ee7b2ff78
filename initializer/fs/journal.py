"""The only code that changes visible files: a list of renames that is done whole, or undone.

Nothing is deleted until the new manifest is in place. The old model's files wait in the work area, so a
failed step, or the run after a crash, can put them back without needing any space. The old manifest
leaves first and the new one comes last, so a manifest never names a missing file or another version's.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, cast, get_args

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.fs.directory import Directory
from initializer.fs.files import read_descriptor, sha256_of_chunks
from initializer.fs.work_area import WorkArea, sync_all

# MERGED: Names for the files that an update moves aside, because we did not write their bytes.
#
# They are hidden files at the top of DEST with a suffix of their own. Loaders go by suffix, and Triton takes
# every directory for a model, so no server opens them.

_SUFFIX = ".kept"
# Leaves room for the prefix, the number and the suffix in a name of 255 bytes.
_MAX_PATH_BYTES = 200


def free_names(dest: Directory, files: Iterable[str]) -> dict[str, str]:
    """Return a name for each path that neither an earlier copy nor another of these has."""
    names, taken = {}, set[str]()
    for path in sorted(files):
        escaped = path.replace("%", "%25").replace("/", "%2F").encode(errors="replace")
        end = escaped[-_MAX_PATH_BYTES:].decode(errors="ignore")
        candidates = (f"{paths.KEPT}{number}-{end}{_SUFFIX}" for number in itertools.count(1))
        names[path] = next(n for n in candidates if n.casefold() not in taken and not dest.status(n))
        taken.add(names[path].casefold())
    return names


JOURNAL = "journal"
NEW_MANIFEST = "manifest"
OLD_MANIFEST = "old-manifest"

Action = Literal[
    # Move a staged file into a new directory, which is still in the work area.
    "gather",
    # Move `name` to `path`, which is free, holds a file, or holds a directory.
    "add",
    "replace",
    "exchange",
    # Move `path` to `name`.
    "withdraw",
    # Move `path` to `name`, which for this action is in the destination too.
    "keep",
    # Remove the empty directory `path`, or move it to `name` if deleted files linger in it.
    "prune",
]


class Step(NamedTuple):
    action: Action
    # In the work area or, for "keep", in the destination.
    name: str
    # In the destination or, for "gather", in the work area.
    path: str
    # Of the directory that "exchange" brings in, as nothing else shows whether that has happened.
    inode: int = 0


def apply(dest: Directory, area: WorkArea, gathering: Iterable[Step], visible: Iterable[Step]) -> None:
    """The steps are in JOURNAL. It, NEW_MANIFEST and the staged files have been synced."""
    try:
        _gather(dest, area, gathering)
        if dest.status(paths.MANIFEST):
            dest.rename(paths.MANIFEST, area, OLD_MANIFEST)
            dest.sync()
        _sync(dest, {_do(dest, area, step) for step in visible})
        area.require_turn()
        area.rename(NEW_MANIFEST, dest, paths.MANIFEST)
    except BaseException:
        # If this fails, or the turn is lost, the journal stays for the next run.
        with contextlib.suppress(OSError, ValueError, BadDestination):
            _undo_all(dest, area)
        raise
    try:
        dest.sync()
    except OSError as error:
        # Its files are synced, and failing now would deny a model that the destination holds.
        log.warning("the model is in place, but its manifest may not outlast a power cut: %s", error.strerror)


def _gather(dest: Directory, area: WorkArea, steps: Iterable[Step]) -> None:
    try:
        _sync(area, {_do(dest, area, step) for step in steps})
        area.require_turn(ask=True)
    except BadDestination:
        area.remove(JOURNAL)  # The turn is lost, and the run that has it has nothing of ours to undo.
        raise


def recover(dest: Directory, area: WorkArea) -> set[str]:
    """Undo an interrupted update. If that cannot be done, return the files that it may have left."""
    if not (area.status(JOURNAL) and area.status(NEW_MANIFEST)):
        return set()
    log.info("undoing an update that was interrupted")
    left = set[str]()
    try:
        _undo_steps(dest, area)
    except (OSError, ValueError) as error:
        log.warning("the update cannot be undone (%s), so the run starts afresh", error)
        if not dest.status(paths.MANIFEST):
            left.update(filter(is_path, _files_left(dest, area)))
    _rescue(dest, area)
    with contextlib.suppress(OSError):
        area.remove(JOURNAL)
    return left


def _rescue(dest: Directory, area: WorkArea) -> None:
    steps = []
    for line in area.read_lines(JOURNAL):
        with contextlib.suppress(ValueError):
            steps.append(_parsed(line))
    if not (steps and (written := area.status(JOURNAL))):
        return
    # Only what is not ours is withdrawn into a new directory.
    all_in(dest, area, {s.name: s.path for s in steps if s.action == "withdraw" and "/" in s.name})
    directories = {step.name: step.path for step in steps if step.action in ("add", "exchange")}
    places = {}
    for action, name, path, _inode in steps:
        top, _, below = path.partition("/")
        if action in ("add", "replace", "exchange", "gather"):
            places[name] = paths.join(directories.get(top, top), below) if action == "gather" else path
    ours = {str(line.get("sha256")) for line in area.read_lines(NEW_MANIFEST) if isinstance(line, dict)}
    written_after(dest, area, places, written.st_mtime_ns, ours)


def complete(dest: Directory, area: WorkArea) -> None:
    """Do an interrupted update again from its start. If that fails, it is left for `recover`."""
    if area.status(JOURNAL) and area.status(NEW_MANIFEST):
        with contextlib.suppress(OSError, ValueError):
            steps = list(map(_parsed, area.read_lines(JOURNAL)))
            _undo_all(dest, area)
            area.write_lines(JOURNAL, steps)
            sync_all(area, [JOURNAL, ""])
            gathering = (step for step in steps if step.action == "gather")
            apply(dest, area, gathering, (step for step in steps if step.action != "gather"))


def is_path(value: object) -> bool:
    return isinstance(value, str) and paths.is_plain(value)


def _files_left(dest: Directory, area: WorkArea) -> Iterator[str]:
    """Those that hold what one of the two manifests says. Any other bytes may be somebody else's."""
    for name in (OLD_MANIFEST, NEW_MANIFEST, JOURNAL):
        for line in area.read_lines(name):
            match line:
                case {"path": str(path), "sha256": sha256} if _holds(dest, path, sha256, line.get("link")):
                    yield path
                case {"remove": list(removed)}:  # A journal of the first release, which could not be undone.
                    yield from removed


def _holds(dest: Directory, path: str, sha256: object, link: object) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if is_path(path) and link:
            above, name = dest.at(path)
            return os.readlink(name, dir_fd=above) == link
        return is_path(path) and sha256_of_chunks(read_descriptor(dest.open_file(path))) == sha256
    return False


def _sync(top: Directory, directories: set[str]) -> None:
    sync_all(
        top, [directory for directory in sorted(directories) if not directory or top.is_directory(directory)]
    )


def _do(dest: Directory, area: WorkArea, step: Step) -> str:
    """Return the directory whose names have changed."""
    action, name, path, _ = step
    area.require_turn()
    if action == "gather":
        area.rename(name, area, path)
    elif action == "withdraw":
        dest.rename(path, area, name)
    elif action == "keep":
        dest.rename(path, dest, name)
    elif action == "prune":
        _prune(dest, area, name, path)
    elif action == "add":
        area.rename(name, dest, path)
    elif action == "replace" or not area.exchange(name, dest, path):
        _vacate(dest, path, area, f"old-{name}")
        area.rename(name, dest, path)
    return path.rpartition("/")[0]


def _vacate(dest: Directory, path: str, area: WorkArea, name: str) -> None:
    """Keep what is at `path` as `name`, before a rename onto `path`. If it can, it leaves `path` in place.

    SMB refuses a rename onto a file that anybody has open. Linux then deletes that file and tries again,
    which fails too, and the file is gone once it is closed. So there it is always moved away first.
    """
    if not dest.file_system.is_smb:
        with contextlib.suppress(OSError):
            return dest.link(path, area, name)
    return dest.rename(path, area, name)


def _prune(dest: Directory, area: WorkArea, name: str, path: str) -> None:
    try:
        dest.remove_empty(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or any(dest.scan(path)):
            raise
        dest.rename(path, area, name)  # It holds only deleted files that are still open.


def _undo_all(dest: Directory, area: WorkArea) -> None:
    _undo_steps(dest, area)
    area.remove(JOURNAL)


def _undo_steps(dest: Directory, area: WorkArea) -> None:
    """Safe to repeat, and for steps that were never done."""
    area.require_turn(ask=True)
    steps = list(map(_parsed, area.read_lines(JOURNAL)))
    if dest.status(paths.MANIFEST):  # No visible step was done, or another run has published since.
        steps = [step for step in steps if step.action == "gather"]
    elif not steps and area.status(OLD_MANIFEST):
        raise ValueError("its journal is damaged")
    for action, name, path, inode in reversed(steps):
        area.require_turn()
        if action == "gather":
            _move_back(area, path, area, name)
        elif action == "withdraw":
            _move_back(area, name, dest, path)
        elif action == "keep":
            _move_back(dest, name, dest, path)
        elif action == "prune":
            _move_back(area, name, dest, path)
            dest.make(path)
        elif action == "exchange" and area.status(name):
            if (status := dest.status(path)) and status.st_ino == inode:
                area.exchange(name, dest, path)
            _move_back(area, f"old-{name}", dest, path)
        elif action == "replace" and area.status(f"old-{name}") and dest.status(path):
            _put_back(dest, area, name, path)
        else:
            _move_back(dest, path, area, name)
            _move_back(area, f"old-{name}", dest, path)
    _sync(dest, {step.path.rpartition("/")[0] for step in steps})
    _move_back(area, OLD_MANIFEST, dest, paths.MANIFEST)


def _put_back(dest: Directory, area: WorkArea, name: str, path: str) -> None:
    """Undo "replace" as it was done, with no moment at which `path` is missing."""
    if not (new := area.status(name)):
        _vacate(dest, path, area, name)
    elif not ((current := dest.status(path)) and os.path.samestat(new, current)):
        return  # The new file never arrived.
    area.rename(f"old-{name}", dest, path)


def _move_back(directory: Directory, path: str, origin: Directory, old_path: str) -> None:
    if directory.status(path) and not origin.status(old_path):
        directory.rename(path, origin, old_path)


def _parsed(line: object) -> Step:
    match line:
        case [action, str(name), str(path), int(inode)] if action in get_args(Action):
            if is_path(name) and is_path(path):
                return Step(cast(Action, action), name, path, inode)
    raise ValueError("its journal is damaged, or is an earlier release's")


# MERGED: Saves other people's files that an interrupted update, or undoing it, has left in the work area.
#
# The area is about to be deleted. It may hold a file that the update was carrying over to a new directory, or
# one that somebody saved over a file of the new model after the interruption.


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
    area.rename(name, dest, free := free_names(dest, [path])[path])
    log.warning("moved %s to %s: we did not write it, and an interrupted update had displaced it", path, free)
