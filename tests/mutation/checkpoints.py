"""Edits safetensors files and JSON settings, for mutants."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tests.mutation.mutants import Files


class Stored(NamedTuple):
    """A tensor of 32-bit floats."""

    shape: list[int]
    data: bytes

    def resized(self, *shape: int) -> "Stored":
        return Stored(list(shape), self.data.ljust(4 * math.prod(shape), b"\0")[: 4 * math.prod(shape)])


Tensors = dict[str, Stored]


def unpacked(content: bytes) -> Tensors:
    start = 8 + int.from_bytes(content[:8], "little")
    entries = {name: entry for name, entry in json.loads(content[8:start]).items() if name != "__metadata__"}
    return {n: Stored(e["shape"], content[start:][slice(*e["data_offsets"])]) for n, e in entries.items()}


def packed(tensors: Mapping[str, Stored]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + len(tensor.data)
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(tensor.data for tensor in tensors.values())


def with_tensors(
    files: Files, change: Callable[[Tensors], Tensors], path: str = "model.safetensors"
) -> Files:
    return {**files, path: packed(change(unpacked(files[path])))}


def with_json(files: Files, path: str, change: Callable[[dict[str, Any]], object]) -> Files:
    """`change` returns the new value. A model with no such file is left as it is."""
    return {**files, path: json.dumps(change(json.loads(files[path]))).encode()} if path in files else files


def shards_of(files: Files) -> list[str]:
    return sorted(path for path in files if "-of-" in path)


def dropping(files: Files, *paths: str) -> Files:
    return {path: content for path, content in files.items() if path not in paths}
