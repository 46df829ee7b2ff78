"""Resolves an archive's symbolic links to the files that they stand for, in linear time."""

import bisect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.fs.staging import StagedFile

# The kernel's limit on links that lead to links.
_MAX_LINK_DEPTH = 40


class ArchiveLink(NamedTuple):
    target: str
    # The key of the archive that holds it.
    archive: str | None


class LinkResolver:
    """Resolves the links among `nodes` without touching the disk. Raises UnsafeContent for a bad link."""

    def __init__(self, nodes: Mapping[str, StagedFile | ArchiveLink], directories: set[str]) -> None:
        self._nodes = nodes
        self._directories = directories
        self._ordered = sorted(nodes)
        self._targets: dict[str, str] = {}
        self._counts: dict[str, int] = {}

    def count(self, path: str, depth: int = 0) -> int:
        """Return how many names `expand` would visit.

        Links to directories of links multiply, so the caller checks this against its limit first.
        """
        if not isinstance(link := self._nodes[path], ArchiveLink):
            return 1
        target = self._resolve(path, link, 0)
        if depth > _MAX_LINK_DEPTH or not target or f"{path}/".startswith(f"{target}/"):
            raise bad_link(path, link.archive, "is part of a loop")
        if target not in self._counts:
            if not (below := self._below(target)) and target not in self._directories:
                raise bad_link(path, link.archive, "points to no file in the model")
            self._counts[target] = sum(self.count(inner, depth + 1) for inner in below)
        return 1 + self._counts[target]

    def expand(self, path: str) -> Iterator[tuple[str, StagedFile]]:
        """Yield each file that `path` stands for, with its new name. Call `count` for `path` first."""
        pending = [(path, path)]
        while pending:
            name, path = pending.pop()
            if isinstance(node := self._nodes[path], ArchiveLink):
                target = self._targets[path]
                pending += ((name + inner[len(target) :], inner) for inner in self._below(target))
            else:
                yield name, node

    def _below(self, target: str) -> list[str]:
        """Return the node at `target`, or all the nodes under that directory."""
        if target in self._nodes:
            return [target]
        # "0" is the character after "/".
        start, end = (bisect.bisect_left(self._ordered, target + mark) for mark in "/0")
        return self._ordered[start:end]

    def _resolve(self, path: str, link: ArchiveLink, depth: int) -> str:
        """Resolve one name at a time, as the kernel does, so that `a/..` through a link cannot mislead."""
        if path in self._targets:
            return self._targets[path]
        if depth > _MAX_LINK_DEPTH:
            raise bad_link(path, link.archive, "is part of a loop")
        here = path.rpartition("/")[0]
        for part in link.target.split("/"):
            if part == "..":
                if not here:
                    raise bad_link(path, link.archive, "points outside the model")
                here = here.rpartition("/")[0]
            elif part not in ("", ".") and isinstance(
                node := self._nodes.get(here := paths.join(here, part)), ArchiveLink
            ):
                here = self._resolve(here, node, depth + 1)
        self._targets[path] = here
        return here


def bad_link(path: str, archive: str | None, problem: str) -> UnsafeContent:
    return UnsafeContent(
        f"the link {path} in {archive} {problem}", "pack the files themselves (tar --dereference)."
    )
