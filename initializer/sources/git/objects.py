"""A commit's objects, inflated into one nameless file in the run's scratch directory."""

import contextlib
import errno
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

from initializer.core.errors import BadDestination, UnsafeContent
from initializer.core.paths import too_many_files
from initializer.sources.base import Context
from initializer.sources.git import pack as git_pack
from initializer.sources.git.pack import BLOCK, PackReader

_NAMES = {git_pack.COMMIT: b"commit", git_pack.TREE: b"tree", git_pack.BLOB: b"blob", git_pack.TAG: b"tag"}
# Pages that are not yet on disk count against the pod's memory limit.
_SYNC_EVERY = 32 * 2**20


class Stored(NamedTuple):
    kind: int
    start: int
    size: int


class Objects:
    """Objects are filed under the ids of their content, so a damaged one is simply missing."""

    def __init__(self, context: Context, id_size: int) -> None:
        self._file = _scratch_file(context.scratch)
        self._settings = context.settings
        self._hash_name = "sha1" if id_size == 20 else "sha256"
        self._end = 0
        self._index: dict[bytes, Stored] = {}

    def get(self, object_id: bytes) -> Stored | None:
        return self._index.get(object_id)

    def blocks(self, stored: Stored, start: int = 0, size: int | None = None) -> Iterator[bytes]:
        end = stored.size if size is None else start + size
        if end > stored.size:
            raise git_pack.damaged()
        for offset in range(start, end, BLOCK):
            yield os.pread(self._file.fileno(), min(BLOCK, end - offset), stored.start + offset)

    def load(self, pack: PackReader) -> None:
        # Each file may have a directory of its own; then there are the root, the commit and a tag.
        if pack.count > 2 * self._settings.max_files + 3:
            raise too_many_files("the repository", self._settings.max_files)
        ready: list[tuple[int, bytes]] = []
        waiting: dict[int | bytes, list[tuple[int, Stored]]] = {}
        for _ in range(pack.count):
            header = pack.header()
            if header.base is None:
                ready.append((header.offset, self._add(header.kind, header.size, pack.content(header))))
            else:
                delta = self._append(header.kind, header.size, pack.content(header))
                waiting.setdefault(header.base, []).append((header.offset, delta))
        while ready and waiting:
            offset, object_id = ready.pop()
            base = self._index[object_id]
            for delta_offset, delta in waiting.pop(offset, []) + waiting.pop(object_id, []):
                size, blocks = git_pack.apply_delta(self.blocks(delta), partial(self.blocks, base))
                ready.append((delta_offset, self._add(base.kind, size, blocks)))
        if waiting:
            raise git_pack.damaged()

    def _add(self, kind: int, size: int, blocks: Iterable[bytes]) -> bytes:
        digest = hashlib.new(self._hash_name, b"%b %d\0" % (_NAMES[kind], size), usedforsecurity=False)

        def hashed() -> Iterator[bytes]:
            for block in blocks:
                digest.update(block)
                yield block

        stored = self._append(kind, size, hashed())
        self._index[digest.digest()] = stored
        return digest.digest()

    def _append(self, kind: int, size: int, blocks: Iterable[bytes]) -> Stored:
        stored = Stored(kind, self._end, size)
        if self._end + size > self._settings.max_unpacked_size:
            raise UnsafeContent(
                f"the repository unpacks to over {self._settings.max_unpacked_size} bytes",
                "raise STORAGE_MAX_UNPACKED_SIZE.",
            )
        for block in blocks:
            self._end += self._file.write(block)
            if self._end % _SYNC_EVERY < len(block):
                os.fsync(self._file.fileno())
        self._file.flush()
        return stored

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A write that failed would fail again here.
            self._file.close()


def _scratch_file(prefix: str) -> BinaryIO:
    directory, name = os.path.split(prefix)
    try:
        os.makedirs(directory, exist_ok=True)
        return tempfile.TemporaryFile(dir=directory, prefix=name)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.ENOENT, errno.ENOTDIR):
            raise
        # A download's scratch directory is in its destination, so this is a command that has none.
        raise BadDestination(
            f"a git listing needs scratch space, but {directory} cannot be written ({error.strerror})",
            "set TMPDIR to a writable directory.",
        ) from None
