"""The rules for weight files and PEFT adapters that all loaders of Hugging Face directories share."""

import re
from functools import partial

from initializer.core.manifest import Finding
from initializer.core.paths import join
from initializer.layout.arrange import lift
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, outermost
from initializer.layout.report import LoadReport, check_server, report_broken_reference, report_missing
from initializer.layout.weights import KEEP_WEIGHTS_FIX, incomplete_series, needs_weights, report_unused_index
from initializer.servers.huggingface.adapters import check_lora
from initializer.servers.huggingface.config import ADAPTER_CONFIG, CONFIG, open_json

SAFETENSORS = "model.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"
# What Trainer saves beside the weights.
TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
# Only these are skipped when they are not opened. A file of another name may be read by the model's code.
_OTHER_WEIGHTS = re.compile(
    r"(?:model|pytorch_model|tf_model|flax_model|rust_model|openvino_model|consolidated)"
    r"(?:[-._][\w.-]*)?\.(?:safetensors|bin|h5|msgpack|ot|onnx|onnx_data|pth|index\.json)"
    r"|.*\.(?:gguf|tflite|nemo)|(?:optimizer|scheduler|scaler|rng_state)[\w.-]*\.(?:pt|pth|bin)"
)
_OTHER_DIRECTORIES = re.compile(
    r"original|(?:tmp-)?checkpoint-\d+|global_step\d+|runs|onnx|openvino|coreml|metal"
)
# In the order that PEFT and vLLM try them. Only vLLM reads the last.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_MAX_UNMAPPED_ADAPTERS = 8


def open_weights(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    if not path.endswith(".index.json"):
        report.opens(path, "safetensors" if path.endswith(".safetensors") else "pytorch")
    elif not report_unused_index(editor, report, path, is_opened=True):
        report.opens(path, "shard-index")


def report_incomplete(report: LoadReport, paths: list[str]) -> bool:
    """Report the shards that are missing from these series, by their names. Return whether any are."""
    errors = list(incomplete_series(paths))
    report.findings += errors
    return bool(errors)


def report_no_weights(editor: LayoutEditor, report: LoadReport, directory: str, wanted: str) -> None:
    names = editor.files_in(directory)
    if editor.is_filtered and not any(name.endswith((".safetensors", "model.bin")) for name in names):
        if needs_weights(editor):
            report.error("no-model", f"the patterns leave no {wanted}", KEEP_WEIGHTS_FIX)
        else:
            fix = "check the allow and ignore patterns, unless only the tokenizer is wanted."
            report.warn("no-model", "the patterns leave no weights", fix)
    elif "training_args.bin" in names and not any(name.endswith(".safetensors") for name in names):
        fix = "wait for the training to end and call save_model, or point the URI at a checkpoint."
        report.error("no-model", f"there is no {wanted} beside Trainer's own files", fix)
    else:
        report_missing(editor, report, directory, wanted)


def ignore_other_weights(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Mark other formats, checkpoints and training state as ignored, unless the loader opened them."""
    for name in editor.files_in(directory):
        if _OTHER_WEIGHTS.fullmatch(name):
            report.ignores(join(directory, name))
    for name in editor.directories_in(directory):
        if _OTHER_DIRECTORIES.fullmatch(name):
            report.ignores(join(directory, name))


def lift_model(editor: LayoutEditor) -> None:
    """Lift a model out of its wrapper directory. Of several directories, one with weights is preferred."""
    if {CONFIG, ADAPTER_CONFIG, "model_index.json", "modules.json"}.isdisjoint(editor.files_in("")):
        configured = set(map(directory_of, editor.named(CONFIG, "params.json")))
        with_weights = {
            directory_of(p) for p in editor.relevant if p.endswith((".safetensors", ".bin", ".index.json"))
        }
        lift(
            editor,
            configured & with_weights or configured or map(directory_of, editor.named(ADAPTER_CONFIG)),
            "models",
        )


def check_adapters(editor: LayoutEditor, report: LoadReport) -> None:
    """Check a tree that holds one adapter or several, and no base model."""
    for directory in outermost(map(directory_of, editor.named(ADAPTER_CONFIG))):
        check_adapter(editor, report, directory)


def check_further_adapters(editor: LayoutEditor, report: LoadReport) -> list[Finding]:
    """Check the adapters in directories of a model that `report` has not opened.

    One that a mapping put there is meant to be loaded. Of any other, only a wrong base is worth a warning.
    """
    paths = (path for path in editor.named(ADAPTER_CONFIG) if "/" in path and path not in report.opened)
    findings = []
    for number, directory in enumerate(outermost(map(directory_of, paths))):
        check = partial(check_adapter, directory=directory)
        if not editor.may_move(directory):
            findings += check_server(editor, check).findings
        elif number < _MAX_UNMAPPED_ADAPTERS and not report.is_ignored(directory):
            findings += (f for f in check_server(editor, check).as_warnings() if f.code == "adapter-mismatch")
    return findings


def check_adapter(editor: LayoutEditor, report: LoadReport, directory: str) -> str | None:
    """Check one adapter, and return the name or path of its base model if it gives one."""
    path = join(directory, ADAPTER_CONFIG)
    if path not in editor.files:
        report_broken_reference(report, directory, path)
    config = open_json(editor, report, path)
    if weights := next(
        (w for name in _ADAPTER_WEIGHTS if (w := join(directory, name)) in editor.files), None
    ):
        open_weights(editor, report, weights)
        check_lora(editor, report, weights, config or {})
    else:
        message = f"{path} has no {_ADAPTER_WEIGHTS[0]} or {_ADAPTER_WEIGHTS[1]} beside it"
        report.error("missing-file", message, "upload all that the adapter's save_pretrained wrote.", path)
    base = (config or {}).get("base_model_name_or_path")
    return base if isinstance(base, str) else None
