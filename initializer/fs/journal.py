"""Changes the visible files in DEST through a journal: a list of renames that is completed or undone.

Nothing is deleted until the new manifest is in place. The old model's files wait in the work area, so a
failed step, or the run after a crash, can move them back without needing free space. The old manifest leaves
first and the new one arrives last, so a manifest never names a missing file or another version's.

The journal's lines and the names of its files are a stored format: the next release may have to recover them.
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
from initializer.fs.staging import WorkArea, sync_all

# Names in the work area.
JOURNAL = "journal"
NEW_MANIFEST = "manifest"
OLD_MANIFEST = "old-manifest"

_KEPT_SUFFIX = ".kept"
# With the prefix, the number and the suffix, a kept file's name must fit in 255 bytes.
_MAX_KEPT_PATH_BYTES = 200

Action = Literal[
    # Move a staged file into a new directory, which is still in the work area.
    "gather",
    # Move `name` to `path`, which is free ("add"), holds a file ("replace") or holds a directory
    # ("exchange").
    "add",
    "replace",
    "exchange",
    # Move `path` to `name`.
    "withdraw",
    # Move `path` to `name`, which for this action is in DEST too, so that the file outlasts the update.
    "keep",
    # Remove the empty directory `path`, or move it to `name` if deleted files are still open in it.
    "prune",
]


class JournalStep(NamedTuple):
    """One line of the journal."""

    action: Action
    # A path in the work area or, for "keep", in DEST.
    name: str
    # A path in DEST or, for "gather", in the work area.
    path: str
    # The inode of the directory that "exchange" brings in. Nothing else shows whether the exchange happened.
    inode: int = 0


def apply(
    dest: Directory, area: WorkArea, gathering: Iterable[JournalStep], visible: Iterable[JournalStep]
) -> None:
    """Perform the steps and put the new manifest in place, or undo them all and raise.

    The caller has written the steps to JOURNAL, and has synced it, NEW_MANIFEST and the staged files.
    """
    try:
        _gather(dest, area, gathering)
        if dest.status(paths.MANIFEST):
            dest.rename(paths.MANIFEST, area, OLD_MANIFEST)
            dest.sync()
        _sync_directories(dest, {_perform(dest, area, step) for step in visible})
        area.require_lease()
        area.rename(NEW_MANIFEST, dest, paths.MANIFEST)
    except BaseException:
        # If the undo fails, or the lease is lost, the journal stays for the next run.
        with contextlib.suppress(OSError, ValueError, BadDestination):
            _roll_back(dest, area)
        raise
    try:
        dest.sync()
    except OSError as error:
        # The model's files are synced. Failing now would report an error although DEST holds the model.
        log.warning("the model is in place, but its manifest may not outlast a power cut: %s", error.strerror)


def _gather(dest: Directory, area: WorkArea, steps: Iterable[JournalStep]) -> None:
    try:
        _sync_directories(area, {_perform(dest, area, step) for step in steps})
        area.require_lease(confirm=True)
    except BadDestination:
        area.remove(JOURNAL)  # The lease is lost, and nothing visible is left for its holder to undo.
        raise


def recover(dest: Directory, area: WorkArea) -> set[str]:
    """Undo an interrupted update. If that is impossible, return the files of ours that it left in DEST."""
    if not (area.status(JOURNAL) and area.status(NEW_MANIFEST)):
        return set()
    log.info("undoing an update that was interrupted")
    left = set[str]()
    try:
        _undo_steps(dest, area)
    except (OSError, ValueError) as error:
        log.warning("the update cannot be undone (%s), so the run starts again", error)
        if not dest.status(paths.MANIFEST):
            left.update(filter(is_safe_path, _files_left(dest, area)))
    _rescue_foreign_files(dest, area)
    with contextlib.suppress(OSError):
        area.remove(JOURNAL)
    return left


def complete(dest: Directory, area: WorkArea) -> None:
    """Undo an interrupted update and apply it again. If that fails, it is left for `recover`."""
    if area.status(JOURNAL) and area.status(NEW_MANIFEST):
        with contextlib.suppress(OSError, ValueError):
            steps = list(map(_parse_step, area.read_lines(JOURNAL)))
            _roll_back(dest, area)
            area.write_lines(JOURNAL, steps)
            sync_all(area, [JOURNAL, ""])
            gathering = (step for step in steps if step.action == "gather")
            apply(dest, area, gathering, (step for step in steps if step.action != "gather"))


def is_safe_path(value: object) -> bool:
    """Whether a value read from the volume is a path that we could have published."""
    return isinstance(value, str) and paths.is_plain(value)


def _files_left(dest: Directory, area: WorkArea) -> Iterator[str]:
    """Yield the paths whose bytes match either manifest. Any other bytes may be somebody else's."""
    for name in (OLD_MANIFEST, NEW_MANIFEST, JOURNAL):
        for line in area.read_lines(name):
            match line:
                case {"path": str(path), "sha256": sha256} if _has_content(
                    dest, path, sha256, line.get("link")
                ):
                    yield path
                case {"remove": list(removed)}:  # Release 0.1's journal, which cannot be undone.
                    yield from removed


def _has_content(dest: Directory, path: str, sha256: object, link: object) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if is_safe_path(path) and link:
            parent, name = dest.at(path)
            return os.readlink(name, dir_fd=parent) == link
        return is_safe_path(path) and sha256_of_chunks(read_descriptor(dest.open_file(path))) == sha256
    return False


def _sync_directories(top: Directory, directories: set[str]) -> None:
    sync_all(
        top, [directory for directory in sorted(directories) if not directory or top.is_directory(directory)]
    )


def _perform(dest: Directory, area: WorkArea, step: JournalStep) -> str:
    """Perform one step, and return the directory that must be synced for it."""
    action, name, path, _ = step
    area.require_lease()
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
        _preserve(dest, path, area, f"old-{name}")
        area.rename(name, dest, path)
    return path.rpartition("/")[0]


def _preserve(dest: Directory, path: str, area: WorkArea, name: str) -> None:
    """Preserve the file at `path` as `name`, before a rename onto `path`.

    A hard link is preferred, as `path` is then never missing. On SMB the file is always moved: the server
    rejects a rename onto an open file, and Linux then deletes that file and fails again, which would lose it.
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


def _roll_back(dest: Directory, area: WorkArea) -> None:
    _undo_steps(dest, area)
    area.remove(JOURNAL)


def _undo_steps(dest: Directory, area: WorkArea) -> None:
    """Undo the steps in reverse order. This is safe to repeat, and for steps that were never performed."""
    area.require_lease(confirm=True)
    steps = list(map(_parse_step, area.read_lines(JOURNAL)))
    if dest.status(paths.MANIFEST):  # No visible step was done, or another run has published since.
        steps = [step for step in steps if step.action == "gather"]
    elif not steps and area.status(OLD_MANIFEST):
        raise ValueError("its journal is damaged")
    for action, name, path, inode in reversed(steps):
        area.require_lease()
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
            _undo_replace(dest, area, name, path)
        else:
            _move_back(dest, path, area, name)
            _move_back(area, f"old-{name}", dest, path)
    _sync_directories(dest, {step.path.rpartition("/")[0] for step in steps})
    _move_back(area, OLD_MANIFEST, dest, paths.MANIFEST)


def _undo_replace(dest: Directory, area: WorkArea, name: str, path: str) -> None:
    """Undo a "replace" step without a moment at which `path` is missing."""
    if not (new := area.status(name)):
        _preserve(dest, path, area, name)
    elif not ((current := dest.status(path)) and os.path.samestat(new, current)):
        return  # The new file never arrived.
    area.rename(f"old-{name}", dest, path)


def _move_back(directory: Directory, path: str, origin: Directory, old_path: str) -> None:
    if directory.status(path) and not origin.status(old_path):
        directory.rename(path, origin, old_path)


def _parse_step(line: object) -> JournalStep:
    match line:
        case [action, str(name), str(path), int(inode)] if action in get_args(Action):
            if is_safe_path(name) and is_safe_path(path):
                return JournalStep(cast(Action, action), name, path, inode)
    raise ValueError("its journal is damaged, or is an earlier release's")


def _rescue_foreign_files(dest: Directory, area: WorkArea) -> None:
    """Move other people's files from the work area, which is about to be deleted, to kept names in DEST.

    An update may have been carrying one over to a new directory. Or somebody saved one over a file of the new
    model after the interruption, and the undo has moved it here. Such a file is newer than the journal, by
    the volume's clock, and has none of the new manifest's hashes.
    """
    steps = []
    for line in area.read_lines(JOURNAL):
        with contextlib.suppress(ValueError):
            steps.append(_parse_step(line))
    if not (steps and (written := area.status(JOURNAL))):
        return
    # Only other people's files are withdrawn into a new directory.
    carried = {s.name: s.path for s in steps if s.action == "withdraw" and "/" in s.name}
    for name, path, _ in _walk_files(area, carried):
        _move_aside(dest, area, name, path)
    directories = {step.name: step.path for step in steps if step.action in ("add", "exchange")}
    places = {}
    for action, name, path, _inode in steps:
        top, _, below = path.partition("/")
        if action in ("add", "replace", "exchange", "gather"):
            places[name] = paths.join(directories.get(top, top), below) if action == "gather" else path
    ours = {str(line.get("sha256")) for line in area.read_lines(NEW_MANIFEST) if isinstance(line, dict)}
    for name, path, modified in _walk_files(area, places):
        if modified > written.st_mtime_ns and _sha256(area, name) not in ours:
            _move_aside(dest, area, name, path)


def _sha256(area: WorkArea, name: str) -> str | None:
    with contextlib.suppress(OSError):
        return sha256_of_chunks(read_descriptor(area.open_file(name)))
    return None


def _walk_files(area: WorkArea, places: Mapping[str, str]) -> Iterator[tuple[str, str, int]]:
    """Yield the name, the path in DEST and the mtime of each regular file at or below `places`.

    `places` maps names in the work area to their paths in DEST.
    """
    pending = list(places.items())
    while pending:
        name, path = pending.pop()
        with contextlib.suppress(OSError, ValueError):
            if (status := area.status(name)) and stat.S_ISREG(status.st_mode):
                yield name, path, status.st_mtime_ns
            elif status and stat.S_ISDIR(status.st_mode):
                with area.child(name) as directory:
                    pending += [(f"{name}/{inner}", f"{path}/{inner}") for inner, _ in directory.scan()]


def _move_aside(dest: Directory, area: WorkArea, name: str, path: str) -> None:
    area.rename(name, dest, kept_name := choose_kept_names(dest, [path])[path])
    log.warning(
        "moved %s to %s: we did not write it, and an interrupted update had displaced it", path, kept_name
    )


def choose_kept_names(dest: Directory, files: Iterable[str]) -> dict[str, str]:
    """Choose an unused name for each file that is to be moved aside because we did not write its bytes.

    The names are hidden files at the top of DEST, with a suffix of their own. No server opens them: loaders
    choose files by suffix, and Triton takes only directories for models.
    """
    names, taken = {}, set[str]()
    for path in sorted(files):
        escaped = path.replace("%", "%25").replace("/", "%2F").encode(errors="replace")
        end = escaped[-_MAX_KEPT_PATH_BYTES:].decode(errors="ignore")
        candidates = (f"{paths.KEPT}{number}-{end}{_KEPT_SUFFIX}" for number in itertools.count(1))
        names[path] = next(n for n in candidates if n.casefold() not in taken and not dest.status(n))
        taken.add(names[path].casefold())
    return names
