"""Packs a model into the layers of an image, under /models. The same files always give the same bytes."""

import functools
import hashlib
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.sources.target import Model, ModelFile

# A runtime mounts about 125 layers at most, and a base image needs some of them.
_MAX_LAYERS = 100
_CHUNK_BYTES = 2**20
_TOP = "models"
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_WHITEOUT = f"{_TOP}/.wh..wh..opq"
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True)
class Layer:
    """An uncompressed tar, which is produced from the model's files each time that it is read."""

    files: Sequence[ModelFile] = ()
    directories: Sequence[str] = ()
    # Whether it hides all that the layers below it have in /models.
    is_opaque: bool = False

    @functools.cached_property
    def size(self) -> int:
        headers = sum(len(header) + _padding(file) for header, file in self._members())
        return headers + self.file_bytes + len(_END_OF_ARCHIVE)

    @property
    def file_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def digest(self) -> str:
        sha256 = hashlib.sha256()
        for chunk in self.chunks():
            sha256.update(chunk)
        return f"sha256:{sha256.hexdigest()}"

    def chunks(self) -> Iterator[bytes]:
        for header, file in self._members():
            yield header
            if file:
                yield from iter(functools.partial(file.open().read, _CHUNK_BYTES), b"")
                yield bytes(_padding(file))
        yield _END_OF_ARCHIVE

    def _members(self) -> Iterator[tuple[bytes, ModelFile | None]]:
        """Yield each member's header, with its file if it has content."""
        named = [*self.directories, *(file.path for file in self.files)]
        parents = {parent for path in named for parent in paths.parents(path)}
        for directory in sorted({"", *parents, *self.directories}):
            yield _header(f"{_TOP}/{directory}", tarfile.DIRTYPE, 0o755), None
        if self.is_opaque:
            yield _header(_OPAQUE_WHITEOUT, tarfile.REGTYPE, 0o644), None
        for file in self.files:
            mode = 0o755 if file.executable else 0o644
            yield _header(f"{_TOP}/{file.path}", tarfile.REGTYPE, mode, file.size), file


def layers_of(model: Model, *, has_base: bool) -> list[Layer]:
    """Return the model's layers, the lowest first.

    Each file has a layer of its own, so that neither a push nor a node's pull repeats an unchanged file. When
    there are too many for that, a file's path chooses its layer, so a change to it changes no other layer.
    """
    for path in (*model.directories, *(file.path for file in model.files)):
        if f"/{_WHITEOUT_PREFIX}" in f"/{path}":
            raise UnsafeContent(
                f"{path} cannot be put in an image, where a name that starts with .wh. deletes a file",
                "rename it, or leave it out with --ignore-patterns.",
            )
    groups: dict[int, list[ModelFile]] = {}
    for number, file in enumerate(model.files):
        shared = zlib.crc32(file.path.encode(errors="surrogateescape")) % _MAX_LAYERS
        groups.setdefault(number if len(model.files) <= _MAX_LAYERS else shared, []).append(file)
    first = [Layer(directories=model.directories, is_opaque=has_base)] * bool(model.directories or has_base)
    return first + [Layer(files) for _, files in sorted(groups.items())]


def _header(name: str, kind: bytes, mode: int, size: int = 0) -> bytes:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.size = kind, mode, size
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _padding(file: ModelFile | None) -> int:
    return -file.size % tarfile.BLOCKSIZE if file else 0
