"""Decompresses by what the bytes are, whatever the name says, in bounded memory."""

import bz2
import contextlib
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Protocol, cast

from initializer.archives.extract import ArchiveFile
from initializer.fs.files import CHUNK
from initializer.fs.limits import memory_limit, resident_memory

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK": "zip",
}
# What `zstd --long` needs, and twice what `xz -9` does.
_MAX_WINDOW = 2**27
# What `xz -6` and `zstd -19` need.
_USUAL_WINDOW = 2**23
# A decoder touches no more of its window than it has produced, so this much output is safe with any window.
_MAX_OUTPUT_OF_ANY_WINDOW = 2**25
_DECODER_OVERHEAD = 2**20
_MEMORY_TO_SPARE = 8 * 2**20
_WINDOW_ERRORS = ("Memory usage limit", "too much memory")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Damaged(Exception):
    """The bytes are not what their format requires."""


class WindowTooLarge(Exception):
    """Decoding would take more memory than there is."""


def format_of(head: bytes) -> str:
    if head[257:262] == b"ustar":
        return "plain"
    if head[1:4] == b"\x2a\x4d\x18":  # A skippable frame, with which pzstd begins.
        return "zstd"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), "plain")


def largest_window() -> int:
    """Less in a small container, where a refusal is better than being killed."""
    if (limit := memory_limit()) is None:
        return _MAX_WINDOW
    return max(_USUAL_WINDOW, min(_MAX_WINDOW, limit - resident_memory() - _MEMORY_TO_SPARE))


def small_output() -> int:
    return min(largest_window(), _MAX_OUTPUT_OF_ANY_WINDOW)


def decompress(file: ArchiveFile, compression: str) -> Iterator[bytes]:
    produced = False
    try:
        for chunk in decoded(file, compression, largest_window()):
            produced = True
            yield chunk
    except WindowTooLarge:
        if produced or not file.rewind():
            raise
        left = small_output()
        for chunk in decoded(file, compression, None):
            if (left := left - len(chunk)) < 0:
                raise
            yield chunk


def decoded(file: Readable, compression: str, window: int | None) -> Iterator[bytes]:
    """Chunks of at most CHUNK bytes. Any decoder's failure becomes Damaged or WindowTooLarge."""
    errors: tuple[type[Exception], ...] = ()
    stream, raw = file, cast(IO[bytes], file)
    if compression == "gzip":
        from zlib_ng import gzip_ng, zlib_ng

        stream = gzip_ng.GzipNGFile(fileobj=raw)  # type: ignore[no-untyped-call]
        errors = (cast(type[Exception], zlib_ng.error),)
    elif compression == "bzip2":
        stream = bz2.BZ2File(raw)
    elif compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        bits = zstd.DecompressionParameter.window_log_max
        stream = zstd.ZstdFile(raw, options={bits: window.bit_length() - 1 if window else bits.bounds()[1]})
        errors = (zstd.ZstdError,)
    with reporting_bad_data(*errors):
        yield from _xz(file, window) if compression == "xz" else iter(lambda: stream.read(CHUNK), b"")


def _xz(file: Readable, window: int | None) -> Iterator[bytes]:
    """lzma.LZMAFile takes no memory limit. As it does, this ignores what follows the last stream."""
    data = file.read(CHUNK)
    while True:
        decoder = lzma.LZMADecompressor(memlimit=window and window + _DECODER_OVERHEAD)
        yield from drive(decoder, data, file)
        if not decoder.eof:
            raise Damaged("the xz stream is cut short")
        data = decoder.unused_data
        while len(data := data.lstrip(b"\0")) < 6 and (more := file.read(CHUNK)):
            data += more
        if format_of(data[:6]) != "xz":
            return


def drive(decoder: lzma.LZMADecompressor, first: bytes, file: Readable) -> Iterator[bytes]:
    """Until the stream or the file ends."""
    data = first
    while True:
        if chunk := decoder.decompress(data, CHUNK):
            yield chunk
        if decoder.eof or (
            not (data := file.read(CHUNK) if decoder.needs_input else b"") and decoder.needs_input
        ):
            return


@contextlib.contextmanager
def reporting_bad_data(*errors: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (EOFError, zlib.error, lzma.LZMAError, OSError, *errors)
    try:
        yield
    except MemoryError:
        raise WindowTooLarge from None
    except expected as error:
        # gzip and bzip2 report bad data as an OSError with no number.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if any(text in str(error) for text in _WINDOW_ERRORS):
            raise WindowTooLarge from None
        raise Damaged(str(error)) from None


class Stream:
    """Chunks as a file. Reads fill their size unless the chunks end."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._held = io.BytesIO()

    def peek(self, size: int) -> bytes:
        data = self.read(size)
        self._held = io.BytesIO(data + self._held.read())
        return data

    def read_some(self, most: int = CHUNK) -> bytes:
        """Whatever is at hand, which saves joining chunks."""
        if not (data := self._held.read(most)):
            self._held = io.BytesIO(next(self._chunks, b""))
            data = self._held.read(most)
        return data

    def read(self, size: int, /) -> bytes:
        pieces = []
        while size > 0 and (piece := self.read_some(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read_some, b"")
