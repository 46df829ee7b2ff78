"""`https://host/repository.git[#revision]`: the files of one commit, with LFS pointers resolved."""

import contextlib
import re
from collections.abc import Generator, Iterator, Mapping
from urllib.parse import parse_qsl, unquote

from initializer.core.errors import BadConfig, NotFound
from initializer.core.log import log
from initializer.core.paths import path_filter
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.base import Body, Context, Source
from initializer.sources.git import lfs as git_lfs
from initializer.sources.git import pack as git_pack
from initializer.sources.git.lfs import LfsStore, Pointer
from initializer.sources.git.model_files import is_weights
from initializer.sources.git.pack import PackReader
from initializer.sources.git.remote import GitRemote
from initializer.sources.git.repository import Repository, add_submodules
from initializer.sources.git.tree import Checkout, Node

_MAX_LFSCONFIG_BYTES = 2**16
# As go-getter, Kustomize, Nix and Cargo write a revision.
_REVISION_PARAMETERS = ("ref", "rev", "revision", "branch", "tag", "commit")
# These name a revision in some host's own syntax.
_OTHER_VERSION_PARAMETER = re.compile("version.*|at|sha|h|id")


def create(url: Url, context: Context) -> Source:
    return GitSource(context, url)


class GitSource(Source):
    kind = "repository"

    def __init__(self, context: Context, url: Url) -> None:
        self._context = context
        self._remote = GitRemote(context, url)
        self._revision = _revision_in(url)
        self.origin = self._remote.url
        self.uri = self.origin + (f"#{self._revision}" if self._revision else "")
        # The URI's own repository comes first, and then its submodules.
        self._repositories: list[Repository] = []
        # The submodule that holds each key, for keys outside the first repository.
        self._submodule_of: dict[str, Repository] = {}
        self._listed: tuple[str, Snapshot] | None = None

    def pin(self, revision: str) -> None:
        self._revision = revision

    def snapshot(self) -> Snapshot:
        tip = self._context.retry(lambda: self._remote.resolve(self._revision))
        if not self._listed or self._listed[0] != tip:
            self._listed = None
            self._listed = tip, self._list(tip)
        return self._listed[1]

    def _list(self, tip: str) -> Snapshot:
        self.close()
        top = self._context.retry(lambda: Repository.fetch(self._context, self._remote, tip))
        self._repositories = [top]
        nodes = dict(top.checkout.files())
        if any(node and node.is_submodule for node in nodes.values()):
            nodes = add_submodules(self._context, self._repositories, nodes)
        files: dict[Checkout, list[Entry]] = {repository.checkout: [] for repository in self._repositories}
        for path, node in sorted(nodes.items()):
            if not node:
                self._skip_dangling(path, nodes)
            elif not node.is_submodule:
                files[node.owner].append(_entry(path, node))
        self._submodule_of = {e.key: held for held in self._repositories[1:] for e in files[held.checkout]}
        for repository in self._repositories:
            server = git_lfs.configured_server(repository.read(".lfsconfig", _MAX_LFSCONFIG_BYTES))
            sizes = dict(filter(None, map(_pointer_of, files[repository.checkout])))
            repository.lfs = LfsStore(repository.remote, server, sizes)
        if not (entries := sorted((e for held in files.values() for e in held), key=lambda e: e.path)):
            raise NotFound(f"{self.uri} holds no files", "check the branch, and that the model was pushed.")
        return Snapshot(tuple(entries), revision=top.checkout.commit)

    def _skip_dangling(self, link: str, nodes: Mapping[str, Node | None]) -> None:
        is_wanted = is_weights(link) and path_filter(self._context.settings)(link)
        if is_wanted and not any(node and is_weights(path) for path, node in nodes.items()):
            raise NotFound(
                f"{link} in {self.uri} is a link to nothing, and the repository holds no other weights",
                "commit the file itself, or keep it in Git LFS; git-annex is not read.",
            )
        log.warning("skipping %s, a link to nothing", link)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        repository = self._submodule_of.get(entry.key, self._repositories[0])
        if pointer := _pointer_of(entry):
            # Empty content is never uploaded.
            return repository.lfs.open(entry, pointer, start, end) if pointer.size else _BlocksBody(iter(()))
        assert entry.version
        objects = repository.checkout.objects
        if stored := objects.get(bytes.fromhex(entry.version)):
            return _BlocksBody(objects.blocks(stored, start, (stored.size if end is None else end) - start))
        return _BlocksBody(_sole_blob(repository.remote, entry.version))

    def probe(self, entry: Entry) -> None:
        """Probe only LFS objects: whoever can list a commit can read its blobs, but LFS has its own rules."""
        if _pointer_of(entry):
            super().probe(entry)

    def close(self) -> None:
        for repository in self._repositories:
            repository.close()


def _revision_in(url: Url) -> str | None:
    """Return the revision that the fragment or the query names. None means the default branch."""
    address, _, fragment = url.reveal().partition("#")
    fragment, _, late_query = fragment.partition("?")
    pairs = [(name.lower(), value) for name, value in parse_qsl(f"{address.partition('?')[2]}&{late_query}")]
    named = {unquote(fragment), *(value for name, value in pairs if name in _REVISION_PARAMETERS)} - {""}
    if len(named) > 1 or any(_OTHER_VERSION_PARAMETER.fullmatch(name) for name, _ in pairs):
        raise BadConfig(
            f"the query of {url} does not name one revision in a form that is known",
            "remove the query, and end the address with #BRANCH, #TAG or #COMMIT.",
        )
    return next(iter(named), None)


def _entry(path: str, node: Node) -> Entry:
    executable = bool(node.mode & 0o100)
    if pointer := git_lfs.parse_pointer(node.content(git_lfs.MAX_POINTER_BYTES), path):
        checksum = Checksum("sha256", bytes.fromhex(pointer.sha256))
        return Entry(path, path, pointer.size, pointer.sha256, checksum, executable=executable)
    stored = node.owner.objects.get(node.object_id)
    checksum = Checksum("git-sha1" if len(node.object_id) == 20 else "git-sha256", node.object_id)
    # A tree does not record sizes, so that of a blob which was left out is unknown.
    size = stored.size if stored else None
    return Entry(path, path, size, node.object_id.hex(), checksum, bool(stored), executable=executable)


def _pointer_of(entry: Entry) -> Pointer | None:
    """Return the LFS pointer behind an entry, if any. Only those entries have a plain SHA-256."""
    if entry.checksum and entry.checksum.algorithm == "sha256":
        return Pointer(entry.checksum.value.hex(), entry.size or 0)
    return None


def _sole_blob(remote: GitRemote, object_id: str) -> Iterator[bytes]:
    """Fetch a blob that did not come with the listing, as a pack of one object."""
    with contextlib.closing(remote.pack(object_id)) as pieces:
        pack = PackReader(pieces, len(object_id) // 2)
        header = pack.header()
        if header.kind != git_pack.BLOB:
            raise git_pack.damaged()
        yield from pack.content(header)


class _BlocksBody:
    """A `Body` over blocks of any size."""

    checksum: Checksum | None = None
    version_id: str | None = None

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks

    def chunks(self, size: int) -> Iterator[memoryview]:
        for block in self._blocks:
            for start in range(0, len(block), size):
                yield memoryview(block)[start : start + size]

    def close(self) -> None:
        if isinstance(self._blocks, Generator):
            self._blocks.close()
