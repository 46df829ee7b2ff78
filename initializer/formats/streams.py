"""Reads through compression in flat memory."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from initializer.formats.reading import HEAD_SIZE, FormatError, ReadBudget, Unchecked, cut_short, damaged

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_SIZE = 64 * 1024
# Every compression that joblib writes. "zfile" is its own format from before release 0.10.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "bz2": rb"BZh",
    "xz": rb"\xfd7zXZ",
    "lzma": rb"\x5d\x00",
    "lz4": rb"\x04\x22\x4d\x18",
    "zfile": rb"ZF0x",
}
_ZFILE_HEADER = len("ZF") + 19
# An xz window takes memory only as the output fills it. So the last preset, whose window is twice what we
# can spare, is read up to that much output.
_XZ_MEMORY = 34 * 2**20
_KEPT_BEHIND = 4 * BLOCK_SIZE


def compression_of(head: bytes) -> str | None:
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head)), None)


def inflated(file: BinaryIO, compression: str, budget: ReadBudget, *, one_stream: bool = False) -> BinaryIO:
    """The content of `file`. Reading it raises a Fault where the stream is damaged or cut."""
    return seekable(lambda: _inflate(file, compression, one_stream), budget)


def inflated_head(file: BinaryIO, compression: str, budget: ReadBudget) -> bytes | None:
    """None if the file only happens to start with a compression's signature."""
    try:
        return inflated(file, compression, budget).read(HEAD_SIZE)
    except FormatError:
        return None


def seekable(blocks: Callable[[], Iterator[bytes]], budget: ReadBudget, size: int | None = None) -> BinaryIO:
    """A file over content that can only be produced from its start."""
    return io.BufferedReader(_Replayed(blocks, budget, size), HEAD_SIZE)


class _Replayed(io.RawIOBase):
    def __init__(self, blocks: Callable[[], Iterator[bytes]], budget: ReadBudget, size: int | None) -> None:
        self._restart, self._budget, self._size = blocks, budget, size
        self._blocks = blocks()
        # The latest bytes, and the offset at which they end. A short step back needs no replay.
        self._kept, self._end = bytearray(), 0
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
        if self._position < self._end - len(self._kept):
            self._blocks, self._kept, self._end = self._restart(), bytearray(), 0
        while self._size is None or self._position < self._size:
            if self._position < self._end:
                target, start = memoryview(buffer), len(self._kept) - (self._end - self._position)
                data = self._kept[start : start + len(target)]
                target[: len(data)] = data
                self._position += len(data)
                return len(data)
            self._advance()
        return 0

    def _advance(self) -> None:
        if (block := next(self._blocks, None)) is None:
            self._size = self._end
            return
        # An empty block has a cost too, so that a decoder that makes no progress cannot hold us.
        self._budget.inflate(len(block) or BLOCK_SIZE)
        del self._kept[:-_KEPT_BEHIND]
        self._kept += block
        self._end += len(block)


def _inflate(file: BinaryIO, compression: str, one_stream: bool) -> Iterator[bytes]:
    file.seek(0)
    if compression == "zfile":
        # Python 2 padded the length with one more space.
        file.seek(_ZFILE_HEADER + file.read(_ZFILE_HEADER + 1).endswith(b" "))
    decoder, error = _decoder(compression)
    # The first block is small, so that damage further on does not hide how the content starts.
    data, most = b"", HEAD_SIZE
    room: int | None = None
    while True:
        if decoder.eof:
            # Streams may follow one another, with zeros between them.
            if not (data := decoder.unused_data or file.read(BLOCK_SIZE)):
                return
            if one_stream:
                raise FormatError("too-long", f"has more bytes after the end of its {compression} stream")
            data, (decoder, error) = data.lstrip(b"\0"), _decoder(compression)
        exhausted = False
        if not data and getattr(decoder, "needs_input", True):
            exhausted = not (data := file.read(BLOCK_SIZE))
        try:
            block = decoder.decompress(data, most)
        except error as failure:
            if "Memory usage limit" not in str(failure):
                raise damaged(f"its {compression} stream cannot be inflated") from None
            if room is None and most == HEAD_SIZE:
                (decoder, _), room = _decoder(compression, 2 * _XZ_MEMORY), _XZ_MEMORY
                continue
            block, room = b"", -1
        if room is not None and (room := room - len(block)) < 0:
            raise Unchecked("inflating it would take too much memory")
        if exhausted and not block and not decoder.eof:
            raise cut_short(f"its {compression} stream has no end")
        data, most = getattr(decoder, "unconsumed_tail", b""), BLOCK_SIZE
        yield block


def _decoder(compression: str, memory: int = _XZ_MEMORY) -> tuple[Any, type[Exception]]:
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if compression in ("xz", "lzma"):
        import lzma

        return lzma.LZMADecompressor(memlimit=memory), lzma.LZMAError
    if compression == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor(), RuntimeError
    zlib_or_gzip = zlib.MAX_WBITS | 32
    return zlib.decompressobj(zlib_or_gzip), zlib.error
