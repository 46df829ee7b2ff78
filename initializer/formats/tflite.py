"""TFLite: a FlatBuffer, in which everything that an offset points to must lie inside the file."""

from collections.abc import Mapping
from typing import Any

from initializer.formats.reading import OtherKind, Reader

# By a table's field number: the width of a vector's items, or the fields of the tables in a vector.
_Fields = Mapping[int, Any]
_TENSOR: _Fields = {0: 4, 3: 1}
_OPERATOR: _Fields = {1: 4, 2: 4}
_SUBGRAPH: _Fields = {0: _TENSOR, 1: 4, 2: 4, 3: _OPERATOR}
_BUFFER: _Fields = {0: 1}
_MODEL: _Fields = {1: {1: 1}, 2: _SUBGRAPH, 3: 1, 4: _BUFFER}
# A model of over 2 GiB keeps its buffers after the FlatBuffer.
_BUFFER_OFFSET, _BUFFER_SIZE = 1, 2


def read(reader: Reader) -> None:
    if reader.head[4:8] != b"TFL3":
        raise OtherKind
    _check_table(reader, reader.number(4), _MODEL)


def _check_table(reader: Reader, start: int, wanted: _Fields) -> None:
    reader.budget.step(10)
    reader.seek(start)
    reader.seek(start - reader.number(4, signed=True))
    count, size = reader.number(2) // 2 - 2, reader.number(2)
    reader.need(start + size)
    offsets = [reader.number(2) for _ in range(min(count, 5))]
    positions = {number: start + offset for number, offset in enumerate(offsets) if offset}
    for number in wanted.keys() & positions.keys():
        _check_vector(reader, positions[number] + _number_at(reader, positions[number], 4), wanted[number])
    if wanted is _BUFFER and {_BUFFER_OFFSET, _BUFFER_SIZE} <= positions.keys():
        reader.need(
            sum(_number_at(reader, positions[number], 8) for number in (_BUFFER_OFFSET, _BUFFER_SIZE))
        )


def _check_vector(reader: Reader, start: int, items: int | _Fields) -> None:
    end = start + 4 + _number_at(reader, start, 4) * (items if isinstance(items, int) else 4)
    reader.need(end)
    if not isinstance(items, int):
        for position in range(start + 4, end, 4):
            _check_table(reader, position + _number_at(reader, position, 4), items)


def _number_at(reader: Reader, position: int, width: int) -> int:
    reader.seek(position)
    return reader.number(width)
