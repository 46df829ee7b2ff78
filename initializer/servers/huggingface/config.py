"""A model's config.json, and what it says of the code that the model needs."""

from typing import Any

from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.missing import report_missing
from initializer.layout.report import LoadReport
from initializer.servers.huggingface import own_code

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# Besides model_type, transformers knows a timm model by the second, and vLLM a speculator by the third.
_TELL_THE_TYPE = ("model_type", "pretrained_cfg", "speculators_config")


def open_json(editor: LayoutEditor, report: LoadReport, path: str) -> dict[str, Any] | None:
    """Open a file of settings if it is there. None if it is not, is invalid, or cannot be read."""
    if path not in editor.files:
        return None
    report.opens(path, "json")
    try:
        return editor.json_object(path)
    except ValueError as error:
        report.error(
            "invalid-config", f"{path} is not valid: {error}", "write it with save_pretrained.", path
        )
        return None


def report_no_config(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    if (adapter := join(directory, ADAPTER_CONFIG)) in editor.files:
        base = (open_json(editor, LoadReport(), adapter) or {}).get("base_model_name_or_path")
        message = f"this is an adapter{f' for {base}' if base else ''}, and the server needs a whole model"
        fix = "serve the base model and mount this beside it as an adapter, or merge the two with PEFT."
        report.error("no-config", message, fix, adapter)
    else:
        near = [] if directory or "model_index.json" in editor.files else editor.named(CONFIG, "params.json")
        report_missing(editor, report, directory, CONFIG, near)


def check_config(
    editor: LayoutEditor, report: LoadReport, directory: str, *, imports_model: bool
) -> dict[str, Any] | None:
    """vLLM has its own model classes, so without `imports_model` only the configuration's code is needed."""
    path = join(directory, CONFIG)
    if (config := open_json(editor, report, path)) is None:
        return None
    code = config.get("auto_map")
    code = code if isinstance(code, dict) else {}
    if not any(config.get(key) for key in _TELL_THE_TYPE) and "AutoConfig" not in code:
        # Other libraries have a config.json too, so with no server named it is no fault of the model.
        fault = "invalid-config" if editor.settings.server else "no-config"
        report.error(fault, f"{path} has no model_type", "write it with save_pretrained.", path)
    if code:
        from initializer.servers.huggingface.builtin_types import BUILTIN_TYPES

        # The server imports the class for its task alone, and we do not know the task.
        models = [target for name, target in code.items() if name.startswith("AutoModel")]
        modules = {str(target).rpartition(".")[0] for target in models}
        targets = [code.get("AutoConfig"), *(models[:1] if imports_model and len(modules) == 1 else ())]
        is_needed = str(config.get("model_type")) not in BUILTIN_TYPES
        own_code.follow(editor, report, directory, path, targets, is_needed=is_needed)
    return config
