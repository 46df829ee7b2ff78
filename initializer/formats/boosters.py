"""Gradient-boosted trees: XGBoost, LightGBM and CatBoost.

XGBoost saves JSON, UBJSON or, before its release 2, a binary form. LightGBM saves text whose header gives
each tree's size in bytes, so a change of line ends breaks it. CatBoost's header states its length.
"""

import json
import re

from initializer.formats import json_text
from initializer.formats.kinds import LEGACY_XGBOOST
from initializer.formats.reading import (
    FormatError,
    Reader,
    Unchecked,
    WrongFormat,
    cut_short,
    damaged,
    refuse_byte_order_mark,
)

_MAX_LIGHTGBM_HEADER_BYTES = 8 * 2**20
_LIGHTGBM_TAIL_BYTES = 64 * 1024
_FIRST_TREE = re.compile(rb"^(?:Tree=|end of trees)", re.MULTILINE)

# The width in bytes of each of UBJSON's fixed types.
_INTEGERS = {b"i": 1, b"U": 1, b"I": 2, b"l": 4, b"L": 8}
_WIDTHS = _INTEGERS | {b"d": 4, b"D": 8, b"C": 1, b"Z": 0, b"T": 0, b"F": 0, b"N": 0}
_MAX_UBJSON_DEPTH = 64
# The sizes of the records in XGBoost's binary form.
_LEARNER_BYTES, _FOREST_BYTES, _TREE_BYTES, _NODE_BYTES = 136, 160, 148, 36
# Where the learner's record says whether attributes follow the trees.
_ATTRIBUTES_FLAG = 12


def read_xgboost(reader: Reader) -> None:
    """Check that the booster reaches its end. XGBoost ignores whatever follows it, in each form."""
    if re.match(rb'\s*\{\s*(?:["}]|$)', reader.head):
        booster = json_text.parse(reader, may_continue=True)
        if booster is not None and "learner" not in booster and "Model" not in booster:
            raise WrongFormat
    elif re.match(rb"\{[iUIlL]", reader.head):
        _skip_ubjson_value(reader, reader.take(1), 0)
    elif re.match(LEGACY_XGBOOST, reader.head, re.DOTALL):
        _skip_binary_form(reader)
    else:
        refuse_byte_order_mark(reader.head)
        json_text.refuse_comment(reader.head)
        raise WrongFormat


def _ubjson_length(reader: Reader, marker: bytes) -> int:
    if marker not in _INTEGERS:
        raise damaged(f"it is not valid UBJSON at byte {reader.position - 1}")
    return reader.number(_INTEGERS[marker], "big")


def _skip_ubjson_value(reader: Reader, marker: bytes, depth: int) -> None:
    reader.budget.step(3)
    if depth > _MAX_UBJSON_DEPTH:
        raise Unchecked("it is nested too deeply")
    if marker in _WIDTHS:
        reader.skip(_WIDTHS[marker])
    elif marker in (b"S", b"H"):
        reader.skip(_ubjson_length(reader, reader.take(1)))
    elif marker == b"{":
        while (marker := reader.take(1)) != b"}":
            reader.skip(_ubjson_length(reader, marker))
            _skip_ubjson_value(reader, reader.take(1), depth + 1)
    elif marker == b"[":
        _skip_ubjson_array(reader, depth + 1)
    else:
        raise damaged(f"it is not valid UBJSON at byte {reader.position - 1}")


def _skip_ubjson_array(reader: Reader, depth: int) -> None:
    marker = reader.take(1)
    if marker == b"$":
        item, count_marker = reader.take(1), reader.take(1)
        if item not in _WIDTHS or count_marker != b"#":
            raise damaged(f"it is not valid UBJSON at byte {reader.position - 2}")
        reader.skip(_WIDTHS[item] * _ubjson_length(reader, reader.take(1)))
    elif marker == b"#":
        for _ in range(_ubjson_length(reader, reader.take(1))):
            _skip_ubjson_value(reader, reader.take(1), depth)
    else:
        while marker != b"]":
            _skip_ubjson_value(reader, marker, depth)
            marker = reader.take(1)


def _skip_binary_form(reader: Reader) -> None:
    reader.skip(_ATTRIBUTES_FLAG + 4 * reader.head.startswith(b"binf"))
    has_attributes = reader.number(4)
    reader.skip(_LEARNER_BYTES - _ATTRIBUTES_FLAG - 4)
    reader.skip(reader.number(8))
    booster = reader.take(min(reader.number(8), len("gblinear")))
    if booster not in (b"gbtree", b"dart"):
        raise Unchecked("it is a linear booster in the old binary form")
    trees = reader.number(4)
    reader.skip(_FOREST_BYTES - 4)
    for _ in range(trees):
        reader.budget.step(2)
        reader.skip(4)
        reader.skip(_TREE_BYTES - 8 + _NODE_BYTES * reader.number(4))
    # Each tree's output group.
    reader.skip(4 * trees)
    if has_attributes and booster == b"gbtree":
        # Pairs of strings.
        for _ in range(2 * reader.number(8)):
            reader.budget.step()
            reader.skip(reader.number(8))


def read_lightgbm(reader: Reader) -> None:
    refuse_byte_order_mark(reader.head)
    if not re.search(rb"^(?:tree\s*$|num_class=)", reader.head, re.MULTILINE):
        raise WrongFormat
    header = _lightgbm_header(reader)
    # Without tree_sizes, LightGBM reads line by line and takes either line end.
    if sizes := re.search(rb"^tree_sizes=([\d ]+)", header, re.MULTILINE):
        _check_lightgbm_trees(reader, header, [int(size[0]) for size in re.finditer(rb"\d{1,18}", sizes[1])])
    _check_lightgbm_end(reader.tail(_LIGHTGBM_TAIL_BYTES).rstrip())


def _check_lightgbm_end(tail: bytes) -> None:
    """Check the training parameters after the trees. LightGBM can do without them, unless one is cut."""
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


def _lightgbm_header(reader: Reader) -> bytes:
    """Return everything before the first tree."""
    text = b""
    for block in reader.blocks(min(reader.size, _MAX_LIGHTGBM_HEADER_BYTES)):
        text += block
        if tree := _FIRST_TREE.search(text, max(0, len(text) - len(block) - 16)):
            return text[: tree.start()]
    if reader.size > _MAX_LIGHTGBM_HEADER_BYTES:
        raise Unchecked("its header is too long")
    raise cut_short("it has no tree")


def _check_lightgbm_trees(reader: Reader, header: bytes, sizes: list[int]) -> None:
    if not sizes:
        return
    # Each tree ends with blank lines, which LightGBM does not need.
    reader.require_size(len(header) + sum(sizes) - 3)
    reader.seek(len(header) + sum(sizes[:-1]))
    if reader.take(min(5, reader.size - reader.position)) == b"Tree=":
        return
    if b"\r\n" in header:
        fix = "convert it with dos2unix, and mark it as binary (`-text`) in .gitattributes."
        raise FormatError(
            "line-endings", "has Windows line ends (CRLF), with which LightGBM cannot find its trees", fix
        )
    raise damaged("its trees are not where tree_sizes says")


def read_catboost(reader: Reader) -> None:
    """Check the length of the trees. The tables for categorical features follow them, and state no length."""
    if not reader.head.startswith(b"CBM1"):
        raise WrongFormat
    reader.skip(4)
    length = reader.number(4)
    reader.skip(reader.number(8) if length == 0xFFFFFFFF else length)
