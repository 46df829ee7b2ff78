"""PEFT adapters, which a server loads on top of a base model."""

from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.missing import report_dangling
from initializer.layout.names import directory_of, outermost
from initializer.layout.report import LoadReport
from initializer.servers.huggingface.config import ADAPTER_CONFIG, open_json
from initializer.servers.huggingface.weights import open_weights

# In the order that PEFT and vLLM try them. Only vLLM reads the last.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def check(editor: LayoutEditor, report: LoadReport) -> None:
    """A tree that holds one adapter or several, and no base model."""
    for directory in outermost(map(directory_of, editor.named(ADAPTER_CONFIG))):
        check_directory(editor, report, directory)


def check_other_pairs(editor: LayoutEditor, report: LoadReport) -> None:
    """The adapters that further pairs put inside the server's model directory."""
    directories = (directory_of(path) for path in editor.named(ADAPTER_CONFIG) if not editor.may_move(path))
    for directory in outermost(directories):
        check_directory(editor, report, directory)


def check_directory(editor: LayoutEditor, report: LoadReport, directory: str) -> str | None:
    """Returns the name or path of the base model, if the adapter gives one."""
    path = join(directory, ADAPTER_CONFIG)
    if path not in editor.files:
        report_dangling(report, directory, path)
    config = open_json(editor, report, path)
    if weights := next((w for name in _WEIGHTS if (w := join(directory, name)) in editor.files), None):
        open_weights(editor, report, weights)
    else:
        message = f"{path} has no {_WEIGHTS[0]} or {_WEIGHTS[1]} beside it"
        report.error("missing-file", message, "upload all that the adapter's save_pretrained wrote.", path)
    base = (config or {}).get("base_model_name_or_path")
    return base if isinstance(base, str) else None
