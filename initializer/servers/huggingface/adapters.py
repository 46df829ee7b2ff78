"""PEFT adapters, which a server loads on top of a base model."""

from initializer.core.paths import join
from initializer.layout.editor import Draft
from initializer.layout.missing import report_dangling
from initializer.layout.names import folder_of, outermost
from initializer.layout.report import Verdict
from initializer.servers.huggingface.config import ADAPTER_CONFIG, open_json
from initializer.servers.huggingface.weights import open_weights

# In the order that PEFT and vLLM try them. Only vLLM reads the last.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def check(draft: Draft, verdict: Verdict) -> None:
    """A tree that holds one adapter or several, and no base model."""
    for folder in outermost(map(folder_of, draft.named(ADAPTER_CONFIG))):
        check_folder(draft, verdict, folder)


def check_other_pairs(draft: Draft, verdict: Verdict) -> None:
    """The adapters that further pairs put inside the server's model folder."""
    folders = (folder_of(path) for path in draft.named(ADAPTER_CONFIG) if not draft.may_move(path))
    for folder in outermost(folders):
        check_folder(draft, verdict, folder)


def check_folder(draft: Draft, verdict: Verdict, folder: str) -> str | None:
    """Returns the name or path of the base model, if the adapter gives one."""
    path = join(folder, ADAPTER_CONFIG)
    if path not in draft.files:
        report_dangling(verdict, folder, path)
    config = open_json(draft, verdict, path)
    if weights := next((w for name in _WEIGHTS if (w := join(folder, name)) in draft.files), None):
        open_weights(draft, verdict, weights)
    else:
        message = f"{path} has no {_WEIGHTS[0]} or {_WEIGHTS[1]} beside it"
        verdict.error("missing-file", message, "upload all that the adapter's save_pretrained wrote.", path)
    base = (config or {}).get("base_model_name_or_path")
    return base if isinstance(base, str) else None
