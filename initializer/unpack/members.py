"""The members of a tar or a zip, in one shape."""

import contextlib
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from initializer.unpack.streams import Damaged, Decompressed, Readable
from initializer.volume.files import CHUNK

# tarfile reads a long name or an extended header into memory whole, at whatever size it claims.
_LARGEST_HEADER = 2**20
_LONGEST_LINK = 4096
_UTF8_NAMES = 0x800
_ENCRYPTED = 0x1
_MADE_ON_UNIX = 3


class Member(NamedTuple):
    name: str
    kind: Literal["file", "folder", "symlink", "hardlink", "special"]
    size: int = 0
    executable: bool = False
    target: str = ""
    # Valid until the next member is asked for.
    chunks: Iterable[bytes] = ()


class _ForwardOnly:
    """What tarfile needs of a file, over a stream that cannot go back."""

    def __init__(self, stream: Decompressed) -> None:
        self._stream = stream
        self._position = 0
        self.last_read = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, /) -> int:
        if position < self._position:
            raise Damaged("a header points backwards")
        while self._position < position and self.read(min(CHUNK, position - self._position)):
            pass
        return self._position

    def read(self, size: int, /) -> bytes:
        if not 0 <= size <= _LARGEST_HEADER:
            raise Damaged("a header is too large")
        self.last_read = self._stream.read(size)
        self._position += len(self.last_read)
        return self.last_read


def tar_members(stream: Decompressed, *, end_optional: bool) -> Iterator[Member]:
    """`end_optional` is for a stream whose own trailer or digest shows that nothing is cut off."""
    file = _ForwardOnly(stream)
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")  # type: ignore[arg-type]
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if info.isreg():
                content = archive.extractfile(info) if info.issparse() else file
                assert content
                yield Member(
                    info.name, "file", info.size, bool(info.mode & 0o100), "", _tar_chunks(content, info.size)
                )
            elif info.issym() or info.islnk():
                yield Member(info.name, "symlink" if info.issym() else "hardlink", target=info.linkname)
            else:
                yield Member(info.name, "folder" if info.isdir() else "special")
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise Damaged(f"not a tar, or cut short: {error}") from None
    # tarfile takes a damaged or missing header for the end of the archive.
    if file.last_read.strip(b"\0") or not (file.last_read or end_optional):
        raise Damaged("the tar is cut short, or has a damaged header")


def _tar_chunks(file: Readable, size: int) -> Iterator[bytes]:
    while size > 0:
        try:
            chunk = file.read(min(CHUNK, size))
        except tarfile.TarError:
            chunk = b""
        if not chunk:
            raise Damaged("the tar is cut short")
        size -= len(chunk)
        yield chunk


_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


def open_zip(location: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(location)
    except _ZIP_ERRORS as error:
        raise Damaged(str(error)) from None


def is_torch_model(archive: zipfile.ZipFile) -> bool:
    """torch.save writes a zip whatever the name, and `checkpoint.tar` is a common one."""
    names = {name.partition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and not names.isdisjoint(("version", ".data/version"))


def zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for info in archive.infolist():
        name, mode = _zip_name(info), info.external_attr >> 16 if info.create_system == _MADE_ON_UNIX else 0
        if info.flag_bits & _ENCRYPTED:
            raise Damaged("it needs a password")
        if name.endswith("/"):
            yield Member(name, "folder")
        elif stat.S_ISLNK(mode):
            target = next(_zip_chunks(archive, info), b"")[:_LONGEST_LINK]
            yield Member(name, "symlink", target=target.decode(errors="replace"))
        else:
            yield Member(name, "file", info.file_size, bool(mode & 0o100), "", _zip_chunks(archive, info))


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_NAMES:
        # macOS and Info-ZIP write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # Windows PowerShell separates folders with backslashes.
    return name if info.create_system == _MADE_ON_UNIX else name.replace("\\", "/")


def _zip_chunks(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with archive.open(info) as file:
            while chunk := file.read(CHUNK):
                yield chunk
    except (*_ZIP_ERRORS, lzma.LZMAError) as error:
        raise Damaged(str(error)) from None
    except OSError as error:
        if error.errno in (None, 22):  # Bad bzip2 data, or an offset before the start of the file.
            raise Damaged(str(error)) from None
        raise
