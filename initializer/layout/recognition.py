"""Says what a tree of files is, and which servers are worth asking about it."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from initializer.core.paths import join
from initializer.formats import UNKNOWN
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import (
    SAVED_MODEL,
    TRITON_FILES,
    depth_of,
    directory_of,
    is_clutter,
    is_number,
    name_of,
    outermost,
)

TRANSFORMERS_WEIGHTS = (".safetensors", "pytorch_model.bin", ".index.json", "tf_model.h5", "model.msgpack")


class Recognised(NamedTuple):
    format: str
    # A file or a directory; "" is the root.
    path: str


def recognise(editor: LayoutEditor) -> Recognised:
    """The outermost model wins, as models carry other models' files inside them."""
    directories = min(_directory_formats(editor), key=lambda found: depth_of(found.path), default=None)
    if directories and not directories.path:
        return directories
    files = editor.model_files()
    if directories and not (files and depth_of(directory_of(files[0])) < depth_of(directories.path)):
        return directories
    if not files:
        visible = [path for path in editor.files if not is_clutter(path)] if len(editor.files) < 9 else []
        return Recognised(UNKNOWN, visible[0] if len(visible) == 1 else "")
    files = [path for path in files if depth_of(path) == depth_of(files[0])]
    files = [path for path in files if name_of(path).startswith("model.")] or files
    formats = {editor.format_of(path) for path in files}
    return Recognised(formats.pop() if len(formats) == 1 else UNKNOWN, posixpath.commonpath(files))


def is_adapters(editor: LayoutEditor, found: Recognised) -> bool:
    """Whether the tree holds PEFT adapters and no model for them to adapt."""
    has_base = any(join(found.path, name) in editor.files for name in ("config.json", "params.json"))
    return found.format == "huggingface" and not has_base and bool(editor.named("adapter_config.json"))


def _directory_formats(editor: LayoutEditor) -> Iterator[Recognised]:
    """Of two at the same depth, the first is preferred."""
    weighted = {directory_of(path) for path in editor.notable if path.endswith(TRANSFORMERS_WEIGHTS)}
    configured = set(map(directory_of, editor.named("config.json", "params.json")))
    adapters = set(map(directory_of, editor.named("adapter_config.json")))
    # Such a model at the top may carry a Triton export of itself in a directory.
    plain = {
        directory for directory in (weighted & configured) | adapters if not is_number(name_of(directory))
    }
    for format, directories in (
        ("mlflow", [directory_of(path) for path in editor.named("MLmodel")]),
        ("diffusers", [directory_of(path) for path in editor.named("model_index.json")]),
        ("huggingface", plain),
        ("triton", [directory_of(model) for model in triton_models(editor)]),
        ("savedmodel", saved_model_bases(editor)),
        (
            "torchserve",
            [_above(directory_of(p), "model-store") for p in editor.notable if p.endswith(".mar")],
        ),
    ):
        if directories:
            yield Recognised(format, posixpath.commonpath(outermost(directories)))


def triton_models(editor: LayoutEditor) -> list[str]:
    """The directories that hold a config.pbtxt, or a version directory with a file that Triton looks for."""
    directories = [directory_of(path) for path in editor.named("config.pbtxt")]
    graphs = [directory_of(path) for path in editor.named(*SAVED_MODEL, "model.onnx")]
    for path in editor.named(*TRITON_FILES) + [path for path in graphs if name_of(path) in TRITON_FILES]:
        if is_number(name_of(directory_of(path))):
            directories.append(directory_of(directory_of(path)))
    return outermost(directories)


def saved_model_bases(editor: LayoutEditor) -> list[str]:
    """The directories that hold SavedModels as numbered versions, or that are one with no number."""
    directories = (directory_of(path) for path in editor.named(*SAVED_MODEL))
    return outermost(
        directory_of(directory) if is_number(name_of(directory)) else directory for directory in directories
    )


def _above(directory: str, name: str) -> str:
    return directory_of(directory) if name_of(directory) == name else directory
