"""Decompresses in bounded memory, for unpacking, for checking and for decrypting.

`decompress` turns chunks into chunks. `ChunkStream` reads chunks as a file in one pass, and `open_seekable`
as a file that can seek. Each compression library is imported when it is first needed.
"""

import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, cast

from initializer.formats.reading import HEAD_BYTES, FormatError, ReadBudget, Unchecked, cut_short, damaged

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 256 * 1024
# Checks often need only the start of a file, and may be reading it over the network.
CHECK_CHUNK_BYTES = 64 * 1024
# A decoder touches no more of its window than it has output, so this much output is safe with any window.
MAX_OUTPUT_BYTES_WITH_ANY_WINDOW = 34 * 2**20

# "zfile" is joblib's own format from before its release 0.10.
JOBLIB_COMPRESSIONS = ("gzip", "zlib", "bz2", "xz", "lzma", "lz4", "zfile")
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "bz2": rb"BZh",
    "xz": rb"\xfd7zXZ",
    "lzma": rb"\x5d\x00",
    "lz4": rb"\x04\x22\x4d\x18",
    "zfile": rb"ZF0x",
    # The second form is a skippable frame, with which pzstd begins.
    "zstd": rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18",
}
_ZFILE_HEADER_BYTES = len("ZF") + 19
# zlib's `wbits` argument selects the header that it expects.
_ZLIB_WBITS = {"gzip": 31, "zlib": 15, "zfile": 15, "deflate": -15}
# Enough for `xz -8`. `xz -9` has a window of 64 MiB.
_DEFAULT_MAX_WINDOW_BYTES = 34 * 2**20
_LZMA_OVERHEAD_BYTES = 2**20
# The headers in which a stream declares its window end within this many bytes.
_MAX_HEADER_BYTES = 2048
# lzma and zstd have no exception class for a window over the limit, so only their messages show it.
_WINDOW_MESSAGES = ("Memory usage limit", "too much memory")
_REPLAY_BUFFER_BYTES = 4 * CHECK_CHUNK_BYTES


class WindowTooLarge(Unchecked):
    """The data was compressed with a window that needs more memory than the caller allows."""

    def __init__(self) -> None:
        super().__init__("inflating it would take too much memory")


def compression_of(head: bytes, among: Iterable[str] = JOBLIB_COMPRESSIONS) -> str | None:
    """Return the compression whose signature starts `head`, if it is one of `among`."""
    return next((name for name in among if re.match(_SIGNATURES.get(name, b"(?!)"), head, re.DOTALL)), None)


def decompress(
    chunks: Iterable[bytes],
    compression: str,
    *,
    max_window: int = _DEFAULT_MAX_WINDOW_BYTES,
    chunk_size: int = CHUNK_BYTES,
    may_follow: Literal["nothing", "streams", "anything"] = "streams",
) -> Iterator[bytes]:
    """Yield the content of `chunks`, at most `chunk_size` bytes at a time.

    A step that makes no output yields an empty chunk, so that the caller can bound the work. Raises
    FormatError if the data is damaged or cut short. A stream whose window is over `max_window` is still read
    while its output is small, and then raises WindowTooLarge.

    `may_follow` says what may come after the first stream: nothing; more streams and zero padding; or those
    and then any other bytes, which are ignored.
    """
    source = filter(None, chunks)
    data = _with_whole_header(b"", source)
    # The first chunk is small, so that damage further on does not hide how the content starts.
    size = HEAD_BYTES
    output_left: int | None = None
    while True:
        decoder = _Decoder(compression, max_window)
        try:
            first = decoder.decode(data, size)
        except WindowTooLarge:
            if output_left is None:
                output_left = min(max_window, MAX_OUTPUT_BYTES_WITH_ANY_WINDOW)
            decoder = _Decoder(compression, None)
            first = decoder.decode(data, size)
        size = chunk_size
        for chunk in chain([first], decoder.decode_rest(source, size)):
            if output_left is not None and (output_left := output_left - len(chunk)) < 0:
                raise WindowTooLarge
            yield chunk

        data = decoder.unused_data
        if may_follow == "nothing" and (data or next(source, b"")):
            raise FormatError("too-long", f"has more bytes after the end of its {compression} stream")
        while not (data := data.lstrip(b"\0")):
            if not (data := next(source, b"")):
                return
            yield b""
        data = _with_whole_header(data, source)
        if may_follow == "anything" and not compression_of(data, [compression]):
            return


def _with_whole_header(data: bytes, source: Iterator[bytes]) -> bytes:
    while len(data) < _MAX_HEADER_BYTES and (more := next(source, b"")):
        data += more
    return data


class _Decoder:
    """Decodes one stream with its library's decompressor object, and translates that library's errors."""

    def __init__(self, compression: str, max_window: int | None) -> None:
        self._compression = compression
        self._decompressor, self._error = _new_decompressor(compression, max_window)

    @property
    def unused_data(self) -> bytes:
        """The input that came after the end of the stream."""
        return self._decompressor.unused_data or b""

    def decode(self, data: bytes, size: int) -> bytes:
        try:
            chunk: bytes = self._decompressor.decompress(data, size)
        except MemoryError:
            raise WindowTooLarge from None
        except self._error as error:
            if any(message in str(error) for message in _WINDOW_MESSAGES):
                raise WindowTooLarge from None
            raise damaged(f"its {self._compression} stream cannot be inflated ({error})") from None
        return chunk

    def decode_rest(self, source: Iterator[bytes], size: int) -> Iterator[bytes]:
        decompressor = self._decompressor
        while not decompressor.eof:
            # zlib hands back the input that it has not used. The others keep it, and say when they need more.
            data, is_exhausted = getattr(decompressor, "unconsumed_tail", b""), False
            if not data and getattr(decompressor, "needs_input", True):
                is_exhausted = not (data := next(source, b""))
            chunk = self.decode(data, size)
            if is_exhausted and not chunk and not decompressor.eof:
                raise cut_short(f"its {self._compression} stream has no end")
            yield chunk


def _new_decompressor(compression: str, max_window: int | None) -> tuple[Any, type[Exception]]:
    """Return a library's decompressor object, and the exception that it raises for bad data."""
    if compression in _ZLIB_WBITS:
        from zlib_ng import zlib_ng

        return zlib_ng.decompressobj(_ZLIB_WBITS[compression]), cast(type[Exception], zlib_ng.error)
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if compression == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor(), RuntimeError
    if compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        option = zstd.DecompressionParameter.window_log_max
        bits = max_window.bit_length() - 1 if max_window else option.bounds()[1]
        return zstd.ZstdDecompressor(options={option: bits}), zstd.ZstdError
    import lzma

    # FORMAT_AUTO refuses unusual window sizes, which keeps other data from passing for LZMA. A zip names its
    # method, and may use any size.
    container = lzma.FORMAT_ALONE if compression == "zip-lzma" else lzma.FORMAT_AUTO
    return lzma.LZMADecompressor(container, max_window and max_window + _LZMA_OVERHEAD_BYTES), lzma.LZMAError


class ChunkStream:
    """Reads chunks as a file that only moves forward. A chunk that is read whole is not copied."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._buffer = io.BytesIO()
        self._position = 0

    def read1(self, size: int = CHUNK_BYTES, /) -> bytes:
        """Return up to `size` bytes, all from one chunk."""
        if not (data := self._buffer.read(size)):
            self._buffer = io.BytesIO(next(self._chunks, b""))
            data = self._buffer.read(size)
        self._position += len(data)
        return data

    def read(self, size: int, /) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        pieces = []
        while size > 0 and (piece := self.read1(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def peek(self, size: int) -> bytes:
        data = self.read(size)
        self._buffer = io.BytesIO(data + self._buffer.read())
        self._position -= len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, /) -> int:
        if position < self._position:
            raise damaged("a header points backwards")
        while self._position < position and self.read1(min(CHUNK_BYTES, position - self._position)):
            pass
        return self._position

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read1, b"")


def open_decompressed(
    file: BinaryIO, compression: str, budget: ReadBudget, *, one_stream: bool = False
) -> BinaryIO:
    """Return the content of `file` as a seekable file, whose reads raise what `decompress` raises."""

    def chunks() -> Iterator[bytes]:
        file.seek(0)
        if compression == "zfile":
            # Python 2 padded the length with one more space.
            file.seek(_ZFILE_HEADER_BYTES + file.read(_ZFILE_HEADER_BYTES + 1).endswith(b" "))
        yield from decompress(
            iter(lambda: file.read(CHECK_CHUNK_BYTES), b""),
            compression,
            chunk_size=CHECK_CHUNK_BYTES,
            may_follow="nothing" if one_stream else "streams",
        )

    return open_seekable(chunks, budget)


def decompressed_head(file: BinaryIO, compression: str, budget: ReadBudget) -> bytes | None:
    """Return the start of the content, or None if the file only happens to start with the signature."""
    try:
        return open_decompressed(file, compression, budget).read(HEAD_BYTES)
    except FormatError:
        return None


def open_seekable(
    chunks: Callable[[], Iterator[bytes]], budget: ReadBudget, size: int | None = None
) -> BinaryIO:
    """Return a seekable file over `chunks()`. A long seek backwards calls that again, at `budget`'s cost."""
    return io.BufferedReader(_ReplayedFile(chunks, budget, size), HEAD_BYTES)


class _ReplayedFile(io.RawIOBase):
    def __init__(self, chunks: Callable[[], Iterator[bytes]], budget: ReadBudget, size: int | None) -> None:
        self._restart, self._budget, self._size = chunks, budget, size
        self._chunks = chunks()
        # The latest bytes, and the offset at which they end. A short seek backwards needs no replay.
        self._buffer, self._end = bytearray(), 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            while self._size is None:
                self._advance()
            offset += self._size
        self._position = max(0, offset + (self._position if whence == io.SEEK_CUR else 0))
        return self._position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        if self._position < self._end - len(self._buffer):
            self._chunks, self._buffer, self._end = self._restart(), bytearray(), 0
        while self._size is None or self._position < self._size:
            if self._position < self._end:
                target, start = memoryview(buffer), len(self._buffer) - (self._end - self._position)
                data = self._buffer[start : start + len(target)]
                target[: len(data)] = data
                self._position += len(data)
                return len(data)
            self._advance()
        return 0

    def _advance(self) -> None:
        if (chunk := next(self._chunks, None)) is None:
            self._size = self._end
            return
        # An empty chunk has a cost too, so that input that decodes to nothing cannot run without end.
        self._budget.inflate(len(chunk) or CHECK_CHUNK_BYTES)
        del self._buffer[:-_REPLAY_BUFFER_BYTES]
        self._buffer += chunk
        self._end += len(chunk)
