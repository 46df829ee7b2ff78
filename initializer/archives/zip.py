"""Reads a zip. zipfile parses it, but neither loads a huge directory nor decodes without a bound."""

import calendar
import contextlib
import copy
import errno
import io
import lzma
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator

from initializer.archives import compression as streams
from initializer.archives.compression import Damaged, Readable, Stream, WindowTooLarge
from initializer.archives.limits import Tally
from initializer.archives.members import MAX_LINK, Member
from initializer.fs.files import CHUNK

_UTF8_NAMES = 0x800
_ENCRYPTED = 0x1
_MADE_ON_UNIX = 3
_DIRECTORY_ENTRY = b"PK\x01\x02"
_DIRECTORY_BYTES_FOR_EACH = 512
_DIRECTORY_BYTES_TO_SPARE = 8 * 2**20
# zipfile decodes these a whole block at a time, and a block of a few bytes may hold gigabytes.
_UNBOUNDED = {zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "lzma", 93: "zstd", 95: "xz"}
_LZMA_HEADER = struct.Struct("<4xBI")
# The end record with its count of members, and Zip64's record and locator, which lie just before it.
_END = struct.Struct("<10xH10x")
_END64 = struct.Struct("<4s28xQ16x4s16x")
_MAX_END = _END64.size + _END.size + 2**16


class _Guarded(io.FileIO):
    """zipfile loads the directory in one read, larger than any other, so its entries are counted first."""

    tally: Tally

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > CHUNK:
            start, entries = self.tell(), 0
            for offset in range(start, start + size, CHUNK):
                piece = os.pread(self.fileno(), CHUNK + len(_DIRECTORY_ENTRY) - 1, offset)
                self.tally.admit(entries := entries + piece.count(_DIRECTORY_ENTRY), 0)
                if offset - start > _DIRECTORY_BYTES_TO_SPARE + entries * _DIRECTORY_BYTES_FOR_EACH:
                    raise Damaged("its directory is too large")
        return super().read(size)


@contextlib.contextmanager
def open_zip(location: str, tally: Tally) -> Iterator[zipfile.ZipFile]:
    with _Guarded(location) as file:
        file.tally = tally
        with _reporting_bad_data():
            archive = zipfile.ZipFile(file)
        with archive:
            if (found := len(archive.filelist)) < (stated := _stated_members(file.fileno())):
                raise Damaged(f"its end record counts {stated} members, and its directory lists {found}")
            yield archive


def _stated_members(descriptor: int) -> int:
    """The count in the end record. zipfile ignores it, and stops in silence at an entry that is too long."""
    size = os.fstat(descriptor).st_size
    tail = os.pread(descriptor, _MAX_END, max(0, size - _MAX_END))
    end = tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)
    if end >= _END64.size:
        signature, count, locator = _END64.unpack_from(tail, end - _END64.size)
        if (signature, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            return int(count)
    return int(_END.unpack_from(tail, end)[0]) if end >= 0 else 0


@contextlib.contextmanager
def _reporting_bad_data() -> Iterator[None]:
    errors = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error)
    try:
        with streams.reporting_bad_data(*errors):
            yield
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise Damaged("an offset lies outside the file") from None
        raise


def is_torch_model(archive: zipfile.ZipFile) -> bool:
    """torch.save writes a zip whatever the name, and `checkpoint.tar` is a common one."""
    names = {name.partition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and not names.isdisjoint(("version", ".data/version"))


def zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    window = streams.largest_window()
    for info in archive.infolist():
        name, mode = _name(info), info.external_attr >> 16 if info.create_system == _MADE_ON_UNIX else 0
        if info.flag_bits & _ENCRYPTED:
            raise Damaged("it needs a password")
        if name.endswith("/"):
            yield Member(name, "directory")
        elif stat.S_ISLNK(mode):
            target = Stream(_chunks(archive, info, window)).read(MAX_LINK)
            yield Member(name, "symlink", target=target.decode(errors="replace"))
        else:
            chunks = _chunks(archive, info, window)
            yield Member(name, "file", info.file_size, bool(mode & 0o100), "", chunks, _date(info))


def _date(info: zipfile.ZipInfo) -> float:
    """In the writer's time zone, which all members share. 1980 is the earliest year, and stands for none."""
    with contextlib.suppress(ValueError):
        return calendar.timegm(info.date_time) if info.date_time[0] > 1980 else 0
    return 0


def _name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_NAMES:
        # macOS and Info-ZIP write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # On Windows no name can hold a backslash, and PowerShell separates directories with one.
    return name if info.create_system == _MADE_ON_UNIX else name.replace("\\", "/")


def _chunks(archive: zipfile.ZipFile, info: zipfile.ZipInfo, window: int) -> Iterator[bytes]:
    with _reporting_bad_data():
        if not (compression := _UNBOUNDED.get(info.compress_type)):
            with archive.open(info) as file:
                yield from iter(lambda: file.read(CHUNK), b"")
            return
        stored = copy.copy(info)
        stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
        del stored.CRC
        left, crc = info.file_size, 0
        with archive.open(stored) as file:
            for whole in (
                _lzma(file, window) if compression == "lzma" else streams.decoded(file, compression, window)
            ):
                chunk = whole[:left]
                left, crc = left - len(chunk), zlib.crc32(chunk, crc)
                yield chunk
                if not left:
                    break
        if left or crc != info.CRC:
            raise Damaged(f"{info.filename[:200]} does not match its CRC")


def _lzma(file: Readable, window: int) -> Iterator[bytes]:
    """A window smaller than the declared one serves until the data really refers that far back."""
    properties, declared = _LZMA_HEADER.unpack(file.read(_LZMA_HEADER.size))
    options = {"lc": properties % 9, "lp": properties // 9 % 5, "pb": properties // 45}
    size = declared if declared <= window else streams.small_output()
    decoder = lzma.LZMADecompressor(
        lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, "dict_size": size, **options}]
    )
    try:
        yield from streams.drive(decoder, b"", file)
    except lzma.LZMAError:
        if size < declared:
            raise WindowTooLarge from None
        raise
