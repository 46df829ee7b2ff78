"""Walks protobuf's binary encoding in place. The protobuf library would load a whole model into memory."""

from collections.abc import Iterator
from typing import NamedTuple

from initializer.formats.reading import Reader, Unchecked, damaged

_VARINT, _BYTES, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_TEXT_BYTES = 4096


class ProtobufField(NamedTuple):
    number: int
    # An integer's value, or else the offset at which the field's bytes end.
    value: int
    # Whether it is a string or a message. The reader is then at its first byte.
    has_bytes: bool


def varint(reader: Reader) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = reader.take(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise damaged("it holds a number that is too long")


def fields(reader: Reader, end: int) -> Iterator[ProtobufField]:
    """Yield the integers, strings and messages from the reader's position to `end`."""
    groups = 0
    while reader.position < end:
        reader.budget.step(2)
        number, wire_type = divmod(varint(reader) & 0xFFFFFFFF, 8)
        groups += (wire_type == _GROUP_START) - (wire_type == _GROUP_END)
        if not number or wire_type > 5 or groups < 0:
            raise damaged(f"it is not valid protobuf at byte {reader.position - 1}")
        value = varint(reader) if wire_type in (_VARINT, _BYTES) else _FIXED_WIDTHS.get(wire_type, 0)
        after = reader.position + (0 if wire_type == _VARINT else value)
        reader.require_size(after)
        if after > end:
            raise damaged(f"a field overruns its message at byte {reader.position}")
        if wire_type in (_VARINT, _BYTES) and not groups:
            yield ProtobufField(number, after if wire_type == _BYTES else value, wire_type == _BYTES)
        reader.seek(after)
    if groups:
        raise damaged("a protobuf group has no end")


def messages(reader: Reader, end: int) -> Iterator[tuple[int, int]]:
    """Yield the field number and the end offset of each string or message."""
    return ((field.number, field.value) for field in fields(reader, end) if field.has_bytes)


def text(reader: Reader, end: int) -> str:
    if end - reader.position > _MAX_TEXT_BYTES:
        raise Unchecked("it holds a name that is too long")
    return reader.take(end - reader.position).decode(errors="replace")


def texts(reader: Reader, end: int, number: int) -> list[str]:
    """Return the strings in the field with this number."""
    return [text(reader, field_end) for found, field_end in messages(reader, end) if found == number]


def may_hold(reader: Reader, end: int, word: bytes) -> bool:
    """Return False for a short message without `word`. That skips most nodes of a graph without parsing."""
    start = reader.position
    if end - start <= _MAX_TEXT_BYTES and word not in reader.take(end - start):
        return False
    reader.seek(start)
    return True
