"""Reads a tar in one pass. tarfile parses it, and is given no header that would cost it much."""

import contextlib
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

from initializer.archives.compression import Damaged, Stream
from initializer.archives.members import MAX_LINK, Member
from initializer.fs.files import CHUNK

# tarfile keeps a member's long names, extended headers and sparse map in memory, at whatever size they claim.
_MAX_HEADERS = 2**20 + 2**12
_MAGIC_OFFSET = 257
_PAX_RECORD = re.compile(rb"(\d{1,20}) [^=]{1,1024}=")
_LONG_NUMBER = re.compile(rb"(?<!\d)\d{300}")
_ERRORS = (tarfile.TarError, ValueError, IndexError, KeyError, OverflowError, RecursionError)


class _ForwardOnly:
    """What tarfile needs of a file, over a stream that cannot go back."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.last_read = b""
        # How much more may be read as the current member's headers. None while its content is read.
        self.allowed: int | None = _MAX_HEADERS
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False

    def seek(self, position: int, /) -> int:
        if position < self._position:
            raise Damaged("a header points backwards")
        while self._position < position and self.read_some(min(CHUNK, position - self._position)):
            pass
        return self._position

    def read_some(self, most: int) -> bytes:
        self._position += len(data := self.stream.read_some(most))
        return data

    def check(self, size: int) -> None:
        if size < 0 or (self.allowed is not None and size > self.allowed):
            raise Damaged("a member's headers are too large")

    def read(self, size: int, /) -> bytes:
        self.check(size)
        if self.allowed is not None:
            self.allowed -= size
        self.last_read = self.stream.read(size)
        self._position += len(self.last_read)
        return self.last_read


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: Any) -> Any:
        """The method that tarfile sets aside for subclasses."""
        if self.type == tarfile.XGLTYPE:
            # Global headers hold comments, and tarfile would keep them all. This makes one a member.
            return self._proc_builtin(archive)  # type: ignore[attr-defined]
        if self.type in (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE):
            archive.fileobj.check(self.size)
            _check_pax(archive.fileobj.stream.peek(self.size))
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_pax(data: bytes) -> None:
    """Before Python 3.11.10, records that overlap and long runs of digits take quadratic time."""
    start = 0
    while data[start : start + 1].strip(b"\0"):
        record = _PAX_RECORD.match(data, start)
        if (
            not record
            or (start := start + int(record[1])) <= record.end()
            or data[start - 1 : start] != b"\n"
        ):
            raise Damaged("an extended header is damaged")
    if _LONG_NUMBER.search(data):
        raise Damaged("an extended header is damaged")


def tar_members(stream: Stream, *, end_optional: bool) -> Iterator[Member]:
    """`end_optional` is for a stream whose own trailer or digest shows that nothing is cut off."""
    file = _ForwardOnly(stream)
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8", tarinfo=_Header)  # type: ignore[arg-type]
        # The first header has been read. If it was no member, reading on would skip a damaged one.
        begun = archive.firstmember is not None  # type: ignore[attr-defined]
        while begun and (info := archive.next()):
            archive.members.clear()  # type: ignore[attr-defined]
            if info.size < 0 or len(info.linkname) > MAX_LINK:
                raise Damaged("a header is damaged")
            file.allowed = None
            if info.isreg():
                sparse = archive.extractfile(info) if info.issparse() else None
                chunks = _chunks(sparse.read if sparse else file.read_some, info.size)
                yield Member(info.name, "file", info.size, bool(info.mode & 0o100), "", chunks, info.mtime)
            elif info.issym() or info.islnk():
                yield Member(info.name, "symlink" if info.issym() else "hardlink", target=info.linkname)
            elif info.isdir():
                yield Member(info.name, "directory")
            else:
                unused = _chunks(file.read_some, archive.offset - file.tell())
                yield Member("" if info.type == tarfile.XGLTYPE else info.name, "special", chunks=unused)
            file.allowed = _MAX_HEADERS
    except _ERRORS as error:
        raise Damaged(f"not a tar, or cut short: {str(error)[:200]}") from None
    # tarfile takes a damaged or missing header for the end of the archive.
    if file.last_read.strip(b"\0") or not (file.last_read or end_optional):
        raise Damaged("the tar is cut short, or has a damaged header")


def holds_a_header(blocks: bytes) -> bool:
    """Whether one of these whole blocks is a member's header, with its magic word and a right checksum."""
    for found in re.finditer(b"ustar", blocks):
        if (start := found.start() - _MAGIC_OFFSET) % tarfile.BLOCKSIZE == 0:
            with contextlib.suppress(*_ERRORS):
                tarfile.TarInfo.frombuf(blocks[start : start + tarfile.BLOCKSIZE], "utf-8", "replace")
                return True
    return False


def _chunks(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    while size > 0:
        try:
            chunk = read(min(CHUNK, size))
        except _ERRORS:
            chunk = b""
        if not chunk:
            raise Damaged("the tar is cut short")
        size -= len(chunk)
        yield chunk
