"""Plans and commits the update that replaces the model in DEST with a staged one.

Preparing checks permissions, and creates every new directory and link in the work area. All that is left for
the commit is renames, which the journal can undo.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from initializer.core import documents, paths
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.fs import journal, swap
from initializer.fs.diff import (
    conflict_error,
    diff_destination,
    is_bookkeeping,
    parent_of,
    reject_case_collisions,
    with_parents,
)
from initializer.fs.directory import Directory
from initializer.fs.journal import JournalStep
from initializer.fs.mounts import mount_points
from initializer.fs.previous import PreviousModel, stamp_manifest
from initializer.fs.staging import StagedFile, StagedTree, sync_all
from initializer.fs.workspace import Workspace

_MAX_LOGGED_FILES = 50


def prepare(
    workspace: Workspace,
    tree: StagedTree,
    manifest: Manifest,
    old: PreviousModel,
    hiding: Collection[str] = (),
) -> "Update":
    """Plan an update and stage all that it needs, without changing anything visible.

    `tree.directories` holds only the empty directories to create. `hiding` are other people's entries that
    would hide the model: files to move aside, and empty directories, which end in "/".
    """
    reject_case_collisions(workspace, tree.files)
    update = Update(workspace, tree, old, hiding)
    update.stage(manifest)
    return update


def commit_all(updates: Sequence["Update"]) -> None:
    """Commit several updates. If this raises, every DEST still holds its old model."""
    with contextlib.ExitStack() as applied:
        for update in updates:
            update.apply()
            applied.callback(update.undo)
        applied.pop_all()
    for update in updates:
        update.finish()


def foreign_names(workspace: Workspace, old: PreviousModel) -> list[str]:
    """Return the names at the top of DEST that are not ours. A directory's name ends in "/"."""
    ours = itertools.chain(old.paths(), old.created_directories(), workspace.leftovers)
    tops = {path.partition("/")[0] for path in ours}
    return sorted(
        name + "/" * directory
        for name, directory in workspace.dest.scan()
        if not (name in tops or is_bookkeeping(name) or name.startswith(paths.KEPT))
    )


class Update:
    """The planned change of one DEST. Use `prepare` to create one, and then `commit` or `commit_all`.

    A new directory is filled in the work area and moved into place whole. While a server is reading DEST, so
    is a changed one, if the volume can exchange directories. Other files are renamed one by one.
    """

    def __init__(
        self, workspace: Workspace, tree: StagedTree, old: PreviousModel, hiding: Collection[str]
    ) -> None:
        self._workspace, self._dest, self._area = workspace, workspace.dest, workspace.area
        self._files = tree.files
        # The new model's files that have to be renamed into place.
        self._arriving = dict(tree.files)
        self._hiding = hiding
        owned, edited = self._compare_with(old)
        owned |= workspace.leftovers | _replaceable_kserve_links(workspace, tree)
        displaced = {*edited, *hiding}
        needed = with_parents(itertools.chain(map(parent_of, tree.files), tree.directories))
        old_directories = with_parents(
            itertools.chain(map(parent_of, owned | displaced), old.created_directories())
        )
        self._diff = diff = diff_destination(
            workspace, tree.files, self._arriving, needed, owned, displaced, old_directories
        )
        # The new name of each file that is moved aside, because we did not write its bytes.
        self._kept = journal.choose_kept_names(self._dest, self._files_to_keep(old))
        self._directories = needed | with_parents(map(parent_of, diff.foreign))
        self._obsolete = diff.directories - self._directories
        # The directories that are built in the work area, each with its path there.
        self._rebuilt: dict[str, str] = {}
        self._inodes: dict[str, int] = {}
        # The obsolete directories that are removed whole by one rename, and their subdirectories.
        self._dropped: set[str] = set()
        self._has_stand_in = False
        self._choose_directories()

    def _compare_with(self, old: PreviousModel) -> tuple[set[str], set[str]]:
        """Leave unchanged files in place. Return the old model's other files, as (intact, edited)."""
        owned, edited = set[str](), set[str]()
        for record in old.files():
            new, intact = self._files.get(record.path), old.is_intact(record)
            same = new and (new.sha256, new.link) == (record.sha256, record.link)
            if new and same and intact and self._has_mode_of(record.path, new):
                self._arriving.pop(record.path, None)
            else:
                (owned if intact else edited).add(record.path)
        return owned, edited

    def _files_to_keep(self, old: PreviousModel) -> Iterator[str]:
        """Yield the files to move aside: those that we did not write, and whose bytes would be lost.

        One that already has the new model's bytes and a usable mode is left in place.
        """
        for path in sorted(self._diff.unowned):
            new, status = self._files.get(path), self._dest.status(path)
            is_file = bool(status and stat.S_ISREG(status.st_mode))
            if status and new and is_file and status.st_size == new.size and old.holds(path, new.sha256):
                if not new.link and self._has_mode_of(path, new) and status.st_mode & stat.S_IROTH:
                    del self._arriving[path]
                    self._diff.stale.remove(path)
            elif new and new.location == path:
                raise BadDestination(f"{self._workspace.path}/{path} changed during the run", "run again.")
            elif is_file:
                yield path
            elif status and stat.S_ISLNK(status.st_mode):
                parent, name = self._dest.at(path)
                log.info("removing the link %s, which leads to %s", path, os.readlink(name, dir_fd=parent))

    def _has_mode_of(self, path: str, new: StagedFile) -> bool:
        """Whether the file at `path` and the staged one are both executable, or neither is."""
        if (name := new.name_in(self._area)) is None:
            return True
        modes = (status.st_mode for status in (self._dest.status(path), self._area.status(name)) if status)
        return len({mode & stat.S_IXUSR for mode in modes}) == 1

    def _changed_paths(self) -> Iterator[str]:
        directories = self._directories ^ self._diff.directories
        return itertools.chain(self._arriving, self._diff.stale, directories, self._kept.values())

    def _choose_directories(self) -> None:
        """Decide which directories are rebuilt or dropped whole. Raise if a changed one is not writable."""
        workspace, existing = self._workspace, self._diff.directories
        written = set(map(parent_of, self._changed_paths()))
        touched = with_parents(written)
        foreign_directories = [
            path
            for path, is_directory in self._diff.foreign.items()
            if is_directory and workspace.exchanges_directories
        ]
        read_only = {
            path for path in sorted([*existing, *foreign_directories]) if not self._dest.is_writable(path)
        }
        start = f"{workspace.path}/"
        mounts = {m[len(start) :] for m in (mount_points() if existing else ()) if m.startswith(start)}
        if blocked := read_only & written:
            raise conflict_error(workspace, min(blocked), f"cannot be written by UID {os.geteuid()}")
        if mounted := mounts & touched:
            raise BadDestination(
                f"{start}{min(mounted)} is another volume, and the model has files for it",
                "mount it elsewhere, or first fetch those files into it in a run of their own.",
            )
        # A directory cannot be exchanged if something in it could be neither moved nor removed.
        exchangeable = set[str]()
        if workspace.exchanges_directories:
            exchangeable = (touched | self._obsolete) - with_parents(read_only | mounts)
        for directory in sorted(self._directories):
            if parent_of(directory) in self._rebuilt:
                self._rebuilt[directory] = self._path_in_area(directory)
            elif directory in exchangeable or directory not in existing:
                self._rebuilt[directory] = f"new-{len(self._rebuilt)}"
        self._dropped = self._obsolete & exchangeable

    def stage(self, manifest: Manifest) -> None:
        """Create and sync the new manifest, links and directories in the work area."""
        area = self._area
        for path, file in self._files.items():
            if path in self._arriving:
                if file.name_in(area) is None:
                    self._arriving[path] = self._linked_into_area(file, file.location)
            elif parent_of(path) in self._rebuilt:
                self._arriving[path] = self._linked_into_area(file, path)
        area.write_text(journal.NEW_MANIFEST, documents.encode(manifest))
        sync_all(area, itertools.chain(map(self._staged_name, self._arriving), [journal.NEW_MANIFEST]))
        for place in self._rebuilt.values():
            area.make(place)
            if "/" not in place:
                self._inodes[place] = os.lstat(area.location(place)).st_ino
        changed = self._changed_paths() if self._workspace.works_outside else ()
        tops = {path.partition("/")[0] for path in changed}
        if len(tops) > 1 and not any(self._diff.foreign.values()):
            self._has_stand_in = swap.build_stand_in(self._dest, area, self._directories, self._final_files())

    def _linked_into_area(self, file: StagedFile, path: str) -> StagedFile:
        """Give a link or a reused file a name in the work area, so that the old model stays whole for now."""
        generated = self._workspace.generated_files
        if file.link:
            os.symlink(file.link, location := generated.new_location())
        else:
            location = generated.link_or_copy(self._dest, path)
        return replace(file, location=location)

    def _staged_name(self, path: str) -> str:
        return self._arriving[path].name_in(self._area) or ""

    def _final_files(self) -> Iterator[tuple[Directory, str, str]]:
        """Yield every file that DEST will hold, in the form that `swap.build_stand_in` takes."""
        yield self._area, journal.NEW_MANIFEST, paths.MANIFEST
        for path in itertools.chain(self._files, self._diff.foreign, [paths.MUTEX]):
            if path in self._arriving:
                yield self._area, self._staged_name(path), path
            else:
                yield self._dest, path, path
        for path, name in self._kept.items():
            yield self._dest, path, name

    def _path_in_area(self, path: str) -> str:
        parent, _, name = path.rpartition("/")
        return f"{self._rebuilt[parent]}/{name}"

    def _gather_steps(self) -> Iterator[JournalStep]:
        """Yield the steps that fill the rebuilt directories. No server can see these."""
        for path in self._arriving:
            if parent_of(path) in self._rebuilt:
                yield JournalStep("gather", self._staged_name(path), self._path_in_area(path))

    def _visible_steps(self) -> Iterator[JournalStep]:
        """Yield the steps that change DEST, in order."""
        rebuilt, diff = self._rebuilt, self._diff
        old_names = (f"old-{number}" for number in itertools.count())
        # An entry in one of these directories leaves with it, and needs no step of its own.
        gone = rebuilt.keys() | self._dropped
        for path, name in self._kept.items():
            yield JournalStep("keep", name, path)
        stale = diff.stale - self._kept.keys()
        leaving = (stale - self._files.keys()) | self._obsolete

        def removals() -> Iterator[JournalStep]:
            for path in sorted(leaving, reverse=True):
                if parent_of(path) not in gone:
                    emptied = path in self._obsolete and path not in self._dropped
                    yield JournalStep("prune" if emptied else "withdraw", next(old_names), path)

        # Removals come last, so that a server finds both versions in between and never neither. They come
        # first only if a new entry needs one of their names, which on some volumes ignores case.
        freed = {path.casefold() for path in leaving}
        reuses_name = any(path.casefold() in freed for path in itertools.chain(self._arriving, rebuilt))
        if reuses_name:
            yield from removals()
        for path in diff.foreign:
            if parent_of(path) in rebuilt:
                yield JournalStep("withdraw", self._path_in_area(path), path)
        for directory, name in rebuilt.items():
            if parent_of(directory) not in rebuilt:
                yield JournalStep(
                    "exchange" if directory in diff.directories else "add",
                    name,
                    directory,
                    self._inodes[name],
                )
        for path in self._arriving:
            if parent_of(path) not in rebuilt:
                yield JournalStep("replace" if path in stale else "add", self._staged_name(path), path)
        if not reuses_name:
            yield from removals()

    def commit(self) -> None:
        """Commit this update. If this raises, DEST still holds the old model."""
        commit_all([self])

    def apply(self) -> None:
        """Write the journal and perform its steps. The old model stays in the work area until `finish`."""
        dest, area = self._dest, self._area
        area.write_lines(journal.JOURNAL, itertools.chain(self._gather_steps(), self._visible_steps()))
        sync_all(area, [journal.JOURNAL, ""])
        dest_path = self._workspace.path
        with swap.swapped_out(dest_path, dest, area) if self._has_stand_in else contextlib.nullcontext():
            journal.apply(dest, area, self._gather_steps(), self._visible_steps())

    def undo(self) -> None:
        """Put the old model back, between `apply` and `finish`."""
        with contextlib.suppress(OSError):
            self._dest.rename(paths.MANIFEST, self._area, journal.NEW_MANIFEST)
            journal.recover(self._dest, self._area)

    def finish(self) -> None:
        """Delete the old model, stamp the manifest, and log the files that were moved aside."""
        self._workspace.finish()
        stamp_manifest(self._dest, self._files)
        for path, name in itertools.islice(self._kept.items(), _MAX_LOGGED_FILES):
            why = "would hide the model" if path in self._hiding else "was in the way of the update"
            message = "moved %s to %s/%s: we did not write its bytes, and it %s"
            log.warning(message, path, self._workspace.path, name, why)
        if len(self._kept) > _MAX_LOGGED_FILES:
            log.warning("%d files in all were moved to %s*", len(self._kept), paths.KEPT)


def _replaceable_kserve_links(workspace: Workspace, tree: StagedTree) -> set[str]:
    """Return the top-level links that KServe's initializer made into a claim, and that ours may replace.

    Ours lead to the same files, so nothing is lost.
    """
    dest_path, found = workspace.path, dict[str, bool]()
    for path, file in tree.files.items():
        if file.link and (top := path.partition("/")[0]) not in found:
            is_link = os.path.islink(f"{dest_path}/{top}")
            found[top] = is_link and os.path.realpath(f"{dest_path}/{path}") == os.path.realpath(file.link)
    return {top for top, replaceable in found.items() if replaceable}
