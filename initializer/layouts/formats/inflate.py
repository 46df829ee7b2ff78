"""Reads the start of a file in any of joblib's compressions, in bounded memory."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from initializer.layouts.draft import HEAD_SIZE, Draft

_INPUT_BLOCK = 64 * 1024
_OUTPUT_BLOCK = 256 * 1024
# Enough for every xz preset but the last, whose window alone would take most of our memory.
_XZ_MEMORY = 40 * 2**20
# bzip2 gives nothing until it has a whole block of up to 900 kB.
_INPUT_FOR_A_HEAD = 2**20
_ZFILE_HEADER = len("ZF") + 19


class Undecodable(Exception):
    """The stream is damaged, or would need too much memory."""


def blocks(file: BinaryIO, compression: str | None, limit: int) -> Iterator[bytes]:
    """The content, until about `limit` bytes have been read or produced."""
    decoder, errors = _decoder(compression) if compression else (None, ())
    if compression == "zfile":
        # Python 2 padded the length with one more space.
        file.seek(_ZFILE_HEADER + file.read(_ZFILE_HEADER + 1).endswith(b" "))
    consumed = produced = 0
    while max(consumed, produced) < limit and not (decoder and decoder.eof):
        data = getattr(decoder, "unconsumed_tail", b"")
        if not data and getattr(decoder, "needs_input", True):
            if not (data := file.read(_INPUT_BLOCK)):
                return
            consumed += len(data)
        try:
            block = decoder.decompress(data, _OUTPUT_BLOCK) if decoder else data
        except errors:
            raise Undecodable from None
        # Counted as at least a byte, so that a decoder that makes no progress cannot hold us.
        produced += len(block) or _INPUT_BLOCK
        if block:
            yield block


def inflated_head(draft: Draft, path: str, compression: str) -> bytes | None:
    with contextlib.suppress(OSError, Undecodable), draft.open(path) as file:
        for block in blocks(file, compression, _INPUT_FOR_A_HEAD):
            return block[:HEAD_SIZE]
    return None


def _decoder(compression: str) -> tuple[Any, tuple[type[Exception], ...]]:
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), (OSError,)
    if compression in ("xz", "lzma"):
        import lzma

        return lzma.LZMADecompressor(memlimit=_XZ_MEMORY), (lzma.LZMAError,)
    if compression == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor(), (RuntimeError,)
    zlib_or_gzip = zlib.MAX_WBITS | 32
    return zlib.decompressobj(zlib_or_gzip), (zlib.error,)
