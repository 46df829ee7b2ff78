"""Reads a tree's files by their final paths. What was read is kept, as each read may be a request."""

import io
import json
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO

from initializer import formats
from initializer.layout.api import Tree
from initializer.layout.listing import PathIndex
from initializer.layout.names import WEIGHT_SUFFIXES, depth_of, is_clutter, name_of, suffix_of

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
