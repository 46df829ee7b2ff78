"""Well-known file names and suffixes, and helpers for paths inside a model. "" is the top directory."""

import re
from collections.abc import Collection, Iterable

from initializer.core.log import abbreviate_list
from initializer.core.paths import parents

PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle")
COMPRESSED_PICKLE_SUFFIXES = tuple(
    suffix + compression
    for suffix in (".joblib", ".pkl")
    for compression in (".z", ".gz", ".bz2", ".xz", ".lz4")
)
WEIGHT_SUFFIXES = (
    *PICKLE_SUFFIXES,
    *COMPRESSED_PICKLE_SUFFIXES,
    *(".safetensors", ".bin", ".pt", ".pth", ".pt2", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".mar"),
    *(".pb", ".graphdef", ".h5", ".keras", ".tflite", ".msgpack", ".plan", ".engine"),
    *(".bst", ".ubj", ".cbm", ".skops", ".xgb", ".lgb", ".model", ".npy", ".npz"),
)
SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")
# The default name of a model in a Triton version directory, and the backend that each name implies.
TRITON_FILES = {
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.plan": "tensorrt",
    "model.onnx": "onnxruntime",
    "model.xml": "openvino",
    "model.pt": "pytorch",
    "model.pt2": "pytorch",
    "model.py": "python",
}
# The endings of every name that a rule looks for, so that one pass over a large tree finds them all.
RELEVANT_ENDINGS = (
    *WEIGHT_SUFFIXES,
    *(".json", ".pbtxt", "MLmodel", "model.txt", "model.xml", "model.py", "config.properties"),
)

_CLUTTER = re.compile(r"(?:^|/)(?:__MACOSX/|\.ipynb_checkpoints/|\.DS_Store$|\._[^/]*$)")
_MAX_LISTED_ITEMS = 8


def is_clutter(path: str) -> bool:
    """Whether macOS or Jupyter left this file. Such a file often has a model's own name or suffix."""
    return ("._" in path or "__" in path or "/." in path or path[0] == ".") and bool(_CLUTTER.search(path))


def directory_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def suffix_of(path: str) -> str:
    stem, dot, suffix = name_of(path).rpartition(".")
    return dot + suffix if stem else ""


def depth_of(path: str) -> int:
    return path.count("/") + 1 if path else 0


def is_number(name: str) -> bool:
    """Whether a directory's name is a version number, which servers hold in 64 bits."""
    return name.isascii() and name.isdigit() and len(name) < 19


def outermost(directories: Iterable[str]) -> list[str]:
    """Return the directories that are not inside any of the others."""
    unique = set(directories)
    if "" in unique:
        return [""]
    return sorted(directory for directory in unique if unique.isdisjoint(parents(directory)))


def listed(items: Collection[object]) -> str:
    """Join items for a message, and abbreviate a long list."""
    return abbreviate_list(items, _MAX_LISTED_ITEMS)


def describe_directory(directory: str) -> str:
    return f"{directory}/" if directory else "the top directory"
