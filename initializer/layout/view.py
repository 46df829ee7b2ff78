"""Reads a tree's files by their final paths. What was read is kept, as each read may be a request."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO

from initializer import formats
from initializer.core.layout import Discovered
from initializer.core.paths import join
from initializer.layout.names import (
    NOTABLE_ENDINGS,
    WEIGHT_SUFFIXES,
    depth_of,
    is_clutter,
    name_of,
    suffix_of,
)

# MERGED: A tree's paths, indexed so that no question about them needs a pass over all of them.


@dataclass(frozen=True)
class Tree:
    """A model, wherever its bytes are."""

    # Size by path, relative to DEST.
    files: Mapping[str, int]
    # A seekable reader. Raises OSError where bytes are not to be had, as during `plan`.
    open: Callable[[str], BinaryIO]
    # Directories that the source declares, empty ones included.
    directories: Collection[str] = ()
    # Names at the top of DEST that are not ours and will stay. A directory's ends in "/".
    foreign: Collection[str] = ()
    # The last part of the source's path, as a default for the model's name.
    name_hint: str = ""
    # The files came out of an archive.
    unpacked: bool = False
    # The directory of each SRC DEST pair that fills this tree; "" is the top.
    pairs: Collection[str] = ("",)
    # The last part of DEST.
    mount_name: str = ""
    # The run has other pairs, in this tree or in another.
    one_of_several: bool = False
    # Another tree of the run is the server's model directory, so this one is not held to the server's rules.
    auxiliary: bool = False
    # What the pod showed of its server.
    discovered: Discovered | None = None


class PathIndex:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.files = tree.files
        # The empty directories that are to be made, each with its reason.
        self._new_directories: dict[str, str] = {}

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
        """The notable files with one of these names, outermost first."""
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

    def seen_in(self, directory: str) -> list[str]:
        """The files that a server will list there, with those in DEST that are not ours."""
        foreign = () if directory else (name for name in self.tree.foreign if not name.endswith("/"))
        return sorted({*self.files_in(directory), *foreign})

    def below(self, directory: str) -> Iterator[str]:
        for name in self._children.get(directory, ()):
            path = join(directory, name)
            yield from (path,) if path in self.files else self.below(path)

    def _replace_files(self, files: Mapping[str, int]) -> None:
        self.files = files
        for index in ("notable", "_by_name", "_children"):
            self.__dict__.pop(index, None)


HEAD_SIZE = 512
# Parsers need many times their input, in time and memory. A longer configuration goes unchecked.
CONFIG_LIMIT = 256 * 1024
_CONFIGS_KEPT = 32
# Up to this many files, a model is looked for under any name. Beyond it, only this many are opened.
_CANDIDATES = 64
_NEVER_MODELS = (".md", ".py", ".yaml", ".yml", ".csv", ".png", ".jpg", ".html", ".ipynb", ".pbtxt", ".zip")
# A second format that a suffix is used for.
_ALSO_BY_NAME = {".pt": "torchscript", ".pth": "torchscript", ".bst": "lightgbm"}


class LayoutView(PathIndex):
    """A method that reads gives None where the bytes are not to be had."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        # The files that `config` was asked for and found too large.
        self.oversized: set[str] = set()
        # By final path: the source path of a moved file, and the content and reason of a written one.
        self._origins: dict[str, str] = {}
        self._writes: dict[str, tuple[bytes, str]] = {}
        self._checked: dict[tuple[str, tuple[str, ...]], formats.Checked] = {}
        # By source path.
        self._formats: dict[str, str] = {}
        self._heads: dict[str, bytes | None] = {}
        self._configs: dict[str, bytes | None] = {}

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
        if known == formats.UNKNOWN:
            return len(self.tree.files) == 1 or name_of(origin) in ("model", "model.txt", "model.json")
        return _ALSO_BY_NAME.get(suffix_of(origin)) == format

    @cached_property
    def _candidates(self) -> list[str]:
        if len(self.files) > _CANDIDATES:
            endings = (*WEIGHT_SUFFIXES, "model.json", "model.txt")
            paths = list(islice((path for path in self.notable if path.endswith(endings)), _CANDIDATES))
        else:
            paths = [path for path in self.files if not is_clutter(path) and not path.endswith(_NEVER_MODELS)]
            paths.sort(key=lambda path: (depth_of(path), path))
        return paths

    def model_files(self, *wanted: str) -> list[str]:
        """The files in these formats, or in any format for models, outermost first."""
        paths = self._candidates
        if wanted:
            return [path for path in paths if any(self.may_be(path, format) for format in wanted)]
        return [path for path in paths if self.format_of(path) != formats.UNKNOWN]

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

    def _replace_files(self, files: Mapping[str, int]) -> None:
        super()._replace_files(files)
        self._checked.clear()
        self.__dict__.pop("_candidates", None)
