"""TensorFlow's models: SavedModel and TFLite.

A SavedModel is a protobuf graph, an index of its variables, and the shards that hold them. A TFLite model is
a FlatBuffer, in which everything that an offset points to must lie inside the file.
"""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from initializer.formats import protobuf
from initializer.formats.reading import (
    FileReference,
    FormatError,
    Open,
    Reader,
    Unchecked,
    WrongFormat,
    cut_short,
    damaged,
)

# The parts of TFLite's schema that are checked. Each maps the number of a table's vector field to the width
# of its items, or to the fields of the tables in it.
_Fields = Mapping[int, Any]
_TENSOR: _Fields = {0: 4, 3: 1}
_OPERATOR: _Fields = {1: 4, 2: 4}
_SUBGRAPH: _Fields = {0: _TENSOR, 1: 4, 2: 4, 3: _OPERATOR}
_BUFFER: _Fields = {0: 1}
_MODEL: _Fields = {1: {1: 1}, 2: _SUBGRAPH, 3: 1, 4: _BUFFER}
# A model of over 2 GiB keeps its buffers after the FlatBuffer.
_BUFFER_OFFSET, _BUFFER_SIZE = 1, 2

# The schema's version, or else the first graph and its first field.
_SAVEDMODEL_START = re.compile(rb"\x08\x01|\x12[\x80-\xff]{0,4}[\x00-\x7f]\x0a")
# Protobuf field numbers in SavedModel, MetaGraphDef and the messages inside that.
_META_GRAPH = 2
_META_INFO, _GRAPH, _SAVER, _ASSET = 1, 2, 3, 6
_TAGS = 4
_NODE, _OP, _FILE_NAME = 1, 2, 2
_VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")

# The index of variables is a table in LevelDB's format.
_FOOTER_BYTES = 48
_TABLE_SIGNATURE = bytes.fromhex("57fb808b247547db")
_SHARD_COUNT, _SHARD, _OFFSET, _SIZE = 1, 3, 4, 5
_MAX_SHARDS = 10_000
_MAX_KEY_BYTES = 2**16


def read_tflite(reader: Reader) -> None:
    if reader.head[4:8] != b"TFL3":
        raise WrongFormat
    _check_table(reader, reader.number(4), _MODEL)


def _check_table(reader: Reader, start: int, wanted: _Fields) -> None:
    reader.budget.step(10)
    reader.seek(start)
    reader.seek(start - reader.number(4, signed=True))
    count, size = reader.number(2) // 2 - 2, reader.number(2)
    reader.require_size(start + size)
    offsets = [reader.number(2) for _ in range(min(count, 5))]
    positions = {number: start + offset for number, offset in enumerate(offsets) if offset}
    for number in wanted.keys() & positions.keys():
        _check_vector(reader, positions[number] + _number_at(reader, positions[number], 4), wanted[number])
    if wanted is _BUFFER and {_BUFFER_OFFSET, _BUFFER_SIZE} <= positions.keys():
        reader.require_size(
            sum(_number_at(reader, positions[number], 8) for number in (_BUFFER_OFFSET, _BUFFER_SIZE))
        )


def _check_vector(reader: Reader, start: int, items: int | _Fields) -> None:
    end = start + 4 + _number_at(reader, start, 4) * (items if isinstance(items, int) else 4)
    reader.require_size(end)
    if not isinstance(items, int):
        for position in range(start + 4, end, 4):
            _check_table(reader, position + _number_at(reader, position, 4), items)


def _number_at(reader: Reader, position: int, width: int) -> int:
    reader.seek(position)
    return reader.number(width)


def read_savedmodel(reader: Reader) -> Iterator[FileReference]:
    """Check saved_model.pb, and yield its assets and its index of variables."""
    if not _SAVEDMODEL_START.match(reader.head):
        raise WrongFormat
    graphs = [(reader.position, end) for n, end in protobuf.messages(reader, reader.size) if n == _META_GRAPH]
    if not graphs:
        raise cut_short("it has no graph")
    start, end = graphs[0]
    reader.seek(start)
    has_saver = has_variables = False
    for number, field_end in protobuf.messages(reader, end):
        has_saver = has_saver or number == _SAVER
        if number == _GRAPH:
            has_variables = _has_variables(reader, field_end)
        elif number == _ASSET:
            names = protobuf.texts(reader, field_end, _FILE_NAME)
            yield from (FileReference(f"assets/{name}", severity="warning") for name in names)
    # With no index TensorFlow Serving restores nothing, and then fails each request that needs a variable.
    if has_saver:
        code = "missing-file" if has_variables else None
        yield FileReference("variables/variables.index", "variables-index", code_if_missing=code)


def graph_tags(path: str, size: int, open: Open) -> list[set[str]]:
    """Return the tags of each graph in saved_model.pb, or nothing if they cannot be read."""
    with contextlib.suppress(OSError, FormatError, Unchecked), open(path) as file:
        reader = Reader(path, size, file)
        return [_tags(reader, end) for n, end in protobuf.messages(reader, size) if n == _META_GRAPH]
    return []


def _tags(reader: Reader, end: int) -> set[str]:
    infos = (info_end for number, info_end in protobuf.messages(reader, end) if number == _META_INFO)
    return {tag for info_end in infos for tag in protobuf.texts(reader, info_end, _TAGS)}


def _has_variables(reader: Reader, end: int) -> bool:
    for number, node_end in protobuf.messages(reader, end):
        if number == _NODE and protobuf.may_hold(reader, node_end, b"Var"):
            ops = protobuf.texts(reader, node_end, _OP)
            if any(op in _VARIABLE_OPS for op in ops):
                return True
    return False


def read_variables_index(reader: Reader) -> Iterator[FileReference]:
    """Yield each shard, with the size that its last variable needs."""
    if reader.size < _FOOTER_BYTES or reader.tail(8) != _TABLE_SIGNATURE:
        raise FormatError("truncated", "does not end as an index of variables does")
    count = 0
    ends: dict[int, int] = {}
    for key, end in _index_entries(reader):
        numbers = {field.number: field.value for field in protobuf.fields(reader, end) if not field.has_bytes}
        if not key:
            count = numbers.get(_SHARD_COUNT, 0)
        elif numbers.get(_SIZE):
            shard = numbers.get(_SHARD, 0)
            ends[shard] = max(ends.get(shard, 0), numbers.get(_OFFSET, 0) + numbers[_SIZE])
            if len(ends) > _MAX_SHARDS:
                raise Unchecked("it names too many files")
    stem = posixpath.basename(reader.path).removesuffix(".index")
    for number, size in sorted(ends.items()):
        yield FileReference(f"{stem}.data-{number:05}-of-{count:05}", None, size, "missing-shard")


def _index_entries(reader: Reader) -> Iterator[tuple[bytes, int]]:
    """Yield each key and the offset at which its value ends, with the reader at the value's first byte."""
    reader.seek(reader.size - _FOOTER_BYTES)
    _, _, *index = (protobuf.varint(reader) for _ in range(4))
    blocks = [(protobuf.varint(reader), protobuf.varint(reader)) for _ in _block_entries(reader, *index)]
    for start, size in blocks:
        yield from _block_entries(reader, start, size)


def _block_entries(reader: Reader, start: int, size: int) -> Iterator[tuple[bytes, int]]:
    reader.budget.step()
    reader.seek(start + size - 4)
    restarts, compression = reader.number(4), reader.number(1)
    if compression:
        raise Unchecked("it is compressed")
    end, key = start + size - 4 * (restarts + 1), b""
    reader.seek(start)
    while reader.position < end:
        reader.budget.step(4)
        shared, own, length = (protobuf.varint(reader) for _ in range(3))
        if shared > len(key) or shared + own > _MAX_KEY_BYTES:
            raise damaged("a key in it cannot be read")
        key = key[:shared] + reader.take(own)
        after = reader.position + length
        yield key, after
        reader.seek(after)
