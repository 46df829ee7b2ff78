"""Counts the ordinary tokens in a tokenizer's vocabulary, in each of the files that may hold one."""

import contextlib
import posixpath
import re

from initializer.formats import sentencepiece
from initializer.formats.reading import Open, Reader

_MAX_BYTES = 64 * 2**20
# A token's number, in the map from tokens to numbers. Inside a token, a quote has a backslash before it.
# Added tokens, which may come after that map, have theirs under "id".
_NUMBER = re.compile(rb'(?<!\\)(?<!["_]id)":\s*\d{1,9}\s*[,}]')
# A token's score, in the list that a unigram model has instead.
_SCORE = re.compile(rb'(?<!\\)",\s*-?\d[\d.e-]{0,30}\s*\]')
_VOCABULARY = re.compile(rb'(?<!\\)"vocab"\s*:\s*([\[{])')


def token_count(path: str, size: int, open: Open) -> int | None:
    """Return the size of the vocabulary, without tokens that were added to it, or None if it is not known."""
    name = posixpath.basename(path)
    if size > _MAX_BYTES:
        return None
    if name.endswith(".model"):
        return sentencepiece.piece_count(path, size, open)
    with contextlib.suppress(OSError), open(path) as file:
        reader = Reader(path, size, file)
        if name == "vocab.txt":
            return sum(block.count(b"\n") for block in reader.blocks(size))
        pattern = _NUMBER if name == "vocab.json" else _start_of_vocabulary(reader)
        return sum(len(pattern.findall(block)) for block in reader.blocks(size)) if pattern else None
    return None


def _start_of_vocabulary(reader: Reader) -> re.Pattern[bytes] | None:
    """Move past the added tokens in tokenizer.json to its vocabulary, and return the pattern of an entry."""
    for window in reader.windows(reader.size):
        if match := _VOCABULARY.search(window):
            reader.seek(reader.position - len(window) + match.end())
            return _NUMBER if match[1] == b"{" else _SCORE
    return None
