"""Reads a tar archive, for unpacking and for checking.

tarfile parses the headers. It reads them through a guard, because it would load a header of any size.
"""

import contextlib
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from initializer.formats.compression import CHUNK_BYTES, ChunkStream
from initializer.formats.reading import MAX_LINK_BYTES, ArchiveMember, ReadBudget, cut_short, damaged

BLOCK_BYTES = 512
# For one member's long names, extended (pax) headers and sparse map together.
_MAX_HEADER_BYTES = 2**20 + 2**12
# For all of an archive's global headers together.
_MAX_GLOBAL_HEADER_BYTES = 64 * 2**20
_STEPS_PER_MEMBER = 20
_MAGIC_OFFSET = 257
_TYPE_FIELD = slice(156, 157)
_GLOBAL_TYPE = b"g"
_PAX_TYPES = (_GLOBAL_TYPE, b"x", b"X")
_PAX_RECORD = re.compile(rb"(\d{1,20}) ([^=]{1,1024})=")
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{300}")
_ERRORS = (tarfile.TarError, ValueError, IndexError, KeyError, OverflowError, RecursionError)


def is_tar(head: bytes) -> bool:
    """Whether `head` starts with a tar header whose checksum is right."""
    return _parse_header(head[:BLOCK_BYTES]) is not None


def holds_header(blocks: bytes) -> bool:
    """Whether one of these whole blocks is a header, with its magic word and a right checksum."""
    starts = (match.start() - _MAGIC_OFFSET for match in re.finditer(b"ustar", blocks))
    return any(start % BLOCK_BYTES == 0 and is_tar(blocks[start : start + BLOCK_BYTES]) for start in starts)


def tar_members(stream: ChunkStream, *, end_optional: bool) -> Iterator[ArchiveMember]:
    """Yield every member in one pass, for unpacking.

    `end_optional` accepts a tar without its closing zero blocks. It is for a stream whose own trailer or
    digest shows that nothing is cut off.
    """
    guard = _GuardedTarFile(stream)
    for archive, info in _headers(guard):
        if len(info.linkname) > MAX_LINK_BYTES:
            raise damaged("a link's target is too long")
        if info.isreg():
            # extractfile fills in a sparse file's holes. It also copies each chunk, so others bypass it.
            read = stream.read1 if info.sparse is None else cast(BinaryIO, archive.extractfile(info)).read
            chunks = _chunks(read, info.size)
            yield ArchiveMember(info.name, "file", info.size, bool(info.mode & 0o100), "", chunks, info.mtime)
        elif info.issym() or info.islnk():
            yield ArchiveMember(info.name, "symlink" if info.issym() else "hardlink", target=info.linkname)
        elif info.isdir():
            yield ArchiveMember(info.name, "directory")
        else:
            # A member of an unknown type may have content, which counts towards the caller's limits.
            yield ArchiveMember(
                info.name, "special", chunks=_chunks(stream.read1, 0 if info.isdev() else info.size)
            )
    # tarfile takes a damaged or missing header for the end of the archive.
    if guard.last_block.strip(b"\0") or not (guard.last_block or end_optional):
        raise damaged("the tar is cut short, or has a damaged header")


def tar_files(file: BinaryIO, budget: ReadBudget) -> Iterator[tuple[str, BinaryIO]]:
    """Yield each regular file's name and seekable content, for checking. Unread content is skipped."""
    file.seek(0)
    for archive, info in _headers(_GuardedTarFile(file)):
        budget.step(_STEPS_PER_MEMBER + len(info.name))
        if info.isreg():
            yield info.name, cast(BinaryIO, archive.extractfile(info))


def _headers(guard: "_GuardedTarFile") -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    try:
        archive = tarfile.TarFile(fileobj=cast(BinaryIO, guard), encoding="utf-8")
        for info in archive:
            # tarfile keeps every header in this undocumented list, which would outgrow our memory. The
            # documented way to stop that, `stream=True`, needs Python 3.13.
            archive.members.clear()  # type: ignore[attr-defined]
            # tarfile sees a global header only if it lies among a member's own, where no tool puts one.
            if info.size < 0 or archive.pax_headers:
                raise damaged("a header is not valid")
            guard.expect_content()
            yield archive, info
            guard.expect_headers()
    except _ERRORS as error:
        raise damaged(f"it is not a valid tar archive ({str(error)[:200]})") from None


class _GuardedTarFile:
    """The file that tarfile reads. It refuses headers that would cost tarfile much memory or time."""

    def __init__(self, file: BinaryIO | ChunkStream) -> None:
        self._file = file
        self.tell, self.seek = file.tell, file.seek
        # The latest header bytes that tarfile read.
        self.last_block = b""
        self._global_bytes = 0
        self.expect_headers()

    def expect_headers(self) -> None:
        self._header_bytes_left: int | None = _MAX_HEADER_BYTES
        self._is_first_header = True
        # Set after a pax header, whose records the next read returns.
        self._pax_size: int | None = None

    def expect_content(self) -> None:
        self._header_bytes_left = None

    def seekable(self) -> bool:
        return not isinstance(self._file, ChunkStream)

    def read(self, size: int, /) -> bytes:
        if self._header_bytes_left is None:
            # tarfile's own error for this would reach whoever reads the member, outside `_headers`.
            if len(data := self._file.read(size)) < size:
                raise cut_short("the tar ends inside a member")
            return data
        if not 0 <= size <= self._header_bytes_left:
            raise damaged("a member's headers are too large")
        self._header_bytes_left -= size
        data = self._file.read(size)
        if self._pax_size is not None:
            _check_pax_records(data[: self._pax_size])
        if self._is_first_header and size == BLOCK_BYTES:
            data, self._is_first_header = self._skip_global_headers(data), False
        header = _parse_header(data) if data[_TYPE_FIELD] in _PAX_TYPES else None
        self._pax_size = header.size if header else None
        self.last_block = data
        return data

    def _skip_global_headers(self, block: bytes) -> bytes:
        """Return the first block that is no global header. Those hold comments, which tarfile would keep."""
        while block[_TYPE_FIELD] == _GLOBAL_TYPE and (header := _parse_header(block)):
            size = header.size + -header.size % BLOCK_BYTES
            self._global_bytes += BLOCK_BYTES + size
            if not 0 <= header.size <= _MAX_HEADER_BYTES or self._global_bytes > _MAX_GLOBAL_HEADER_BYTES:
                raise damaged("its global headers are too large")
            if len(records := self._file.read(size)) < size:
                raise cut_short("the tar ends inside a header")
            # A reader that obeyed these keys would find other members than we do.
            if any(key == b"size" or key.startswith(b"GNU.sparse.") for key in _pax_keys(records)):
                raise damaged("a global header sets the size of its members")
            block = self._file.read(BLOCK_BYTES)
        return block


def _parse_header(block: bytes) -> tarfile.TarInfo | None:
    with contextlib.suppress(*_ERRORS):
        return tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    return None


def _check_pax_records(records: bytes) -> None:
    """Refuse overlapping records and long numbers, which take quadratic time before Python 3.11.10."""
    for _ in _pax_keys(records):
        pass
    if _LONG_NUMBER.search(records):
        raise damaged("an extended header is not valid")


def _pax_keys(records: bytes) -> Iterator[bytes]:
    """Yield the key of each record, which must have the form `LENGTH KEY=VALUE` and end its line."""
    start = 0
    while records[start : start + 1].strip(b"\0"):
        record = _PAX_RECORD.match(records, start)
        end = start + int(record[1]) if record else start
        if not record or end <= record.end() or records[end - 1 : end] != b"\n":
            raise damaged("an extended header is not valid")
        yield record[2]
        start = end


def _chunks(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    while size > 0:
        try:
            chunk = read(min(CHUNK_BYTES, size))
        except _ERRORS:
            chunk = b""
        if not chunk:
            raise cut_short("the tar ends inside a member")
        size -= len(chunk)
        yield chunk
