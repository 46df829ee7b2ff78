"""A SentencePiece model: one protobuf message, which lists the pieces of a vocabulary and then settings."""

import contextlib
import re

from initializer.formats import protobuf
from initializer.formats.reading import FormatError, Open, Reader, Unchecked

_PIECE = 1
# The first piece, which starts with its text.
_START = re.compile(rb"\x0a[\x80-\xff]?[\x00-\x7f]\x0a")
# Llama 3 and others keep a tiktoken vocabulary under the same names: a token in base64, then its rank.
_TIKTOKEN = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")


def read(reader: Reader) -> None:
    if not _TIKTOKEN.match(reader.head):
        _count_pieces(reader)


def piece_count(path: str, size: int, open: Open) -> int | None:
    """Return the size of the vocabulary, or None if the file is no whole SentencePiece model."""
    with contextlib.suppress(OSError, FormatError, Unchecked), open(path) as file:
        return _count_pieces(Reader(path, size, file))
    return None


def _count_pieces(reader: Reader) -> int:
    if not _START.match(reader.head):
        fix = "download the tokenizer again, with credentials if it needs them, and upload that file."
        raise FormatError("damaged", "is not a SentencePiece model", fix)
    return sum(number == _PIECE for number, _ in protobuf.messages(reader, reader.size))
