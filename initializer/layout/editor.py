"""Plans the changes that arrange a model for its server. No file is touched here."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from initializer.core.manifest import Change, Finding, Layout
from initializer.core.paths import is_reserved, join, parents, path_filter
from initializer.core.settings import Settings
from initializer.layout.names import directory_of
from initializer.layout.view import LayoutView, Tree


@dataclass(frozen=True)
class Arrangement:
    """The result of a layout check: the model's description, and the changes to make before publishing.

    Drops and moves are applied first, all at once and by source path. Writes and directories follow.
    """

    layout: Layout
    moves: Mapping[str, str] = field(default_factory=dict)
    drops: Collection[str] = ()
    # New content by final path.
    writes: Mapping[str, bytes] = field(default_factory=dict)
    # Empty directories to create, by final path.
    directories: Collection[str] = ()


class CannotArrange(Exception):
    """The files can be arranged in several ways, or in none. `finding` says why."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(message)
        self.finding = Finding(severity="error", code=code, message=message, fix=fix)


class LayoutEditor(LayoutView):
    """A view of the model as it will be in DEST: the source's files, with the changes planned so far.

    Each change takes a reason, which goes to the log and the manifest.
    """

    def __init__(self, tree: Tree, settings: Settings) -> None:
        super().__init__(tree)
        self.settings = settings
        self.declared_directories = {directory.strip("/") for directory in tree.directories}
        self._other_mappings = tuple(f"{directory}/" for directory in tree.pairs if directory)
        # The reason for each move and drop, by source path.
        self._moves: dict[str, str] = {}
        self._drops: dict[str, str] = {}

    def without_changes(self) -> "LayoutEditor":
        """Return a new editor of the same tree. It reuses the cached reads that are still valid."""
        editor = LayoutEditor(self.tree, self.settings)
        if not self._writes:
            editor._formats, editor._heads = dict(self._formats), dict(self._heads)
        return editor

    @property
    def is_filtered(self) -> bool:
        """Whether the user's patterns may have left files out on purpose."""
        return bool(self.settings.allow_patterns or self.settings.ignore_patterns)

    def leaves_out(self, name: str, beside: str) -> bool:
        """Whether the patterns would leave out the file `name`, relative to the directory of `beside`."""
        if not self.is_filtered:
            return False
        path = posixpath.normpath(join(directory_of(self.origin(beside)), name))
        pairs = (f"{directory}/" if directory else "" for directory in self.tree.pairs)
        return any(not self._is_selected(path.removeprefix(pair)) for pair in pairs if path.startswith(pair))

    @cached_property
    def _is_selected(self) -> Callable[[str], bool]:
        return path_filter(self.settings)

    def may_move(self, path: str) -> bool:
        """Whether a path is outside every further mapping's directory, which the user has chosen."""
        return not f"{path}/".startswith(self._other_mappings)

    def move(self, moves: Mapping[str, str], reason: str) -> None:
        """Move files from their old paths to new ones, all at once, so that one may take another's place."""
        moves = {old: new for old, new in moves.items() if old != new and self.may_move(old)}
        if not moves:
            return
        files = {path: size for path, size in self.files.items() if path not in moves}
        directories = {parent for path in files for parent in parents(path)}
        for old, new in moves.items():
            if (
                new in files
                or new in directories
                or is_reserved(new)
                or any(p in files for p in parents(new))
            ):
                raise _path_taken(f"{old} must move to {new}")
            files[new] = self.files[old]
            directories.update(parents(new))
        origins = {new: self._origins.pop(old, old) for old, new in moves.items()}
        self._origins |= origins
        self._writes = {moves.get(path, path): write for path, write in self._writes.items()}
        self._moves |= dict.fromkeys(origins.values(), reason)
        self._replace_files(files)

    def move_directory(self, old: str, new: str, reason: str) -> None:
        """Move the contents of `old` into `new`. Either may be the top directory."""
        prefix = f"{old}/" if old else ""
        self.move({path: join(new, path.removeprefix(prefix)) for path in self.below(old)}, reason)
        self.declared_directories = {
            join(new, directory.removeprefix(prefix)) if directory.startswith(prefix) else directory
            for directory in self.declared_directories
        }

    def drop(self, paths: Iterable[str], reason: str) -> None:
        if dropped := set(paths):
            self._drops |= {self._origins.pop(path, path): reason for path in sorted(dropped)}
            self._replace_files({path: size for path, size in self.files.items() if path not in dropped})

    def write(self, contents: Mapping[str, bytes], reason: str) -> None:
        for path, content in contents.items():
            self._require_free(path, self.is_directory(path))
            self._heads.pop(self.origin(path), None)
            self._formats.pop(self.origin(path), None)
            self._writes[path] = (content, reason)
        if contents:
            self._replace_files({**self.files, **{path: len(content) for path, content in contents.items()}})

    def make_directories(self, paths: Iterable[str], reason: str) -> None:
        """Create empty directories. Call this after the last move, since they do not move."""
        for path in paths:
            self._require_free(path, path in self.files)
            self._new_directories[path] = reason
        self._replace_files(self.files)

    def _require_free(self, path: str, taken: bool) -> None:
        if taken or any(parent in self.files for parent in parents(path)):
            raise _path_taken(f"{path} must be created")

    @property
    def is_changed(self) -> bool:
        return bool(self._moves or self._drops or self._writes or self._new_directories)

    @property
    def bytes_written(self) -> int:
        return sum(len(content) for content, _ in self._writes.values())

    def changes(self) -> tuple[Change, ...]:
        """Describe the planned changes for the manifest."""
        changes = [Change(action="drop", path=path, reason=reason) for path, reason in self._drops.items()]
        for old, new in self._net_moves().items():
            changes.append(Change(action="move", path=new, moved_from=old, reason=self._moves[old]))
        for path, (_, reason) in self._writes.items():
            existed = path in self._origins or (path in self.tree.files and path not in self._moves)
            changes.append(Change(action="edit" if existed else "create", path=path, reason=reason))
        changes += (
            Change(action="mkdir", path=path, reason=why) for path, why in self._new_directories.items()
        )
        return tuple(changes)

    def _net_moves(self) -> dict[str, str]:
        return dict(sorted((old, new) for new, old in self._origins.items() if old != new))

    def arrangement(self, layout: Layout) -> Arrangement:
        writes = {path: content for path, (content, _) in self._writes.items()}
        return Arrangement(
            layout, self._net_moves(), tuple(self._drops), writes, tuple(self._new_directories)
        )


def _path_taken(need: str) -> CannotArrange:
    return CannotArrange(
        "path-taken",
        f"{need}, but another file or directory is in the way",
        "remove one from the source, or leave it out with STORAGE_IGNORE_PATTERNS.",
    )
