"""ONNX: one protobuf message, whose tensors may keep their data in other files."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from initializer.formats import protobuf
from initializer.formats.reading import (
    FileReference,
    FormatError,
    Open,
    Reader,
    Unchecked,
    WrongFormat,
    cut_short,
)

# Protobuf field numbers in ModelProto, GraphProto and TensorProto.
_IR_VERSION, _GRAPH, _OPSET_IMPORT = 1, 7, 8
_INITIALIZER, _INPUT, _OUTPUT, _SPARSE_INITIALIZER = 5, 11, 12, 15
_TENSOR_NAME = 8
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
# By message, the numbers of the fields through which a tensor can be reached.
_PATHS_TO_TENSORS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
# The IR version, then the tag of a field that comes before the graph, or of the graph.
_USUAL_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]")
_MAX_DEPTH = 100
# Each name is kept, so a high cost bounds their memory.
_STEPS_PER_NAME = 20


class Value(NamedTuple):
    """An input or an output, as the graph declares it."""

    # A TensorProto.DataType, or None for a sequence, a map or anything else that is not a tensor.
    element_type: int | None
    # -1 stands for a dimension of any size. Empty for a scalar, and if no shape is declared.
    shape: tuple[int, ...]


class Signature(NamedTuple):
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    # The inputs that have no default value. None if that is not known.
    required: list[str] | None


def read(reader: Reader) -> Iterator[FileReference]:
    if reader.head[4:8] == b"ORTM":
        raise Unchecked("it is in ONNX Runtime's own format")
    try:
        _check_top_level(reader)
    except FormatError:
        # Random bytes, such as an encrypted model, parse as a few fields. They are no damaged ONNX.
        if not _USUAL_START.match(reader.head):
            raise WrongFormat from None
        raise
    reader.seek(0)
    sizes: dict[str, int] = {}
    try:
        for name, end in _external_data(reader, "model", reader.size, 0):
            sizes[name] = max(end, sizes.get(name, 0))
    finally:
        # The files found before a limit was reached are needed all the same.
        yield from (FileReference(name, min_size=size) for name, size in sizes.items())


def signature(path: str, size: int, open: Open) -> Signature | None:
    """Return the graph's inputs and outputs, or None if they cannot be read."""
    values: dict[int, dict[str, Value]] = {_INPUT: {}, _OUTPUT: {}}
    defaults: set[str] = set()
    has_sparse_defaults = False
    with contextlib.suppress(OSError, FormatError, Unchecked), open(path) as file:
        reader = Reader(path, size, file)
        for graph_end in _fields_numbered(reader, size, _GRAPH):
            for number, end in protobuf.messages(reader, graph_end):
                has_sparse_defaults |= number == _SPARSE_INITIALIZER
                if number == _INITIALIZER:
                    reader.budget.step(_STEPS_PER_NAME)
                    # The name comes before the data, which stopping here leaves unread.
                    name_end = next(_fields_numbered(reader, end, _TENSOR_NAME), reader.position)
                    defaults.add(protobuf.text(reader, name_end))
                elif number in values:
                    reader.budget.step(_STEPS_PER_NAME)
                    values[number].update([_value(reader, end)])
        required = None if has_sparse_defaults else [n for n in values[_INPUT] if n not in defaults]
        return Signature(values[_INPUT], values[_OUTPUT], required) if values[_OUTPUT] else None
    return None


def _fields_numbered(reader: Reader, end: int, wanted: int) -> Iterator[int]:
    return (field_end for number, field_end in protobuf.messages(reader, end) if number == wanted)


def _value(reader: Reader, end: int) -> tuple[str, Value]:
    """Read a ValueInfoProto: a name, and a type whose field 1 describes a tensor."""
    name, value = "", Value(0, ())
    for number, field_end in protobuf.messages(reader, end):
        if number == 1:
            name = protobuf.text(reader, field_end)
        elif number == 2:
            for kind, kind_end in protobuf.messages(reader, field_end):
                # Field 6 is a description.
                if kind != 6:
                    value = _tensor_type(reader, kind_end) if kind == 1 else Value(None, ())
    return name, value


def _tensor_type(reader: Reader, end: int) -> Value:
    element_type, shape = 0, []
    for field in protobuf.fields(reader, end):
        if field.number == 1 and not field.has_bytes:
            element_type = field.value
        elif field.number == 2 and field.has_bytes:
            for dimension_end in _fields_numbered(reader, field.value, 1):
                sizes = [size.value for size in protobuf.fields(reader, dimension_end) if size.number == 1]
                # Some exporters write -1, which reads as a huge number, for a dimension of any size.
                shape.append(sizes[0] if sizes and 0 < sizes[0] < 2**63 else -1)
    return Value(element_type, tuple(shape))


def _check_top_level(reader: Reader) -> None:
    present, ir_version = set(), 0
    try:
        for field in protobuf.fields(reader, reader.size):
            if field.has_bytes:
                present.add(field.number)
            elif field.number == _IR_VERSION and ir_version and _GRAPH in present:
                raise FormatError("too-long", "holds a second model")
            elif field.number == _IR_VERSION:
                ir_version = field.value
    except FormatError:
        if {_GRAPH, _OPSET_IMPORT} <= present:
            raise FormatError("too-long", "ends with bytes that are not part of an ONNX model") from None
        raise
    if _GRAPH not in present:
        raise cut_short("it has no graph")
    # Operator sets came with version 3, and are written after the graph.
    if _OPSET_IMPORT not in present and ir_version >= 3:
        raise cut_short("it names no operator set")


def _external_data(reader: Reader, message: str, end: int, depth: int) -> Iterator[tuple[str, int]]:
    """Yield the file of each tensor that is stored outside, and the offset at which it ends there."""
    if depth > _MAX_DEPTH:
        raise Unchecked("its graphs are nested too deeply")
    for number, field_end in protobuf.messages(reader, end):
        inner = _PATHS_TO_TENSORS[message].get(number)
        if inner and protobuf.may_hold(reader, field_end, b"location"):
            if inner == "tensor":
                yield from _tensor_data(reader, field_end)
            else:
                yield from _external_data(reader, inner, field_end, depth + 1)


def _tensor_data(reader: Reader, end: int) -> Iterator[tuple[str, int]]:
    entries, is_external = {}, False
    for field in protobuf.fields(reader, end):
        if field.number == _EXTERNAL_DATA and field.has_bytes:
            pair = {
                number: protobuf.text(reader, to) for number, to in protobuf.messages(reader, field.value)
            }
            entries[pair.get(1)] = pair.get(2, "")
        elif field.number == _DATA_LOCATION:
            is_external = field.value == 1
    if is_external and entries.get("location"):
        extent = (entries.get(key, "") for key in ("offset", "length"))
        yield entries["location"], sum(int(number) for number in extent if number.isdecimal())
