"""LightGBM's text model. Its header gives each tree's size in bytes, so a change of line ends breaks it."""

import json
import re

from initializer.formats.reading import (
    FormatError,
    OtherKind,
    Reader,
    Unchecked,
    cut_short,
    damaged,
    refuse_byte_order_mark,
)

_MAX_HEADER = 8 * 2**20
_TAIL = 64 * 1024
_FIRST_TREE = re.compile(rb"^(?:Tree=|end of trees)", re.MULTILINE)


def with_unix_line_ends(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def read(reader: Reader) -> None:
    refuse_byte_order_mark(reader.head)
    if not re.search(rb"^(?:tree\s*$|num_class=)", reader.head, re.MULTILINE):
        raise OtherKind
    header = _header(reader)
    # Without tree_sizes, LightGBM reads line by line and takes either line end.
    if sizes := re.search(rb"^tree_sizes=([\d ]+)", header, re.MULTILINE):
        _check_trees(reader, header, [int(size[0]) for size in re.finditer(rb"\d{1,18}", sizes[1])])
    _check_end(reader.tail(_TAIL).rstrip())


def _check_end(tail: bytes) -> None:
    """The training parameters follow the trees. LightGBM does without them, but not with half of one."""
    if b"\0" in tail:
        raise damaged("it holds a zero byte")
    if b"\nparameters:" in tail and b"\nend of parameters" not in tail:
        is_fatal = re.fullmatch(rb"\[\w*:?", tail.rpartition(b"\n")[2])
        raise cut_short("its parameters have no end", "error" if is_fatal else "warning")
    _, marker, categories = tail.rpartition(b"\npandas_categorical:")
    if marker and b"\n" not in categories:
        try:
            json.loads(categories)
        except (ValueError, RecursionError):
            raise cut_short("its last line, pandas_categorical, is not whole") from None


def _header(reader: Reader) -> bytes:
    """Everything before the first tree."""
    text = b""
    for block in reader.blocks(min(reader.size, _MAX_HEADER)):
        text += block
        if tree := _FIRST_TREE.search(text, max(0, len(text) - len(block) - 16)):
            return text[: tree.start()]
    if reader.size > _MAX_HEADER:
        raise Unchecked("its header is too long")
    raise cut_short("it has no tree")


def _check_trees(reader: Reader, header: bytes, sizes: list[int]) -> None:
    if not sizes:
        return
    # Each tree ends with blank lines, which LightGBM does not need.
    reader.need(len(header) + sum(sizes) - 3)
    reader.seek(len(header) + sum(sizes[:-1]))
    if reader.take(min(5, reader.size - reader.position)) == b"Tree=":
        return
    if b"\r\n" in header:
        fix = "convert it with dos2unix, and mark it as binary (`-text`) in .gitattributes."
        raise FormatError(
            "line-endings", "has Windows line ends (CRLF), with which LightGBM cannot find its trees", fix
        )
    raise damaged("its trees are not where tree_sizes says")
