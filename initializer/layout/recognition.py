"""Recognises the format of the model in a tree, and finds where in the tree it is."""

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

_TRANSFORMERS_WEIGHTS = (".safetensors", "pytorch_model.bin", ".index.json", "tf_model.h5", "model.msgpack")


class Recognised(NamedTuple):
    """A model's format and location."""

    format: str
    # A file or a directory. "" is the top.
    path: str


def recognise(editor: LayoutEditor) -> Recognised:
    """Find the outermost model. Models often carry files in other formats inside them."""
    directory = min(_directory_formats(editor), key=lambda found: depth_of(found.path), default=None)
    if directory and not directory.path:
        return directory
    files = editor.model_files()
    if directory and not (files and depth_of(directory_of(files[0])) < depth_of(directory.path)):
        return directory
    if not files:
        # A lone file in an unknown format is still the model. Only a small tree can be one file and clutter.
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
    """Yield the models that are whole directories. Of two at the same depth, the first is preferred."""
    weighted = {directory_of(path) for path in editor.relevant if path.endswith(_TRANSFORMERS_WEIGHTS)}
    configured = set(map(directory_of, editor.named("config.json", "params.json")))
    adapters = set(map(directory_of, editor.named("adapter_config.json")))
    # A Hugging Face model comes before Triton, as it may carry a Triton export of itself. One inside a
    # numbered directory is a version of a Triton model.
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
            [_parent_if_named(directory_of(p), "model-store") for p in editor.relevant if p.endswith(".mar")],
        ),
    ):
        if directories:
            yield Recognised(format, posixpath.commonpath(outermost(directories)))


def triton_models(editor: LayoutEditor) -> list[str]:
    """Return the directories that hold a config.pbtxt, or a version with a file that Triton looks for."""
    directories = [directory_of(path) for path in editor.named("config.pbtxt")]
    graphs = [directory_of(path) for path in editor.named(*SAVED_MODEL, "model.onnx")]
    for path in editor.named(*TRITON_FILES) + [path for path in graphs if name_of(path) in TRITON_FILES]:
        if is_number(name_of(directory_of(path))):
            directories.append(directory_of(directory_of(path)))
    return outermost(directories)


def saved_model_bases(editor: LayoutEditor) -> list[str]:
    """Return the directories that hold SavedModels as numbered versions, or that are an unnumbered one."""
    directories = (directory_of(path) for path in editor.named(*SAVED_MODEL))
    return outermost(
        directory_of(directory) if is_number(name_of(directory)) else directory for directory in directories
    )


def _parent_if_named(directory: str, name: str) -> str:
    return directory_of(directory) if name_of(directory) == name else directory
