"""Decompresses by what the bytes are, whatever the name says, in bounded memory."""

import bz2
import io
import lzma
import os
import sys
import zlib
from typing import TYPE_CHECKING, Protocol, cast

from initializer.volume.files import CHUNK
from initializer.volume.pages import PageFlusher, punch_hole

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK": "zip",
}
_HOLE = 16 * 2**20
# The most that `zstd --long` asks for without a special flag to the decoder, and `xz -9` needs half.
_LARGEST_WINDOW = 2**27


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Damaged(Exception):
    """The bytes are not what their format requires."""


def format_of(head: bytes) -> str:
    if head[257:262] == b"ustar":
        return "plain"
    if head[1:4] == b"\x2a\x4d\x18":  # A skippable frame, with which pzstd begins.
        return "zstd"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), "plain")


class ArchiveFile(io.RawIOBase):
    """Read once from start to end. If `consume` is set, its disk space is freed on the way."""

    def __init__(self, location: str, *, consume: bool) -> None:
        self._descriptor = os.open(location, os.O_RDWR if consume else os.O_RDONLY)
        self._pages = PageFlusher(self._descriptor, writing=False)
        self._consume = consume
        self._offset = self._freed = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        count = os.readv(self._descriptor, [buffer])
        self._offset += count
        self._pages.done_up_to(self._offset)
        if self._consume and self._offset - self._freed >= _HOLE:
            punch_hole(self._descriptor, self._freed, self._offset - self._freed)
            self._freed = self._offset
        return count

    def close(self) -> None:
        if not self.closed:
            os.close(self._descriptor)
        super().close()


class Decompressed:
    """Reads fill their size unless the stream ends. Any decoder's failure becomes Damaged."""

    def __init__(self, file: ArchiveFile, compression: str) -> None:
        self._errors: tuple[type[Exception], ...] = (EOFError, zlib.error, lzma.LZMAError)
        self._ahead = b""
        self._stream: Readable = io.BufferedReader(file)
        if compression == "gzip":
            from zlib_ng import gzip_ng, zlib_ng

            self._stream = gzip_ng.GzipNGFile(fileobj=self._stream)  # type: ignore[no-untyped-call]
            self._errors += (cast(type[Exception], zlib_ng.error),)
        elif compression == "bzip2":
            self._stream = bz2.BZ2File(self._stream)
        elif compression == "xz":
            self._stream = lzma.LZMAFile(self._stream)  # noqa: SIM115 - the caller closes the file
        elif compression == "zstd":
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd

            options: dict[int, int] = {
                zstd.DecompressionParameter.window_log_max: _LARGEST_WINDOW.bit_length() - 1
            }
            self._stream = zstd.ZstdFile(self._stream, options=options)
            self._errors += (zstd.ZstdError,)

    def peek(self, size: int) -> bytes:
        self._ahead = self.read(size)
        return self._ahead

    def read(self, size: int = CHUNK, /) -> bytes:
        ahead, self._ahead = self._ahead[:size], self._ahead[size:]
        try:
            return ahead + self._stream.read(size - len(ahead))
        except self._errors as error:
            raise Damaged(str(error)) from None
        except OSError as error:
            # gzip and bzip2 report bad data as an OSError with no number.
            if error.errno is None:
                raise Damaged(str(error)) from None
            raise
