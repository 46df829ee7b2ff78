"""safetensors: the length of a JSON header, the header, then tensors that fill the rest of the file."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from initializer.formats.json_text import MAX_PARSED_BYTES
from initializer.formats.reading import FormatError, Open, Reader, Tensor, Unchecked, WrongFormat, damaged

# The limit that the safetensors library sets.
_MAX_HEADER_BYTES = 100_000_000
_MAX_COMPARED_FILES = 200
_MAX_TENSORS = 20_000
_MAX_SAMPLES = 32
_SAMPLE_BYTES = 4096
_TENSOR_END = re.compile(rb'(?<!\\)"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})\s*\]')
_ENTRY = re.compile(rb'[{,]\s*("[^"\\]{1,1000}")\s*:\s*(\{[^{}]{1,500}\})')


def read(reader: Reader) -> None:
    length = int.from_bytes(reader.head[:8], "little")
    if length > _MAX_HEADER_BYTES or reader.head[8:].lstrip()[:1] not in (b"{", b""):
        raise WrongFormat
    start = 8 + length
    reader.require_size(start)
    reader.seek(8)
    if length <= MAX_PARSED_BYTES:
        end = start + _data_length(reader.take(length))
    else:
        ends = (int(number) for window in reader.windows(start) for number in _TENSOR_END.findall(window))
        end = start + max(ends, default=0)
    reader.require_size(end)
    if reader.size > end:
        raise FormatError(
            "too-long", f"has {reader.size} bytes, and its safetensors header accounts for {end}"
        )


def tensors(reader: Reader) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its name. Raise Unchecked at the end unless they account for the whole file."""
    unaccounted = reader.size - (start := 8 + reader.number(8))
    reader.require_size(start)
    try:
        for name, entry in _entries(reader, start):
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                unaccounted -= last - first
                yield name, Tensor(tuple(map(int, entry["shape"])), entry["dtype"].startswith(("F", "BF")))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise damaged("its safetensors header cannot be parsed") from None
    if unaccounted:
        raise Unchecked("some of its tensors could not be read")


def _entries(reader: Reader, end: int) -> Iterator[tuple[str, Any]]:
    if end - reader.position <= MAX_PARSED_BYTES:
        yield from json.loads(reader.take(end - reader.position)).items()
    else:
        for match in reader.matches(_ENTRY, end):
            yield json.loads(match[1]), json.loads(match[2])


def find_conflict(sizes: Mapping[str, int], open: Open) -> tuple[str, str, str] | None:
    """Return two files and the name of a tensor that they hold in one type, with different sizes or values.

    Only the starts of a few shared tensors are compared, since training changes nearly all of them.
    """
    seen: dict[str, _StoredTensor] = {}
    shared: list[tuple[str, _StoredTensor, _StoredTensor]] = []
    with contextlib.suppress(OSError):
        for path in islice(sizes, _MAX_COMPARED_FILES):
            for name, tensor in _tensors(path, sizes[path], open).items():
                first = seen.setdefault(name, tensor) if len(seen) < _MAX_TENSORS else seen.get(name, tensor)
                if first is not tensor and first.type == tensor.type and len(shared) < _MAX_TENSORS:
                    shared.append((name, first, tensor))
        for name, first, second in shared[:: len(shared) // _MAX_SAMPLES + 1]:
            if first.size != second.size or first.sample(open) != second.sample(open):
                return first.path, second.path, name
    return None


class _StoredTensor(NamedTuple):
    path: str
    type: str
    start: int
    size: int

    def sample(self, open: Open) -> bytes:
        with open(self.path) as file:
            file.seek(self.start)
            return file.read(min(self.size, _SAMPLE_BYTES))


def _tensors(path: str, size: int, open: Open) -> dict[str, _StoredTensor]:
    """Return the file's tensors by name, or none if the header is damaged or too long to parse."""
    found = {}
    with contextlib.suppress(FormatError, ValueError, TypeError), open(path) as file:
        reader = Reader(path, size, file)
        if (length := reader.number(8)) <= MAX_PARSED_BYTES:
            reader.require_size(8 + length + _data_length(header := reader.take(length)))
            for name, tensor in json.loads(header).items():
                if name != "__metadata__":
                    first, last = map(int, tensor["data_offsets"])
                    found[name] = _StoredTensor(path, tensor["dtype"], 8 + length + first, last - first)
    return found


def _data_length(header: bytes) -> int:
    """Return how many bytes the tensors take. They must follow one another without a gap."""
    try:
        tensors = json.loads(header.decode())
        tensors.pop("__metadata__", None)
        end = 0
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor["data_offsets"]):
            first, last = map(int, tensor["data_offsets"])
            # A type's name holds its width, as in BF16 and F8_E4M3.
            bits = re.search(r"\d+", tensor["dtype"])
            count = math.prod(map(float, tensor["shape"]))
            if first != end or last < first or (bits and count * int(bits[0]) != 8 * (last - first)):
                raise damaged("the tensors in its header do not fit together")
            end = last
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise damaged("its safetensors header cannot be parsed") from None
    return end
