"""Reads a zip archive, for unpacking and for checking.

zipfile parses the central directory, and reads stored and deflated members. It would load a directory of any
size, and decodes the other methods without a bound on memory, so this module guards the first and does the
second itself.
"""

import calendar
import contextlib
import copy
import errno
import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import BinaryIO, cast

from initializer.formats.compression import (
    CHECK_CHUNK_BYTES,
    CHUNK_BYTES,
    MAX_OUTPUT_BYTES_WITH_ANY_WINDOW,
    ChunkStream,
    WindowTooLarge,
    decompress,
    open_seekable,
)
from initializer.formats.kinds import ZIP_SIGNATURE, ZIP_TAIL_BYTES
from initializer.formats.reading import (
    MAX_LINK_BYTES,
    ArchiveMember,
    FormatError,
    ReadBudget,
    Reader,
    Unchecked,
    WrongFormat,
    damaged,
)

DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"
_END_SIGNATURE = b"PK\x05\x06"
# About 40,000 members.
_MAX_CHECKED_DIRECTORY_BYTES = 3 * 2**20
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_MADE_ON_UNIX = 3
_OTHER_METHODS = {zipfile.ZIP_BZIP2: "bz2", zipfile.ZIP_LZMA: "zip-lzma", 93: "zstd", 95: "xz"}
# The lengths of the name and of the extra field, which lie between a member's header and its data.
_LOCAL_HEADER = struct.Struct("<26xHH")
# LZMA's properties byte and its window size.
_LZMA_HEADER = struct.Struct("<4xBI")
# The end record with its count of members, and Zip64's record and locator, which lie just before it.
_END = struct.Struct("<10xH10x")
_END64 = struct.Struct("<4s28xQ16x4s16x")
_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError, OverflowError)


def _refuse_long_directory(size: int) -> None:
    if size > _MAX_CHECKED_DIRECTORY_BYTES:
        raise Unchecked("its list of members is too long")


class ZipReader:
    """An open zip archive. It raises FormatError for any damage, and does not close its file."""

    def __init__(
        self, file: BinaryIO, check_directory: Callable[[int], None] = _refuse_long_directory
    ) -> None:
        """`check_directory` gets the size of a large central directory before it is loaded, and may raise.

        The file then stands at the start of the directory.
        """
        self._file = file
        with _translate_errors():
            stated = _stated_member_count(file)
            self._archive = zipfile.ZipFile(cast(BinaryIO, guard := _GuardedZipFile(file, check_directory)))
        guard.check_directory = None
        self.infos = self._archive.infolist()
        self.names = self._archive.namelist()
        if any(info.header_offset < 0 for info in self.infos):
            raise damaged("bytes are missing from the middle of the zip archive")
        # zipfile ignores the count, and silently stops at an entry that is too long.
        if (found := len(self.infos)) < stated:
            raise damaged(
                f"its end record counts {stated} members, and its directory lists {found}", "warning"
            )

    def members(self, max_window: int) -> Iterator[ArchiveMember]:
        """Yield every member, for unpacking."""
        for info in self.infos:
            name = _decoded_name(info)
            mode = info.external_attr >> 16 if info.create_system == _MADE_ON_UNIX else 0
            if info.flag_bits & _ENCRYPTED_FLAG:
                raise FormatError("damaged", "needs a password")
            if info.compress_type in _OTHER_METHODS:
                chunks = self._decompressed_chunks(info, max_window)
            else:
                chunks = self._chunks(info, CHUNK_BYTES)
            if name.endswith("/"):
                yield ArchiveMember(name, "directory")
            elif stat.S_ISLNK(mode):
                target = ChunkStream(chunks).read(MAX_LINK_BYTES)
                yield ArchiveMember(name, "symlink", target=target.decode(errors="replace"))
            else:
                yield ArchiveMember(name, "file", info.file_size, bool(mode & 0o100), "", chunks, _date(info))

    def open(self, info: zipfile.ZipInfo, budget: ReadBudget) -> BinaryIO:
        """Return one member's seekable content, for checking."""
        # No model library writes the other methods, whose windows would add up in nested archives.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unchecked("a member is compressed with a method other than deflate")
        return open_seekable(lambda: self._chunks(info, CHECK_CHUNK_BYTES), budget, info.file_size)

    def _chunks(self, info: zipfile.ZipInfo, size: int) -> Iterator[bytes]:
        with _translate_errors(), self._archive.open(info) as content:
            yield from iter(lambda: content.read(size), b"")

    def _decompressed_chunks(self, info: zipfile.ZipInfo, max_window: int) -> Iterator[bytes]:
        compression, stored = _OTHER_METHODS[info.compress_type], self._stored_chunks(info)
        left, crc = info.file_size, 0
        with _translate_errors():
            if compression == "zip-lzma":
                chunks = _decompress_lzma(ChunkStream(stored), max_window)
            else:
                chunks = decompress(stored, compression, max_window=max_window, may_follow="anything")
            for whole in chunks:
                chunk = whole[:left]
                left, crc = left - len(chunk), zlib.crc32(chunk, crc)
                yield chunk
                if not left:
                    break
        if left or crc != info.CRC:
            raise damaged(f"{info.filename[:200]} does not match its CRC")

    def _stored_chunks(self, info: zipfile.ZipInfo) -> Iterator[bytes]:
        """Yield a member's bytes as they lie in the archive, which zipfile has no method for."""
        # Opening the member makes zipfile check its header against the directory.
        as_stored = copy.copy(info)
        as_stored.compress_type = zipfile.ZIP_STORED
        self._archive.open(as_stored).close()
        self._file.seek(info.header_offset)
        self._file.seek(sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
        left = info.compress_size
        while left and (chunk := self._file.read(min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk


def open_model_zip(reader: Reader) -> ZipReader:
    """Open a model file that should be a zip. Tells a file of another format from a zip that is cut short."""
    if not ZIP_SIGNATURE.startswith(reader.head[:4]):
        raise WrongFormat
    if _find_end_record(reader.tail(ZIP_TAIL_BYTES)) < 0:
        raise FormatError("truncated", "is a zip archive that has lost its end")
    return ZipReader(reader.file)


def read_skops(reader: Reader) -> None:
    """Check a skops file, which is a plain zip with a schema in it."""
    if "schema.json" not in open_model_zip(reader).names:
        raise WrongFormat


class _GuardedZipFile:
    """The file that zipfile reads. While zipfile opens an archive, its only large read is the directory."""

    def __init__(self, file: BinaryIO, check_directory: Callable[[int], None]) -> None:
        self._file = file
        self.tell, self.seek, self.seekable = file.tell, file.seek, file.seekable
        self.check_directory: Callable[[int], None] | None = check_directory

    def read(self, size: int = -1, /) -> bytes:
        if self.check_directory and size > CHUNK_BYTES:
            self.check_directory(size)
        # zipfile reads without a size only to find the end record.
        return self._file.read(size if size >= 0 else CHUNK_BYTES)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    # Warnings, because PyTorch and Java have zip readers of their own, which check less.
    try:
        yield
    except _ERRORS as error:
        raise damaged(
            f"it is not a valid zip archive ({str(error)[:200] or 'cut short'})", "warning"
        ) from None
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise damaged("an offset lies outside the zip archive", "warning") from None
        raise


def _find_end_record(tail: bytes) -> int:
    return tail.rfind(_END_SIGNATURE, 0, max(0, len(tail) - _END.size + len(_END_SIGNATURE)))


def _stated_member_count(file: BinaryIO) -> int:
    file.seek(max(0, file.seek(0, io.SEEK_END) - _END64.size - ZIP_TAIL_BYTES))
    end = _find_end_record(tail := file.read(_END64.size + ZIP_TAIL_BYTES))
    if end >= _END64.size:
        signature, count, locator = _END64.unpack_from(tail, end - _END64.size)
        if (signature, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            return int(count)
    return int(_END.unpack_from(tail, end)[0]) if end >= 0 else 0


def _date(info: zipfile.ZipInfo) -> float:
    """Return the date in the writer's time zone, which all members share. The year 1980 stands for none."""
    with contextlib.suppress(ValueError):
        return calendar.timegm(info.date_time) if info.date_time[0] > 1980 else 0
    return 0


def _decoded_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_FLAG:
        # macOS and Info-ZIP write UTF-8 without setting the flag.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # On Windows no name can hold a backslash, and PowerShell separates directories with one.
    return name if info.create_system == _MADE_ON_UNIX else name.replace("\\", "/")


def _decompress_lzma(stored: ChunkStream, max_window: int) -> Iterator[bytes]:
    """Decompress a zip's LZMA data, by giving it the header of a .lzma file of unknown length.

    A window that is too large is replaced by a smaller one, which serves until the data refers further back.
    """
    properties, declared = _LZMA_HEADER.unpack(stored.read(_LZMA_HEADER.size))
    window = declared if declared <= max_window else min(max_window, MAX_OUTPUT_BYTES_WITH_ANY_WINDOW)
    header = struct.pack("<BIq", properties, window, -1)
    try:
        yield from decompress(
            chain([header], stored), "zip-lzma", max_window=max_window, may_follow="anything"
        )
    except FormatError as error:
        if window < declared and error.code == "damaged":
            raise WindowTooLarge from None
        raise
