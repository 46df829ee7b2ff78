"""The files of a commit, with each symbolic link replaced by what it points to."""

import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from initializer.core.errors import Corrupt, NotFound, UnsafeContent
from initializer.core.log import log
from initializer.core.paths import clean_path, join, too_many_files
from initializer.core.settings import Settings
from initializer.sources.git.objects import Objects
from initializer.sources.git.pack import BLOB, COMMIT, TAG, TREE

_LARGEST_TREE = 16 * 2**20
_LONGEST_LINK = 4096
# Linux gives up at the same number.
_MOST_LINKS = 40
_SUBMODULE = 0o160000


class Node(NamedTuple):
    mode: int
    object_id: bytes


class Checkout:
    def __init__(self, objects: Objects, settings: Settings, tip: bytes) -> None:
        """`tip` is a commit, or a tag of one."""
        self._objects = objects
        self._settings = settings
        self._entry = re.compile(rb"([0-7]{5,6}) ([^\0/]+)\0(.{%d})" % len(tip), re.DOTALL)
        self._folders: dict[bytes, dict[str, Node]] = {}
        while (stored := objects.get(tip)) and stored.kind == TAG:
            tip = self._first_reference(tip, TAG)
        if stored and stored.kind != COMMIT:
            raise NotFound(f"{tip.hex()} is not a commit", "name a branch, a commit or a commit's tag.")
        self.commit = tip.hex()
        self._root = Node(stat.S_IFDIR, self._first_reference(tip, COMMIT))

    def files(self) -> Iterator[tuple[str, Node]]:
        # A few trees that name each other many times make a vast checkout, so folders count too.
        budget = 2 * self._settings.max_files
        pending = [("", [self._root])]
        while pending:
            folder, ancestors = pending.pop()
            for name in self._children(ancestors[-1]):
                path = clean_path(join(folder, name), self._settings.max_depth)
                if (budget := budget - 1) < 0:
                    raise too_many_files("the repository", self._settings.max_files)
                if name.lower() in (".git", "."):
                    raise UnsafeContent(f"the repository holds a {name} entry in /{folder}", "remove it.")
                if not (chain := self._follow(ancestors, name, path)):
                    log.warning("skipping %s, a link to nothing", path)
                elif chain[-1].mode == _SUBMODULE:
                    log.warning("skipping the submodule %s; give it as a source of its own", path)
                elif not stat.S_ISDIR(chain[-1].mode):
                    yield path, chain[-1]
                elif chain[-1] in ancestors:
                    raise UnsafeContent(
                        f"the link {path} points to a folder that holds it", "remove the link."
                    )
                else:
                    pending.append((path, chain))

    def _follow(self, ancestors: list[Node], name: str, path: str) -> list[Node] | None:
        """The nodes from the root to what `name` stands for, or None if there is no such thing."""
        chain, parts, links = list(ancestors), [name], 0
        while parts:
            part = parts.pop()
            if not stat.S_ISDIR(chain[-1].mode):
                return None
            if part == "..":
                chain.pop()
            elif part not in ("", "."):
                if not (node := self._children(chain[-1]).get(part)):
                    return None
                if stat.S_ISLNK(node.mode):
                    target = _decode(self._read(node.object_id, BLOB, _LONGEST_LINK))
                    if (links := links + 1) > _MOST_LINKS:
                        raise UnsafeContent(f"the link {path} goes in a circle", "remove the link.")
                    parts += reversed(target.split("/"))
                    chain = [] if target.startswith("/") else chain
                else:
                    chain.append(node)
            if not chain:
                raise UnsafeContent(
                    f"the link {path} points outside the repository", "commit the file itself."
                )
        return chain

    def _children(self, folder: Node) -> dict[str, Node]:
        if folder.object_id not in self._folders:
            data, at, children = self._read(folder.object_id, TREE, _LARGEST_TREE), 0, {}
            while at < len(data):
                if not (match := self._entry.match(data, at)):
                    raise _broken(folder.object_id)
                children[_decode(match[2])], at = Node(int(match[1], 8), match[3]), match.end()
            self._folders[folder.object_id] = children
        return self._folders[folder.object_id]

    def _first_reference(self, object_id: bytes, kind: int) -> bytes:
        match = re.match(rb"(?:object|tree) ((?:[0-9a-f]{2})+)\n", self._read(object_id, kind, _LARGEST_TREE))
        if not match:
            raise _broken(object_id)
        return bytes.fromhex(match[1].decode())

    def _read(self, object_id: bytes, kind: int, limit: int) -> bytes:
        stored = self._objects.get(object_id)
        if not stored or stored.kind != kind:
            raise _broken(object_id)
        if stored.size > limit:
            raise UnsafeContent(
                f"the git object {object_id.hex()} is over {limit} bytes", "split that folder."
            )
        return b"".join(self._objects.blocks(stored))


def _decode(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _broken(object_id: bytes) -> Corrupt:
    return Corrupt(
        f"the git object {object_id.hex()} is missing or malformed",
        "run `git fsck` on the server's repository.",
    )
