"""Opens the zip and tar archives that several formats are made of, in bounded memory."""

import contextlib
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from initializer.formats import streams
from initializer.formats.kinds import ZIP_SIGNATURE, ZIP_TAIL
from initializer.formats.reading import FormatError, OtherKind, ReadBudget, Reader, Unchecked, damaged

# zipfile and tarfile read a directory or a header at once. This is room for about 40,000 members.
_MAX_READ = 3 * 2**20
_STEPS_FOR_A_MEMBER = 20
_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError, OverflowError)


class _Bounded:
    """A file that refuses one long read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_READ:
            raise Unchecked("its list of members is too long")
        return self._file.read(size if size >= 0 else _MAX_READ)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except _ERRORS:
        # A warning, as PyTorch and Java have zip readers of their own, which check less.
        raise damaged("it is not a valid zip archive", "warning") from None


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    with _zip_errors():
        archive = zipfile.ZipFile(cast(BinaryIO, _Bounded(file)))
    if any(member.header_offset < 0 for member in archive.infolist()):
        raise damaged("bytes are missing from the middle of the zip archive")
    return archive


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, budget: ReadBudget) -> BinaryIO:
    # zipfile inflates the other methods without a bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Unchecked("a member is compressed with a method other than deflate")

    def blocks() -> Iterator[bytes]:
        with _zip_errors(), archive.open(member) as content:
            while block := content.read(streams.BLOCK_SIZE):
                yield block

    return streams.seekable(blocks, budget, member.file_size)


def is_tar(head: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace"))
    except tarfile.HeaderError:
        return False


def tar_files(file: BinaryIO, budget: ReadBudget) -> Iterator[tuple[str, BinaryIO]]:
    file.seek(0)
    try:
        with tarfile.open(fileobj=cast(BinaryIO, _Bounded(file)), mode="r:") as archive:
            while member := archive.next():
                # tarfile keeps every member and every global header that it has seen.
                archive.members.clear()  # type: ignore[attr-defined]
                if sum(map(len, (*archive.pax_headers, *archive.pax_headers.values()))) > _MAX_READ:
                    raise Unchecked("its headers are too long")
                budget.step(_STEPS_FOR_A_MEMBER + len(member.name))
                if member.isfile():
                    yield member.name, cast(BinaryIO, archive.extractfile(member))
    except (tarfile.TarError, *_ERRORS):
        raise damaged("it is not a valid tar archive") from None


def whole_zip(reader: Reader) -> zipfile.ZipFile:
    if not ZIP_SIGNATURE.startswith(reader.head[:4]):
        raise OtherKind
    if b"PK\x05\x06" not in reader.tail(ZIP_TAIL)[:-18]:
        raise FormatError("truncated", "is a zip archive that has lost its end")
    return open_zip(reader.file)


def read_keras(reader: Reader) -> None:
    names = whole_zip(reader).namelist()
    if "config.json" not in names or not any(name.startswith("model.weights.") for name in names):
        raise OtherKind


def read_skops(reader: Reader) -> None:
    if "schema.json" not in whole_zip(reader).namelist():
        raise OtherKind
