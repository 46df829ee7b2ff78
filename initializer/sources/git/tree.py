"""The files of a commit, with each symbolic link replaced by what it points to."""

import contextlib
import io
import stat
from collections.abc import Iterator
from typing import NamedTuple

from dulwich.config import ConfigFile
from dulwich.errors import ObjectFormatException
from dulwich.objects import Commit, ShaFile, Tag, parse_tree

from initializer.core.errors import Corrupt, NotFound, UnsafeContent
from initializer.core.paths import clean_path, join, too_many_files
from initializer.core.settings import Settings
from initializer.sources.git.pack import BLOB, COMMIT, TAG, TREE, ScratchObjects

_MAX_TREE_BYTES = 16 * 2**20
_MAX_LINK_BYTES = 4096
# Linux gives up at the same number.
_MAX_LINKS = 40
_SUBMODULE = 0o160000


class Node(NamedTuple):
    """An entry of a git tree: a file, a directory, a link or a submodule."""

    mode: int
    object_id: bytes
    # The commit whose tree holds it.
    owner: "Checkout"

    @property
    def is_submodule(self) -> bool:
        return self.mode == _SUBMODULE

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def content(self, limit: int) -> bytes:
        """Return a blob's bytes, or b"" if it is as large as `limit` or did not come with the listing."""
        stored = self.owner.objects.get(self.object_id)
        return b"".join(self.owner.objects.blocks(stored)) if stored and stored.size < limit else b""


class Checkout:
    """The tree of one commit, read from its fetched objects."""

    def __init__(self, objects: ScratchObjects, settings: Settings, tip: bytes) -> None:
        """`tip` is a commit, or a tag of one."""
        self.objects = objects
        # The submodules whose files count as this commit's, by the id of their commit.
        self.submodules: dict[bytes, Checkout] = {}
        self._settings = settings
        self._directories: dict[bytes, dict[str, Node]] = {}
        while (stored := objects.get(tip)) and stored.kind == TAG:
            tip = self._pointee(tip, TAG)
        if stored and stored.kind != COMMIT:
            raise NotFound(f"{tip.hex()} is not a commit", "name a branch, a commit or a commit's tag.")
        self.commit = tip.hex()
        self._root = Node(stat.S_IFDIR, self._pointee(tip, COMMIT), self)

    def files(self) -> Iterator[tuple[str, Node | None]]:
        """Yield each file, each path into a submodule that is left out, and None for a dangling link."""
        return self._walk(follow_links=True)

    def top(self) -> dict[str, Node]:
        return self.children(self._root)

    def as_committed(self) -> dict[str, Node]:
        """Return this commit's own files, links and submodules, with no link followed."""
        return {path: node for path, node in self._walk(follow_links=False) if node}

    def _walk(self, *, follow_links: bool) -> Iterator[tuple[str, Node | None]]:
        # A few trees that name each other many times make a vast checkout, so directories count too.
        entries_left = 2 * self._settings.max_files
        pending = [("", [self._root])]
        while pending:
            directory, ancestors = pending.pop()
            for name, node in _children(ancestors[-1]).items():
                path = clean_path(join(directory, name), self._settings.max_depth)
                if (entries_left := entries_left - 1) < 0:
                    raise too_many_files("the repository", self._settings.max_files)
                if name.lower() in (".git", ".", "") or "/" in name:
                    raise UnsafeContent(f"the repository holds a {name} entry in /{directory}", "remove it.")
                if not (chain := self._follow(ancestors, name, path) if follow_links else [*ancestors, node]):
                    yield path, None
                elif not stat.S_ISDIR(chain[-1].mode):
                    yield path, chain[-1]
                elif chain[-1] in ancestors:
                    raise UnsafeContent(
                        f"the link {path} points to a directory that holds it", "remove the link."
                    )
                else:
                    pending.append((path, chain))

    def _follow(self, ancestors: list[Node], name: str, path: str) -> list[Node] | None:
        """Follow links from `name`. Return the nodes from the root to its end, or None if it dangles."""
        chain, parts, links = list(ancestors), [name], 0
        while parts:
            part = parts.pop()
            if not stat.S_ISDIR(chain[-1].mode):
                return chain if chain[-1].is_submodule else None
            if part == "..":
                chain.pop()
            elif part not in ("", "."):
                if not (node := _children(chain[-1]).get(part)):
                    return None
                if node.is_submodule and node.object_id in node.owner.submodules:
                    chain.append(node.owner.submodules[node.object_id]._root)
                elif node.is_link:
                    target = _decode(node.owner._read(node.object_id, BLOB, _MAX_LINK_BYTES))
                    if (links := links + 1) > _MAX_LINKS:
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

    def children(self, directory: Node) -> dict[str, Node]:
        if directory.object_id not in self._directories:
            data = self._read(directory.object_id, TREE, _MAX_TREE_BYTES)
            with _parsing(directory.object_id):
                self._directories[directory.object_id] = {
                    _decode(name): Node(mode, bytes.fromhex(child.decode()), self)
                    for name, mode, child in parse_tree(data, len(directory.object_id))
                }
        return self._directories[directory.object_id]

    def _pointee(self, object_id: bytes, kind: int) -> bytes:
        """Return the id of a tag's object, or of a commit's tree."""
        with _parsing(object_id):
            parsed = ShaFile.from_raw_string(kind, self._read(object_id, kind, _MAX_TREE_BYTES))
            assert isinstance(parsed, Tag | Commit)
            return bytes.fromhex((parsed.object[1] if isinstance(parsed, Tag) else parsed.tree).decode())

    def _read(self, object_id: bytes, kind: int, limit: int) -> bytes:
        stored = self.objects.get(object_id)
        if not stored or stored.kind != kind:
            raise _broken(object_id)
        if stored.size > limit:
            raise _too_large(object_id, kind, limit)
        return b"".join(self.objects.blocks(stored))


def parse_config(content: bytes) -> ConfigFile:
    """Parse a git config file of a repository. Includes are not read, and a malformed file is empty."""
    try:
        return ConfigFile.from_file(io.BytesIO(content), file_opener=lambda _: io.BytesIO())
    except ValueError:
        return ConfigFile()


def _children(directory: Node) -> dict[str, Node]:
    return directory.owner.children(directory)


def _decode(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


@contextlib.contextmanager
def _parsing(object_id: bytes) -> Iterator[None]:
    try:
        yield
    except (ObjectFormatException, ValueError, AttributeError):  # The last is for a missing field.
        raise _broken(object_id) from None


def _too_large(object_id: bytes, kind: int, limit: int) -> UnsafeContent:
    size = f"{object_id.hex()} is over {limit} bytes"
    if kind == TREE:
        return UnsafeContent(f"the git tree {size}", "split that directory.")
    if kind == BLOB:  # Of blobs, only links are read whole.
        return UnsafeContent(f"the link in the git blob {size}", "commit the file itself, and not as a link.")
    return UnsafeContent(f"the git commit or tag {size}", "make it again with a shorter message.")


def _broken(object_id: bytes) -> Corrupt:
    return Corrupt(
        f"the git object {object_id.hex()} is missing or malformed",
        "run `git fsck` on the server's repository, and replace what it reports.",
    )
