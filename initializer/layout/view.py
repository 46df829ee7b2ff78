"""A read-only view of a model's files, with the queries that the servers' rules need."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO, TypeVar, cast

from initializer import formats
from initializer.core.manifest import Discovered
from initializer.core.paths import join
from initializer.layout.names import (
    RELEVANT_ENDINGS,
    WEIGHT_SUFFIXES,
    depth_of,
    is_clutter,
    name_of,
    suffix_of,
)

_HEAD_BYTES = 512
# Parsers need many times their input's size in memory, so a larger configuration file is not checked.
MAX_CONFIG_BYTES = 256 * 1024
_MAX_CACHED_CONFIGS = 32
# In a tree of up to this many files, a model may have any name. In a larger one it needs a usual suffix, and
# only this many files are opened.
_MAX_CANDIDATES = 64
_NEVER_MODELS = (".md", ".py", ".yaml", ".yml", ".csv", ".png", ".jpg", ".html", ".ipynb", ".pbtxt", ".zip")
# These suffixes are also used for a second format.
_OTHER_FORMAT_BY_SUFFIX = {".pt": "torchscript", ".pth": "torchscript", ".bst": "lightgbm"}

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Tree:
    """The input of a layout check: one target's files, which may be staged on disk or still in the store."""

    # Size by path, relative to DEST.
    files: Mapping[str, int]
    # Opens a file for random access. Raises OSError if its content is not available, as during `plan`.
    open: Callable[[str], BinaryIO]
    # Directories that the source declares, empty ones included.
    directories: Collection[str] = ()
    # The names at the top of DEST that we did not deliver, and that will stay. A directory's ends in "/".
    foreign: Collection[str] = ()
    # The last part of the source's path, as a default for the model's name.
    name_hint: str = ""
    # The files came out of an archive.
    unpacked: bool = False
    # The directory of each mapping (one SRC DEST pair) in this tree. "" is the top.
    pairs: Collection[str] = ("",)
    # The last part of DEST.
    mount_name: str = ""
    # The run has other mappings, in this target or in another.
    one_of_several: bool = False
    # The server loads its model from another target, so its rules do not apply to this one.
    auxiliary: bool = False
    # What discovery learnt about the server.
    discovered: Discovered | None = None
    # If the tree holds an adapter: the run's other targets, in their stores. One may hold its base model.
    other_targets: Sequence["Tree"] = ()


class _PathIndex:
    """Indexes a tree's paths, so that no query needs a pass over all of them."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.files = tree.files
        # The empty directories to create, each with its reason.
        self._new_directories: dict[str, str] = {}

    @cached_property
    def relevant(self) -> list[str]:
        """The files that could be a model or describe one, outermost first."""
        paths = sorted(
            path for path in self.files if path.endswith(RELEVANT_ENDINGS) and not is_clutter(path)
        )
        return sorted(paths, key=depth_of)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self.relevant:
            paths[name_of(path)].append(path)
        return paths

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {
            "": set(),
            **{directory: set() for directory in self._new_directories},
        }
        for leaf in (*self.files, *self._new_directories):
            path = leaf
            while path:
                path, _, name = path.rpartition("/")
                if path in children:
                    children[path].add(name)
                    break
                children[path] = {name}
        return children

    def named(self, *names: str) -> list[str]:
        """Return the relevant files that have one of these names, outermost first."""
        paths = (path for name in names for path in self._by_name.get(name, ()))
        return sorted(paths, key=lambda path: (depth_of(path), path))

    def is_directory(self, path: str) -> bool:
        return path in self._children

    def exists(self, path: str) -> bool:
        return path in self.files or self.is_directory(path)

    def files_in(self, directory: str) -> list[str]:
        return sorted(
            name for name in self._children.get(directory, ()) if join(directory, name) in self.files
        )

    def directories_in(self, directory: str) -> list[str]:
        return sorted(
            name for name in self._children.get(directory, ()) if self.is_directory(join(directory, name))
        )

    def visible_in(self, directory: str) -> list[str]:
        """Return the names of the files that a server will see in a directory, whoever put them there."""
        foreign = () if directory else (name for name in self.tree.foreign if not name.endswith("/"))
        return sorted({*self.files_in(directory), *foreign})

    def below(self, directory: str) -> Iterator[str]:
        """Yield the path of every file under a directory, at any depth."""
        for name in self._children.get(directory, ()):
            path = join(directory, name)
            yield from (path,) if path in self.files else self.below(path)

    def _replace_files(self, files: Mapping[str, int]) -> None:
        self.files = files
        for index in ("relevant", "_by_name", "_children"):
            self.__dict__.pop(index, None)


class LayoutView(_PathIndex):
    """Reads a tree's files by their final paths, and caches what it reads, since each read may be a request.

    A method that reads returns None if the file's content is not available, as with weights during `plan`.
    """

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        # The files that were too large for `read_config`.
        self.oversized: set[str] = set()
        # By final path: the source path of a moved file, and the content and reason of a written one.
        self._origins: dict[str, str] = {}
        self._writes: dict[str, tuple[bytes, str]] = {}
        self._checked: dict[tuple[str, tuple[str, ...]], formats.Checked] = {}
        self._remembered: dict[Hashable, object] = {}
        # These caches are keyed by source path, so that they outlast a move.
        self._formats: dict[str, str] = {}
        self._heads: dict[str, bytes | None] = {}
        self._configs: dict[str, bytes | None] = {}

    def origin(self, path: str) -> str:
        """Return the path that a file had in the source, before any move."""
        return self._origins.get(path, path)

    def open(self, path: str) -> BinaryIO:
        """Open a file, or raise OSError if its content is not available."""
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
        """Return a file's first bytes."""
        origin = self.origin(path)
        if origin not in self._heads:
            self._heads[origin] = self.read(path, 0, _HEAD_BYTES)
        return self._heads[origin]

    def format_of(self, path: str) -> str:
        """Identify a file's format by its content, or by its source name if the content is not available."""
        if (origin := self.origin(path)) not in self._formats:
            self._formats[origin] = formats.identify(origin, self.files[path], lambda _: self.open(path))
        return self._formats[origin]

    def may_be(self, path: str, format: str) -> bool:
        """Whether a file could be in this format. For an unreadable file, its name decides."""
        if (known := self.format_of(path)) == format or self.head(path) is not None:
            return known == format
        origin = self.origin(path)
        if known == formats.UNKNOWN:
            return len(self.tree.files) == 1 or name_of(origin) in ("model", "model.txt", "model.json")
        return _OTHER_FORMAT_BY_SUFFIX.get(suffix_of(origin)) == format

    @cached_property
    def _candidates(self) -> list[str]:
        """The files that are worth opening to see whether they are a model, outermost first."""
        if len(self.files) > _MAX_CANDIDATES:
            endings = (*WEIGHT_SUFFIXES, "model.json", "model.txt")
            paths = list(islice((path for path in self.relevant if path.endswith(endings)), _MAX_CANDIDATES))
        else:
            paths = [path for path in self.files if not is_clutter(path) and not path.endswith(_NEVER_MODELS)]
            paths.sort(key=lambda path: (depth_of(path), path))
        return paths

    def model_files(self, *wanted: str) -> list[str]:
        """Return the files in these formats, or in any model format if none is given, outermost first."""
        paths = self._candidates
        if wanted:
            return [path for path in paths if any(self.may_be(path, format) for format in wanted)]
        return [path for path in paths if self.format_of(path) != formats.UNKNOWN]

    def validate(self, path: str, accepted: tuple[str, ...]) -> formats.Checked:
        """Check that a file, with those that it refers to, is intact and in one of the `accepted` formats."""
        if (path, accepted) not in self._checked:
            self._checked[path, accepted] = formats.check(path, self.files, self.open, *accepted)
        return self._checked[path, accepted]

    def remembered(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Return what `compute` gives for the files as they are now. Several servers' rules ask the same."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        return cast(_Result, self._remembered[key])

    def references(self, path: str, format: str) -> tuple[str, ...]:
        """Return the paths that a file refers to, whether or not they exist."""
        return formats.references(path, self.files[path], self.open, format)

    def read_config(self, path: str) -> bytes | None:
        """Return a small file's content, or None if it is absent. A larger file is added to `oversized`."""
        if path in self._writes:
            return self._writes[path][0]
        if path not in self.files:
            return None
        if self.files[path] > MAX_CONFIG_BYTES:
            self.oversized.add(path)
            return None
        if (origin := self.origin(path)) not in self._configs:
            if len(self._configs) == _MAX_CACHED_CONFIGS:
                self._configs.clear()
            self._configs[origin] = self.read(path, 0, MAX_CONFIG_BYTES)
        return self._configs[origin]

    def json_object(self, path: str) -> dict[str, Any] | None:
        """Parse a small JSON file. Raise ValueError where a server would, as for a byte order mark."""
        if (content := self.read_config(path)) is None:
            return None
        try:
            value = json.loads(content.decode())
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(value, dict):
            raise ValueError("it holds no object")
        return value

    def _replace_files(self, files: Mapping[str, int]) -> None:
        super()._replace_files(files)
        self._checked.clear()
        self._remembered.clear()
        self.__dict__.pop("_candidates", None)
