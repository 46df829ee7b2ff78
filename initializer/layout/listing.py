"""A tree's paths, indexed so that no question about them needs a pass over all of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from initializer.core.paths import join
from initializer.layout.api import Tree
from initializer.layout.names import NOTABLE_ENDINGS, depth_of, is_clutter, name_of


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
