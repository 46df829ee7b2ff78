"""ONNX in a Triton repository, and GGUF. The models are the samples that their own libraries saved."""

import functools
from collections.abc import Mapping
from pathlib import Path

from tests.layout.formats import libraries
from tests.layout.formats.models import content, written
from tests.mutation.families import Family
from tests.mutation.loaders import Forking


def environment() -> Path:
    return libraries.python().parents[1]


def family(name: str, server: str, function: str, samples: Mapping[str, str]) -> Family:
    files = {path: content(sample) for path, sample in samples.items()}
    load = Forking(environment, "load_exports.py", function)
    return Family(name, server, model=functools.partial(written, name, files), load=load)


SPLIT = ("split-00001-of-00002.gguf", "split-00002-of-00002.gguf")
EXTERNAL = {"model.onnx": "net.onnx", "net.onnx.data": "net.onnx.data"}

FAMILIES = [
    family("onnx", "triton", "onnx", {"m/1/model.onnx": "model.onnx", "m/2/model.onnx": "model.onnx"}),
    family("onnx-external", "triton", "onnx", {f"m/1/{path}": name for path, name in EXTERNAL.items()}),
    family(
        "onnx-directory",
        "triton",
        "onnx",
        {f"m/1/model.onnx/{path}": name for path, name in EXTERNAL.items()},
    ),
    family("gguf", "vllm", "quantised", {"model.gguf": "model.gguf"}),
    family("gguf-split", "vllm", "quantised", {name: name for name in SPLIT}),
]
