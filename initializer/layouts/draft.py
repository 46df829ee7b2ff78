"""A model as it will lie in DEST: its source's files, with the changes made so far."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO

from initializer.core.layout import Change, Finding, Layout
from initializer.core.paths import is_reserved, join, parents
from initializer.core.settings import Settings
from initializer.layouts import formats
from initializer.layouts.api import Arrangement, Tree
from initializer.layouts.names import (
    NOTABLE_ENDINGS,
    WEIGHT_SUFFIXES,
    depth_of,
    is_clutter,
    name_of,
    suffix_of,
)

HEAD_SIZE = 512
# Parsers need many times their input, in time and memory. A longer configuration goes unchecked.
CONFIG_LIMIT = 256 * 1024
_CONFIGS_KEPT = 32
# Up to this many files, a model is looked for under any name. Beyond it, only this many are opened.
_CANDIDATES = 64
_NEVER_MODELS = (".md", ".py", ".yaml", ".yml", ".csv", ".png", ".jpg", ".html", ".ipynb", ".pbtxt", ".zip")
# A second format that a suffix is used for.
_ALSO_BY_NAME = {".pt": "torchscript", ".pth": "torchscript", ".bst": "lightgbm"}


class CannotArrange(Exception):
    """There is more than one way to arrange the files, or none."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(message)
        self.finding = Finding(severity="error", code=code, message=message, fix=fix)


class Draft:
    """Paths are the final ones. A method that reads gives None where the bytes are not to be had."""

    def __init__(self, tree: Tree, settings: Settings) -> None:
        self.tree = tree
        self.settings = settings
        self.files = tree.files
        self.declared_folders = {folder.strip("/") for folder in tree.folders}
        # The files that `config` was asked for and found too large.
        self.oversized: set[str] = set()
        self._other_pairs = tuple(f"{folder}/" for folder in tree.pairs if folder)
        self._origins: dict[str, str] = {}
        # What has been read, as each read may be a request. Formats and heads are by source path.
        self._checked: dict[tuple[str, tuple[str, ...]], formats.Checked] = {}
        self._formats: dict[str, str] = {}
        self._heads: dict[str, bytes | None] = {}
        self._configs: dict[str, bytes | None] = {}
        # Each holds its reason. Moves and drops are by source path, the others by final path.
        self._moves: dict[str, str] = {}
        self._drops: dict[str, str] = {}
        self._writes: dict[str, tuple[bytes, str]] = {}
        self._new_folders: dict[str, str] = {}

    def fresh(self) -> "Draft":
        """A draft of the same tree with no changes, which does not repeat the reads of an unchanged one."""
        draft = Draft(self.tree, self.settings)
        if not self._writes:
            draft._formats, draft._heads = dict(self._formats), dict(self._heads)
        return draft

    @property
    def is_filtered(self) -> bool:
        """Whether the user's patterns may have left files out on purpose."""
        return bool(self.settings.allow_patterns or self.settings.ignore_patterns)

    @cached_property
    def notable(self) -> list[str]:
        """The files that could be a model or describe one, outermost first."""
        paths = sorted(path for path in self.files if path.endswith(NOTABLE_ENDINGS) and not is_clutter(path))
        return sorted(paths, key=depth_of)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self.notable:
            paths[name_of(path)].append(path)
        return paths

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {"": set(), **{folder: set() for folder in self._new_folders}}
        for leaf in (*self.files, *self._new_folders):
            path = leaf
            while path:
                path, _, name = path.rpartition("/")
                if path in children:
                    children[path].add(name)
                    break
                children[path] = {name}
        return children

    def named(self, *names: str) -> list[str]:
        """The notable files with one of these names, outermost first."""
        paths = (path for name in names for path in self._by_name.get(name, ()))
        return sorted(paths, key=lambda path: (depth_of(path), path))

    def is_folder(self, path: str) -> bool:
        return path in self._children

    def exists(self, path: str) -> bool:
        return path in self.files or self.is_folder(path)

    def files_in(self, folder: str) -> list[str]:
        return sorted(name for name in self._children.get(folder, ()) if join(folder, name) in self.files)

    def folders_in(self, folder: str) -> list[str]:
        return sorted(name for name in self._children.get(folder, ()) if self.is_folder(join(folder, name)))

    def seen_in(self, folder: str) -> list[str]:
        """The files that a server will list there, with those in DEST that are not ours."""
        foreign = () if folder else (name for name in self.tree.foreign if not name.endswith("/"))
        return sorted({*self.files_in(folder), *foreign})

    def below(self, folder: str) -> Iterator[str]:
        for name in self._children.get(folder, ()):
            path = join(folder, name)
            yield from (path,) if path in self.files else self.below(path)

    def may_move(self, path: str) -> bool:
        """False inside the folder of a further SRC DEST pair, whose place the user has chosen."""
        return not f"{path}/".startswith(self._other_pairs)

    def origin(self, path: str) -> str:
        return self._origins.get(path, path)

    def open(self, path: str) -> BinaryIO:
        """Raises OSError where the bytes are not to be had."""
        if path in self._writes:
            return io.BytesIO(self._writes[path][0])
        return self.tree.open(self.origin(path))

    def read(self, path: str, start: int, size: int) -> bytes | None:
        try:
            with self.open(path) as file:
                file.seek(start)
                return file.read(size)
        except OSError:
            return None

    def head(self, path: str) -> bytes | None:
        origin = self.origin(path)
        if origin not in self._heads:
            self._heads[origin] = self.read(path, 0, HEAD_SIZE)
        return self._heads[origin]

    def format_of(self, path: str) -> str:
        """By the file's content, or by its name in the source where the bytes cannot be read."""
        if (origin := self.origin(path)) not in self._formats:
            self._formats[origin] = formats.identify(origin, self.files[path], lambda _: self.open(path))
        return self._formats[origin]

    def may_be(self, path: str, format: str) -> bool:
        """A plan reads no weights, so it gives the benefit of the doubt to a name that does not settle it."""
        if (known := self.format_of(path)) == format or self.head(path) is not None:
            return known == format
        origin = self.origin(path)
        if known in (formats.UNKNOWN, "json"):
            return len(self.tree.files) == 1 or name_of(origin) in ("model", "model.txt", "model.json")
        return _ALSO_BY_NAME.get(suffix_of(origin)) == format

    def model_files(self, *wanted: str) -> list[str]:
        """The files in these formats, or in any format for models, outermost first."""
        if len(self.files) > _CANDIDATES:
            endings = (*WEIGHT_SUFFIXES, "model.json", "model.txt")
            paths = list(islice((path for path in self.notable if path.endswith(endings)), _CANDIDATES))
        else:
            paths = [path for path in self.files if not is_clutter(path) and not path.endswith(_NEVER_MODELS)]
            paths.sort(key=lambda path: (depth_of(path), path))
        if wanted:
            return [path for path in paths if any(self.may_be(path, format) for format in wanted)]
        return [
            path for path in paths if self.format_of(path) not in (formats.UNKNOWN, "json", "shard-index")
        ]

    def check(self, path: str, accepted: tuple[str, ...]) -> formats.Checked:
        """Hold a file, and those that it refers to, to the structure of one of the `accepted` formats."""
        if (path, accepted) not in self._checked:
            self._checked[path, accepted] = formats.check(path, self.files, self.open, *accepted)
        return self._checked[path, accepted]

    def references(self, path: str, format: str) -> tuple[str, ...]:
        """The paths that a file names, whether or not they are there."""
        return formats.references(path, self.files[path], self.open, format)

    def config(self, path: str) -> bytes | None:
        """The whole of a small file. A larger one is noted in `oversized`."""
        if path in self._writes:
            return self._writes[path][0]
        if path not in self.files:
            return None
        if self.files[path] > CONFIG_LIMIT:
            self.oversized.add(path)
            return None
        # Arranging and checking read the same files, and each read may be a request.
        if (origin := self.origin(path)) not in self._configs:
            if len(self._configs) == _CONFIGS_KEPT:
                self._configs.clear()
            self._configs[origin] = self.read(path, 0, CONFIG_LIMIT)
        return self._configs[origin]

    def json_object(self, path: str) -> dict[str, Any] | None:
        """Raises ValueError for what a server's `json.load` would refuse, a byte order mark included."""
        if (content := self.config(path)) is None:
            return None
        try:
            value = json.loads(content.decode())
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(value, dict):
            raise ValueError("it holds no object")
        return value

    def move(self, targets: Mapping[str, str], reason: str) -> None:
        """All at once, so one file may take the place that another leaves."""
        targets = {old: new for old, new in targets.items() if old != new and self.may_move(old)}
        if not targets:
            return
        files = {path: size for path, size in self.files.items() if path not in targets}
        folders = {parent for path in files for parent in parents(path)}
        for old, new in targets.items():
            if new in files or new in folders or is_reserved(new) or any(p in files for p in parents(new)):
                raise _in_the_way(f"{old} must move to {new}")
            files[new] = self.files[old]
            folders.update(parents(new))
        origins = {new: self._origins.pop(old, old) for old, new in targets.items()}
        self._origins |= origins
        self._writes = {targets.get(path, path): write for path, write in self._writes.items()}
        self._moves |= dict.fromkeys(origins.values(), reason)
        self._replace_files(files)

    def move_folder(self, old: str, new: str, reason: str) -> None:
        """Move what `old` holds into `new`. Either may be the root."""
        prefix = f"{old}/" if old else ""
        self.move({path: join(new, path.removeprefix(prefix)) for path in self.below(old)}, reason)
        self.declared_folders = {
            join(new, folder.removeprefix(prefix)) if folder.startswith(prefix) else folder
            for folder in self.declared_folders
        }

    def drop(self, paths: Iterable[str], reason: str) -> None:
        if dropped := set(paths):
            self._drops |= {self._origins.pop(path, path): reason for path in sorted(dropped)}
            self._replace_files({path: size for path, size in self.files.items() if path not in dropped})

    def write(self, contents: Mapping[str, bytes], reason: str) -> None:
        for path, content in contents.items():
            self._refuse_clash(path, self.is_folder(path))
            self._heads.pop(self.origin(path), None)
            self._formats.pop(self.origin(path), None)
            self._writes[path] = (content, reason)
        if contents:
            self._replace_files({**self.files, **{path: len(content) for path, content in contents.items()}})

    def make_folders(self, paths: Iterable[str], reason: str) -> None:
        """Comes after every move."""
        for path in paths:
            self._refuse_clash(path, path in self.files)
            self._new_folders[path] = reason
        self._replace_files(self.files)

    def _refuse_clash(self, path: str, taken: bool) -> None:
        if taken or any(parent in self.files for parent in parents(path)):
            raise _in_the_way(f"{path} must be created")

    def _replace_files(self, files: Mapping[str, int]) -> None:
        self.files = files
        self._checked.clear()
        for index in ("notable", "_by_name", "_children"):
            self.__dict__.pop(index, None)

    @property
    def is_changed(self) -> bool:
        return bool(self._moves or self._drops or self._writes or self._new_folders)

    @property
    def bytes_written(self) -> int:
        return sum(len(content) for content, _ in self._writes.values())

    def changes(self) -> tuple[Change, ...]:
        changes = [Change(action="drop", path=path, reason=reason) for path, reason in self._drops.items()]
        for old, new in self._net_moves().items():
            changes.append(Change(action="move", path=new, moved_from=old, reason=self._moves[old]))
        for path, (_, reason) in self._writes.items():
            existed = path in self._origins or (path in self.tree.files and path not in self._moves)
            changes.append(Change(action="edit" if existed else "create", path=path, reason=reason))
        changes += (Change(action="mkdir", path=path, reason=why) for path, why in self._new_folders.items())
        return tuple(changes)

    def _net_moves(self) -> dict[str, str]:
        return dict(sorted((old, new) for new, old in self._origins.items() if old != new))

    def arrangement(self, layout: Layout) -> Arrangement:
        writes = {path: content for path, (content, _) in self._writes.items()}
        return Arrangement(layout, self._net_moves(), tuple(self._drops), writes, tuple(self._new_folders))


def _in_the_way(need: str) -> CannotArrange:
    return CannotArrange(
        "path-taken",
        f"{need}, but another file or folder is in the way",
        "remove one from the source, or leave it out with STORAGE_IGNORE_PATTERNS.",
    )
