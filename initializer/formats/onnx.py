"""ONNX: one protobuf message, whose tensors may keep their data in other files."""

import contextlib
import re
from collections.abc import Iterator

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
_INPUT, _OUTPUT = 11, 12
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
_STEPS_PER_NAME = 100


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


def tensor_names(path: str, size: int, open: Open) -> tuple[list[str], list[str]] | None:
    """Return the names of the graph's inputs and of its outputs, or None if they cannot be read."""
    names: dict[int, list[str]] = {_INPUT: [], _OUTPUT: []}
    with contextlib.suppress(OSError, FormatError, Unchecked), open(path) as file:
        reader = Reader(path, size, file)
        for graph_end in (end for number, end in protobuf.messages(reader, size) if number == _GRAPH):
            for number, end in protobuf.messages(reader, graph_end):
                if number in names:
                    reader.budget.step(_STEPS_PER_NAME)
                    names[number] += protobuf.texts(reader, end, 1)
        return (names[_INPUT], names[_OUTPUT]) if names[_OUTPUT] else None
    return None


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
