"""Small models, and a way to put them through the command."""

import functools
import io
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.layout.formats.models import content
from tests.support.command import Exit, Result, manifest, published, run, tree, write_tree
from tests.support.samples import zip_of

PICKLE = pickle.dumps({"weights": [1.0, 2.0]}, 4)
XGBOOST_JSON = content("xgboost.json")
XGBOOST_BINARY = content("xgboost.ubj")
LIGHTGBM = content("lightgbm.txt")
CATBOOST = content("model.cbm")
SKOPS = content("model.skops")
ONNX = content("model.onnx")
GGUF = content("model.gguf")
STATE_DICT = content("state.pt")
TORCHSCRIPT = content("traced.pt")
ARCHIVE = zip_of({"MAR-INF/MANIFEST.json": b'{"model": {"modelName": "m", "modelVersion": "1.0"}}'})
NET = b"import torch\n\nclass Net(torch.nn.Module):\n    pass\n"
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 90868376\n"
MLMODEL = b"flavors:\n  python_function:\n    loader_module: mlflow.sklearn\n    model_path: model.pkl\n"
SAVED_MODEL = {
    path: content(f"saved/{path}")
    for path in ("saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001")
}


def safetensors(tensors: int = 2) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"note": '"data_offsets":[0,999999999999]'}}
    for number in range(tensors):
        header[f"layer.{number}"] = {
            "dtype": "F32",
            "shape": [4],
            "data_offsets": [16 * number, 16 * number + 16],
        }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16 * tensors)


def shard_index(*shards: str, tensors: int = 1) -> bytes:
    weights = {f"layer.{shard}.{number}": shard for shard in shards for number in range(tensors)}
    return json.dumps({"metadata": {"format": "pt"}, "weight_map": weights}, indent=2).encode()


TRANSFORMER = {
    "config.json": b'{"model_type": "bert", "vocab_size": 1}',
    "model.safetensors": safetensors(),
    "vocab.txt": b"a",
}
ADAPTER = {
    "adapter_config.json": b'{"base_model_name_or_path": "org/base"}',
    "adapter_model.safetensors": safetensors(),
}


def under(directory: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {f"{directory}/{path}": data for path, data in files.items()}


def dumped(value: object, **options: Any) -> bytes:
    import joblib

    buffer = io.BytesIO()
    joblib.dump(value, buffer, **options)
    return buffer.getvalue()


@functools.cache
def fitted_tree() -> Any:
    from sklearn.tree import DecisionTreeClassifier

    return DecisionTreeClassifier().fit([[0.0], [1.0]], [0, 1])


@dataclass(frozen=True)
class Delivery:
    result: Result
    dest: Path

    @property
    def files(self) -> dict[str, bytes]:
        self.result.ok()
        return tree(self.dest)

    @property
    def layout(self) -> dict[str, Any]:
        self.result.ok()
        return manifest(self.dest)["layout"]

    def codes(self, severity: str = "warning") -> list[str]:
        return [finding["code"] for finding in self.layout["findings"] if finding["severity"] == severity]

    def refused(self, *phrases: str) -> None:
        self.result.fails(Exit.BAD_LAYOUT, *phrases)
        assert published(self.dest) == {}


def deliver(directory: Path, files: Mapping[str, bytes], *options: str, dest: str = "dest") -> Delivery:
    """From a local directory named `source`."""
    source = write_tree(directory / "source", files)
    return Delivery(run(source, directory / dest, *options), directory / dest)
