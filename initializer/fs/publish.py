"""Turns the model in a destination into a staged one.

Every directory and link that the new model needs is first made in the work area, and permissions are checked.
What remains is renames, which the journal can undo.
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
    diff_destination,
    in_the_way,
    is_bookkeeping,
    parent_of,
    refuse_names_that_fold_together,
    with_parents,
)
from initializer.fs.directory import Directory
from initializer.fs.journal import Step
from initializer.fs.mounts import mount_points
from initializer.fs.previous import PreviousModel, seal
from initializer.fs.staging import StagedFile, StagedTree
from initializer.fs.work_area import sync_all
from initializer.fs.workspace import Workspace

_MAX_LINES_LOGGED = 50


def prepare(
    workspace: Workspace,
    tree: StagedTree,
    manifest: Manifest,
    old: PreviousModel,
    hiding: Collection[str] = (),
) -> "Update":
    """Changes nothing visible. `tree.directories` holds only the empty directories to create.

    `hiding` are other people's files to move aside, and empty directories, which end in "/".
    """
    refuse_names_that_fold_together(workspace, tree.files)
    update = Update(workspace, tree, old, hiding)
    update.stage(manifest)
    return update


def commit_all(updates: Sequence["Update"]) -> None:
    """Afterwards every destination holds its new model or, if this raises, still its old one."""
    with contextlib.ExitStack() as applied:
        for update in updates:
            update.apply()
            applied.callback(update.undo)
        applied.pop_all()
    for update in updates:
        update.finish()


def foreign_names(workspace: Workspace, old: PreviousModel) -> list[str]:
    """What lies at the top of the destination and is not ours. A directory's name ends in "/"."""
    ours = itertools.chain(old.paths(), old.made_directories(), workspace.leftovers)
    tops = {path.partition("/")[0] for path in ours}
    return sorted(
        name + "/" * directory
        for name, directory in workspace.dest.scan()
        if not (name in tops or is_bookkeeping(name) or name.startswith(paths.KEPT))
    )


class Update:
    def __init__(
        self, workspace: Workspace, tree: StagedTree, old: PreviousModel, hiding: Collection[str]
    ) -> None:
        self._workspace, self._dest, self._area = workspace, workspace.dest, workspace.area
        self._files = tree.files
        self._arriving = dict(tree.files)
        self._hiding = hiding
        owned, edited = self._compare_with(old)
        owned |= workspace.leftovers | _links_of_an_earlier_image(workspace, tree)
        displaced = {*edited, *hiding}
        needed = with_parents(itertools.chain(map(parent_of, tree.files), tree.directories))
        old_directories = with_parents(
            itertools.chain(map(parent_of, owned | displaced), old.made_directories())
        )
        self._found = found = diff_destination(
            workspace, tree.files, self._arriving, needed, owned, displaced, old_directories
        )
        # The name that each file gets whose bytes must outlast the update.
        self._kept = journal.free_names(self._dest, self._sort_out_unowned(old))
        self._directories = needed | with_parents(map(parent_of, found.foreign))
        self._obsolete = found.directories - self._directories
        # The directories that are made anew, each with its place in the work area.
        self._rebuilt: dict[str, str] = {}
        self._inodes: dict[str, int] = {}
        # The obsolete directories that leave in one rename, and those in them.
        self._dropped: set[str] = set()
        self._covered = False
        self._choose_directories()

    def _compare_with(self, old: PreviousModel) -> tuple[set[str], set[str]]:
        """Leave in place the files that are right already. Return the old model's others: intact, and not."""
        owned, edited = set[str](), set[str]()
        for record in old.files():
            new, intact = self._files.get(record.path), old.intact(record)
            same = new and (new.sha256, new.link) == (record.sha256, record.link)
            if new and same and intact and self._has_mode_of(record.path, new):
                self._arriving.pop(record.path, None)
            else:
                (owned if intact else edited).add(record.path)
        return owned, edited

    def _sort_out_unowned(self, old: PreviousModel) -> Iterator[str]:
        """Yield the files that we did not write and that hold bytes which the new model does not."""
        for path in sorted(self._found.unowned):
            new, status = self._files.get(path), self._dest.status(path)
            is_file = bool(status and stat.S_ISREG(status.st_mode))
            if status and new and is_file and status.st_size == new.size and old.holds(path, new.sha256):
                if not new.link and self._has_mode_of(path, new) and status.st_mode & stat.S_IROTH:
                    del self._arriving[path]
                    self._found.stale.remove(path)
            elif new and new.location == path:
                raise BadDestination(f"{self._workspace.root}/{path} changed during the run", "run again.")
            elif is_file:
                yield path
            elif status and stat.S_ISLNK(status.st_mode):
                above, name = self._dest.at(path)
                log.info("removing the link %s, which leads to %s", path, os.readlink(name, dir_fd=above))

    def _has_mode_of(self, path: str, new: StagedFile) -> bool:
        if (name := new.name_in(self._area)) is None:
            return True
        modes = (status.st_mode for status in (self._dest.status(path), self._area.status(name)) if status)
        return len({mode & stat.S_IXUSR for mode in modes}) == 1

    def _changes(self) -> Iterator[str]:
        directories = self._directories ^ self._found.directories
        return itertools.chain(self._arriving, self._found.stale, directories, self._kept.values())

    def _choose_directories(self) -> None:
        workspace, existing = self._workspace, self._found.directories
        written = set(map(parent_of, self._changes()))
        touched = with_parents(written)
        others = [
            path for path, is_directory in self._found.foreign.items() if is_directory and workspace.exchanges
        ]
        closed = {path for path in sorted([*existing, *others]) if not self._dest.is_writable(path)}
        start = f"{workspace.root}/"
        mounts = {m[len(start) :] for m in (mount_points() if existing else ()) if m.startswith(start)}
        if barred := closed & written:
            raise in_the_way(workspace, min(barred), f"cannot be written by UID {os.geteuid()}")
        if mounted := mounts & touched:
            raise BadDestination(
                f"{start}{min(mounted)} is another volume, and the model has files for it",
                "give that directory a SRC DEST pair of its own, or mount it elsewhere.",
            )
        # A directory cannot be exchanged if something in it could be neither moved nor removed.
        whole = (touched | self._obsolete) - with_parents(closed | mounts) if workspace.exchanges else set()
        for directory in sorted(self._directories):
            if parent_of(directory) in self._rebuilt:
                self._rebuilt[directory] = self._place(directory)
            elif directory in whole or directory not in existing:
                self._rebuilt[directory] = f"new-{len(self._rebuilt)}"
        self._dropped = self._obsolete & whole

    def stage(self, manifest: Manifest) -> None:
        area = self._area
        for path, file in self._files.items():
            if path in self._arriving:
                if file.name_in(area) is None:
                    self._arriving[path] = self._with_second_name(file, file.location)
            elif parent_of(path) in self._rebuilt:
                self._arriving[path] = self._with_second_name(file, path)
        area.write_text(journal.NEW_MANIFEST, documents.encode(manifest))
        sync_all(area, itertools.chain(map(self._name, self._arriving), [journal.NEW_MANIFEST]))
        for place in self._rebuilt.values():
            area.make(place)
            if "/" not in place:
                self._inodes[place] = os.lstat(area.location(place)).st_ino
        tops = {path.partition("/")[0] for path in self._changes()} if self._workspace.beside else ()
        if len(tops) > 1 and not any(self._found.foreign.values()):
            self._covered = swap.build(self._dest, area, self._directories, self._everything())

    def _with_second_name(self, file: StagedFile, path: str) -> StagedFile:
        """A name in the work area, so that the old model stays whole until the journal is written."""
        made = self._workspace.generated_files
        if file.link:
            os.symlink(file.link, location := made.new_location())
        else:
            location = made.second_name(self._dest, path)
        return replace(file, location=location)

    def _name(self, path: str) -> str:
        return self._arriving[path].name_in(self._area) or ""

    def _everything(self) -> Iterator[tuple[Directory, str, str]]:
        yield self._area, journal.NEW_MANIFEST, paths.MANIFEST
        for path in itertools.chain(self._files, self._found.foreign, [paths.MUTEX]):
            yield (self._area, self._name(path), path) if path in self._arriving else (self._dest, path, path)
        for path, name in self._kept.items():
            yield self._dest, path, name

    def _place(self, path: str) -> str:
        above, _, name = path.rpartition("/")
        return f"{self._rebuilt[above]}/{name}"

    def _gathering(self) -> Iterator[Step]:
        for path in self._arriving:
            if parent_of(path) in self._rebuilt:
                yield Step("gather", self._name(path), self._place(path))

    def _visible_steps(self) -> Iterator[Step]:
        rebuilt, found = self._rebuilt, self._found
        asides = (f"old-{number}" for number in itertools.count())
        # What lies in these leaves with the directory that holds it.
        gone = rebuilt.keys() | self._dropped
        for path, name in self._kept.items():
            yield Step("keep", name, path)
        stale = found.stale - self._kept.keys()
        leaving = (stale - self._files.keys()) | self._obsolete

        def removals() -> Iterator[Step]:
            for path in sorted(leaving, reverse=True):
                if parent_of(path) not in gone:
                    emptied = path in self._obsolete and path not in self._dropped
                    yield Step("prune" if emptied else "withdraw", next(asides), path)

        # A server that looks in between should find both versions, not neither. Some volumes ignore case.
        freed = {path.casefold() for path in leaving}
        needs_room = any(path.casefold() in freed for path in itertools.chain(self._arriving, rebuilt))
        if needs_room:
            yield from removals()
        for path in found.foreign:
            if parent_of(path) in rebuilt:
                yield Step("withdraw", self._place(path), path)
        for directory, name in rebuilt.items():
            if parent_of(directory) not in rebuilt:
                yield Step(
                    "exchange" if directory in found.directories else "add",
                    name,
                    directory,
                    self._inodes[name],
                )
        for path in self._arriving:
            if parent_of(path) not in rebuilt:
                yield Step("replace" if path in stale else "add", self._name(path), path)
        if not needs_room:
            yield from removals()

    def commit(self) -> None:
        """Afterwards the destination holds the new model or, if this raises, still the old one."""
        commit_all([self])

    def apply(self) -> None:
        dest, area = self._dest, self._area
        area.write_lines(journal.JOURNAL, itertools.chain(self._gathering(), self._visible_steps()))
        sync_all(area, [journal.JOURNAL, ""])
        root = self._workspace.root
        with swap.covering(root, dest, area) if self._covered else contextlib.nullcontext():
            journal.apply(dest, area, self._gathering(), self._visible_steps())

    def undo(self) -> None:
        """Put the old model back, between `apply` and `finish`."""
        with contextlib.suppress(OSError):
            self._dest.rename(paths.MANIFEST, self._area, journal.NEW_MANIFEST)
            journal.recover(self._dest, self._area)

    def finish(self) -> None:
        self._workspace.finish()
        seal(self._dest, self._files)
        for path, name in itertools.islice(self._kept.items(), _MAX_LINES_LOGGED):
            why = "would hide the model" if path in self._hiding else "was in the way of the update"
            message = "moved %s to %s/%s: we did not write its bytes, and it %s"
            log.warning(message, path, self._workspace.root, name, why)
        if len(self._kept) > _MAX_LINES_LOGGED:
            log.warning("%d files in all were moved to %s*", len(self._kept), paths.KEPT)


def _links_of_an_earlier_image(workspace: Workspace, tree: StagedTree) -> set[str]:
    """KServe links each top-level name to the claim. Ours lead to the same files, so may replace them."""
    root, found = workspace.root, dict[str, bool]()
    for path, file in tree.files.items():
        if file.link and (top := path.partition("/")[0]) not in found:
            is_link = os.path.islink(f"{root}/{top}")
            found[top] = is_link and os.path.realpath(f"{root}/{path}") == os.path.realpath(file.link)
    return {top for top, replaceable in found.items() if replaceable}
