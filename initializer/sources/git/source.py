"""`https://host/repository.git[#revision]`: the files of one commit, with LFS pointers resolved."""

import contextlib
from collections.abc import Generator, Iterator
from urllib.parse import unquote

from initializer.core.errors import NotFound
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.base import Body, Context, Source
from initializer.sources.git import lfs as git_lfs
from initializer.sources.git import pack as git_pack
from initializer.sources.git.lfs import LfsStore, Pointer
from initializer.sources.git.objects import Objects
from initializer.sources.git.pack import PackReader
from initializer.sources.git.remote import GitRemote
from initializer.sources.git.tree import Checkout, Node

# Smaller blobs come with the listing. A request of its own is worth it for each larger one: it
# runs beside others, and is not made at all for a file that is filtered out or already on disk.
_BLOB_LIMIT = 2**20
_LARGEST_LFSCONFIG = 2**16


def create(url: Url, context: Context) -> Source:
    return GitSource(context, url)


class GitSource(Source):
    kind = "repository"

    def __init__(self, context: Context, url: Url) -> None:
        self._context = context
        self._remote = GitRemote(context, url)
        self._revision = unquote(url.reveal().partition("#")[2].partition("?")[0]) or None
        self.origin = self._remote.url
        self.uri = self.origin + (f"#{self._revision}" if self._revision else "")
        self._objects: Objects | None = None
        self._lfs = LfsStore(self._remote, None, {})
        self._listed: tuple[str, Snapshot] | None = None

    def pin(self, revision: str) -> None:
        self._revision = revision

    def snapshot(self) -> Snapshot:
        tip = self._context.retry(lambda: self._remote.resolve(self._revision))
        if not self._listed or self._listed[0] != tip:
            self._listed = None
            self._listed = tip, self._list(self._context.retry(lambda: self._fetch(tip)), tip)
        return self._listed[1]

    def _fetch(self, tip: str) -> Objects:
        self.close()
        self._objects = Objects(self._context, len(tip) // 2)
        with contextlib.closing(self._remote.pack(tip, _BLOB_LIMIT)) as pieces:
            self._objects.load(PackReader(pieces, len(tip) // 2))
        return self._objects

    def _list(self, objects: Objects, tip: str) -> Snapshot:
        checkout = Checkout(objects, self._context.settings, bytes.fromhex(tip))
        files = dict(sorted(checkout.files()))
        if not files:
            raise NotFound(f"{self.uri} holds no files", "check the branch, and that the model was pushed.")
        entries = tuple(self._entry(objects, path, node) for path, node in files.items())
        config = (
            _small_blob(objects, files[".lfsconfig"], _LARGEST_LFSCONFIG) if ".lfsconfig" in files else b""
        )
        server = git_lfs.configured_server(config)
        self._lfs = LfsStore(self._remote, server, dict(filter(None, map(_pointer_of, entries))))
        return Snapshot(entries, revision=checkout.commit)

    def _entry(self, objects: Objects, path: str, node: Node) -> Entry:
        executable = bool(node.mode & 0o100)
        if pointer := git_lfs.parse_pointer(_small_blob(objects, node, git_lfs.LARGEST_POINTER), path):
            checksum = Checksum("sha256", bytes.fromhex(pointer.sha256))
            return Entry(path, path, pointer.size, pointer.sha256, checksum, executable=executable)
        stored = objects.get(node.object_id)
        checksum = Checksum("git-sha1" if len(node.object_id) == 20 else "git-sha256", node.object_id)
        # A tree does not record sizes, so that of a blob which was left out is unknown.
        size = stored.size if stored else None
        return Entry(path, path, size, node.object_id.hex(), checksum, bool(stored), executable=executable)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        if pointer := _pointer_of(entry):
            # Empty content is never uploaded.
            return self._lfs.open(entry, pointer, start, end) if pointer.size else _Blocks(iter(()))
        assert self._objects and entry.version
        if stored := self._objects.get(bytes.fromhex(entry.version)):
            return _Blocks(self._objects.blocks(stored, start, (stored.size if end is None else end) - start))
        return _Blocks(_sole_blob(self._remote, entry.version))

    def probe(self, entry: Entry) -> None:
        """Whoever can list a commit can read its blobs, but LFS may have rules of its own."""
        if _pointer_of(entry):
            super().probe(entry)

    def close(self) -> None:
        if self._objects:
            self._objects.close()


def _small_blob(objects: Objects, node: Node, limit: int) -> bytes:
    stored = objects.get(node.object_id)
    return b"".join(objects.blocks(stored)) if stored and stored.size < limit else b""


def _pointer_of(entry: Entry) -> Pointer | None:
    if entry.checksum and entry.checksum.algorithm == "sha256":
        return Pointer(entry.checksum.value.hex(), entry.size or 0)
    return None


def _sole_blob(remote: GitRemote, object_id: str) -> Iterator[bytes]:
    with contextlib.closing(remote.pack(object_id)) as pieces:
        pack = PackReader(pieces, len(object_id) // 2)
        header = pack.header()
        if header.kind != git_pack.BLOB:
            raise git_pack.damaged()
        yield from pack.content(header)


class _Blocks:
    """A `Body` over blocks of any size."""

    checksum: Checksum | None = None
    version_id: str | None = None

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readinto(self, buffer: memoryview, /) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        if isinstance(self._blocks, Generator):
            self._blocks.close()
