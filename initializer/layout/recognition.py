"""Says what a tree of files is, and which servers are worth asking about it."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from initializer.core.paths import join
from initializer.formats import UNKNOWN
from initializer.layout.editor import Draft
from initializer.layout.names import (
    SAVED_MODEL,
    TRITON_FILES,
    depth_of,
    folder_of,
    is_clutter,
    is_number,
    name_of,
    outermost,
)

TRANSFORMERS_WEIGHTS = (".safetensors", "pytorch_model.bin", ".index.json", "tf_model.h5", "model.msgpack")

_SERVERS_BY_FORMAT = {
    "pickle": ("mlserver", "seldon-sklearn", "sklearnserver"),
    "xgboost": ("mlserver", "seldon-xgboost", "xgbserver"),
    "lightgbm": ("mlserver", "lgbserver"),
    "pytorch": ("pytorchserver",),
    "torchscript": ("triton",),
    "onnx": ("triton",),
    "tensorrt": ("triton",),
    "triton": ("triton",),
    "savedmodel": ("tfserving",),
    "tflite": ("tfserving",),
    "torchserve": ("torchserve",),
    "mlflow": ("mlflow", "mlserver"),
    "huggingface": ("huggingface", "transformers", "vllm"),
    "catboost": ("mlserver",),
}


class Recognised(NamedTuple):
    format: str
    # A file or a folder; "" is the root.
    path: str


def recognise(draft: Draft) -> Recognised:
    """The outermost model wins, as models carry other models' files inside them."""
    folders = min(_folder_formats(draft), key=lambda found: depth_of(found.path), default=None)
    if folders and not folders.path:
        return folders
    files = draft.model_files()
    if folders and not (files and depth_of(folder_of(files[0])) < depth_of(folders.path)):
        return folders
    if not files:
        visible = [path for path in draft.files if not is_clutter(path)] if len(draft.files) < 9 else []
        return Recognised(UNKNOWN, visible[0] if len(visible) == 1 else "")
    files = [path for path in files if depth_of(path) == depth_of(files[0])]
    files = [path for path in files if name_of(path).startswith("model.")] or files
    formats = {draft.format_of(path) for path in files}
    return Recognised(formats.pop() if len(formats) == 1 else UNKNOWN, posixpath.commonpath(files))


def servers_to_ask(draft: Draft, found: Recognised) -> tuple[str, ...]:
    if found.format != "triton" and draft.named("model-settings.json"):
        return ("mlserver",)
    return () if is_adapters(draft, found) else _SERVERS_BY_FORMAT.get(found.format, ())


def is_adapters(draft: Draft, found: Recognised) -> bool:
    """Whether the tree holds PEFT adapters and no model for them to adapt."""
    has_base = any(join(found.path, name) in draft.files for name in ("config.json", "params.json"))
    return found.format == "huggingface" and not has_base and bool(draft.named("adapter_config.json"))


def _folder_formats(draft: Draft) -> Iterator[Recognised]:
    """Of two at the same depth, the first is preferred."""
    weighted = {folder_of(path) for path in draft.notable if path.endswith(TRANSFORMERS_WEIGHTS)}
    configured = set(map(folder_of, draft.named("config.json", "params.json")))
    adapters = set(map(folder_of, draft.named("adapter_config.json")))
    # Such a model at the top may carry a Triton export of itself in a folder.
    plain = {folder for folder in (weighted & configured) | adapters if not is_number(name_of(folder))}
    for format, folders in (
        ("mlflow", [folder_of(path) for path in draft.named("MLmodel")]),
        ("diffusers", [folder_of(path) for path in draft.named("model_index.json")]),
        ("huggingface", plain),
        ("triton", [folder_of(model) for model in triton_models(draft)]),
        ("savedmodel", saved_model_bases(draft)),
        ("torchserve", [_above(folder_of(p), "model-store") for p in draft.notable if p.endswith(".mar")]),
    ):
        if folders:
            yield Recognised(format, posixpath.commonpath(outermost(folders)))


def triton_models(draft: Draft) -> list[str]:
    """The folders that hold a config.pbtxt, or a version folder with a file that Triton looks for."""
    folders = [folder_of(path) for path in draft.named("config.pbtxt")]
    graphs = [folder_of(path) for path in draft.named(*SAVED_MODEL, "model.onnx")]
    for path in draft.named(*TRITON_FILES) + [path for path in graphs if name_of(path) in TRITON_FILES]:
        if is_number(name_of(folder_of(path))):
            folders.append(folder_of(folder_of(path)))
    return outermost(folders)


def saved_model_bases(draft: Draft) -> list[str]:
    """The folders that hold SavedModels as numbered versions, or that are one with no number."""
    folders = (folder_of(path) for path in draft.named(*SAVED_MODEL))
    return outermost(folder_of(folder) if is_number(name_of(folder)) else folder for folder in folders)


def _above(folder: str, name: str) -> str:
    return folder_of(folder) if name_of(folder) == name else folder
