"""Any server that calls from_pretrained on DEST, through transformers or sentence-transformers."""

import contextlib
import json
import posixpath
from dataclasses import replace
from functools import partial
from typing import Any

from initializer.core.manifest import Finding
from initializer.core.paths import join
from initializer.formats.reading import Unchecked
from initializer.layout.arrange import rename
from initializer.layout.checkpoint import check_shards, read_checkpoint
from initializer.layout.editor import LayoutEditor
from initializer.layout.mount import path_in_mount
from initializer.layout.names import listed
from initializer.layout.report import DAMAGE, LoadReport, check_server, report_broken_reference
from initializer.layout.weights import is_unused_index, series_of
from initializer.servers.base import Server
from initializer.servers.huggingface import weights
from initializer.servers.huggingface.config import (
    ADAPTER_CONFIG,
    CONFIG,
    check_config,
    check_preprocessors,
    open_json,
    report_no_config,
)
from initializer.servers.huggingface.tensors import check_tensors
from initializer.servers.huggingface.weights import SAFETENSORS, SAFETENSORS_INDEX, open_weights

_MAX_MODULES = 64
_SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# In the order that transformers tries them, unless the configuration's transformers_weights names a file.
_WEIGHTS = (SAFETENSORS, SAFETENSORS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_QUANTISATION_KEYS = ("quant_method", "load_in_4bit", "load_in_8bit")
_MAX_INDEXED_TENSORS = 50_000
_INDEX_END_BYTES = 64 * 1024


class Transformers(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        check_pretrained(editor, report, "")

    def arrange(self, editor: LayoutEditor) -> None:
        weights.lift_model(editor)
        present = [name for name in _WEIGHTS if name in editor.files]
        if len(present) > 1 and is_unused_index(editor, present[0]):
            editor.drop(present[:1], f"the patterns leave out its shards, and it hides {present[1]}")
        make_weights_reachable(editor)


def check_pretrained(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Check a directory that holds a model, a sentence-transformers model or an adapter."""
    names = editor.files_in(directory)
    if ADAPTER_CONFIG in names and CONFIG not in names:
        _check_adapter_and_base(editor, report, directory)
        return
    # sentence-transformers may keep its encoder in a directory, or have none.
    if CONFIG in names or not _has_no_encoder_at_top(editor, directory):
        check_with_preprocessors(editor, report, directory)
    # With PEFT installed, transformers applies an adapter that lies beside the model.
    if ADAPTER_CONFIG in names:
        report.findings += check_server(
            editor, partial(weights.check_adapter, directory=directory)
        ).as_warnings()
    check_sentence_modules(editor, report, directory)


def check_with_preprocessors(editor: LayoutEditor, report: LoadReport, directory: str = "") -> None:
    """Check a model together with its tokenizer and processor."""
    config = check_model(editor, report, directory)
    if join(directory, CONFIG) in editor.files:
        check_preprocessors(editor, report, directory, config or {})
        _check_quantisation_method(report, join(directory, CONFIG), config or {})


def _check_quantisation_method(report: LoadReport, path: str, config: dict[str, Any]) -> None:
    """Check for the key that transformers chooses a quantiser by. vLLM knows some by other keys."""
    settings = config.get("quantization_config")
    if settings and isinstance(settings, dict) and not any(map(settings.get, _QUANTISATION_KEYS)):
        fix = "remove it if the weights are not quantised, or else choose a server for their format."
        report.error("config-mismatch", f"the quantization_config in {path} has no quant_method", fix, path)


def check_model(editor: LayoutEditor, report: LoadReport, directory: str) -> dict[str, Any] | None:
    """Check a model's configuration and weights. Return the configuration if it could be read."""
    if join(directory, CONFIG) not in editor.files:
        report_no_config(editor, report, directory)
        return None
    config = check_config(editor, report, directory, imports_model=True)
    may_skip_others = True
    if isinstance(named := (config or {}).get("transformers_weights"), str):
        if (path := posixpath.normpath(join(directory, named))) in editor.files:
            weights.open_weights(editor, report, path)
        else:
            report_broken_reference(report, join(directory, CONFIG), path)
    else:
        may_skip_others = _open_usual_weights(editor, report, directory)
    check_tensors(editor, report, directory, config)
    if config is not None and may_skip_others:
        weights.ignore_other_weights(editor, report, directory)
    return config


def make_weights_reachable(editor: LayoutEditor, *, may_rename: bool = True) -> None:
    """Let transformers find weights with unusual names: rename a lone file, or index a complete series."""
    names = editor.files_in("")
    config = check_config(editor, LoadReport(), "", imports_model=False)
    if config is None or "transformers_weights" in config or not set(_WEIGHTS).isdisjoint(names):
        return
    others = _nonstandard_weights(names)
    series = series_of(others)
    is_whole = [total for _, total, _ in series] == [len(others)] if series else len(others) == 1
    if is_whole and not series and may_rename:
        rename(editor, others[0], SAFETENSORS if others[0].endswith(".safetensors") else _WEIGHTS[2])
    elif is_whole and others[0].endswith(".safetensors"):
        _write_index(editor, others)


def _nonstandard_weights(names: list[str]) -> list[str]:
    """Return the files that could be the model's weights, when none has a name that transformers tries."""
    names = [name for name in names if not name.startswith(("adapter_model.", "consolidated"))]
    names = [name for name in names if name not in weights.TRAINING_STATE]
    return [n for n in names if n.endswith(".safetensors")] or [n for n in names if n.endswith(".bin")]


def _write_index(editor: LayoutEditor, shards: list[str]) -> None:
    weight_map: dict[str, str] = {}
    for shard in shards:
        try:
            checkpoint = read_checkpoint(editor, [shard])
        except Unchecked:
            return
        if (
            not checkpoint
            or not checkpoint.tensors
            or len(weight_map) + len(checkpoint.tensors) > _MAX_INDEXED_TENSORS
        ):
            return
        weight_map |= dict.fromkeys(checkpoint.tensors, shard)
    # An index would hide that a shard is a copy of another.
    if len(set(weight_map.values())) < len(shards):
        return
    content = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2).encode() + b"\n"
    editor.write({SAFETENSORS_INDEX: content}, "transformers finds these weights only through an index")


def _open_usual_weights(editor: LayoutEditor, report: LoadReport, directory: str) -> bool:
    """Open the weights that transformers would choose. Return whether it is safe to skip all others."""
    names = editor.files_in(directory)
    if (chosen := next((name for name in _WEIGHTS if name in names), None)) is None:
        _report_unfound_weights(editor, report, directory, _nonstandard_weights(names))
        return False
    path = join(directory, chosen)
    weights.open_weights(editor, report, path)
    if chosen.endswith(".json"):
        _check_index_metadata(editor, report, path)
    if chosen.endswith(".json") or (index := f"{path}.index.json") not in editor.files:
        return True
    shards = editor.references(index, "shard-index")
    if not shards or path in shards or not all(shard in editor.files for shard in shards):
        return True
    report.warn(
        "shadowed-weights",
        f"transformers will load {path} and ignore the complete set of shards in {index}, which may be newer",
        "delete the weights that are out of date, or leave them out with STORAGE_IGNORE_PATTERNS.",
        path,
    )
    return False


def _check_index_metadata(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    """Check for the key "metadata", which transformers reads from every index and vLLM does not."""
    size = editor.files[path]
    ends = [editor.read(path, start, _INDEX_END_BYTES) for start in (0, max(0, size - _INDEX_END_BYTES))]
    if all(end is not None and b'"metadata"' not in end for end in ends) and b'"weight_map"' in (
        ends[0] or b""
    ):
        report.error(
            "invalid-config",
            f'{path} has no "metadata", which transformers needs',
            'add "metadata": {} to it.',
            path,
        )


def _report_unfound_weights(
    editor: LayoutEditor, report: LoadReport, directory: str, others: list[str]
) -> None:
    if not others:
        weights.report_no_weights(
            editor, report, directory, "model.safetensors, pytorch_model.bin or index of shards"
        )
    elif weights.report_incomplete(report, [join(directory, name) for name in others]):
        return
    elif editor.settings.server and series_of(others) and editor.head(join(directory, others[0])) is None:
        report.note("no-index", f"an index for {listed(others)} will be written once they have been fetched")
    elif twins := _twin_shards(editor, [join(directory, name) for name in others]):
        report.findings += twins
    else:
        message = (
            f"transformers needs {SAFETENSORS} or an index of shards, and there is only {listed(others)}"
        )
        report.error("no-index", message, "upload all that save_pretrained wrote.")


def _twin_shards(editor: LayoutEditor, paths: list[str]) -> list[Finding]:
    with contextlib.suppress(Unchecked):
        if checkpoint := read_checkpoint(editor, paths):
            return list(check_shards(editor, checkpoint, None, {}))
    return []


def _check_adapter_and_base(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Check an adapter. With PEFT installed, transformers first loads the base model that it names."""
    base = weights.check_adapter(editor, report, directory)
    path = join(directory, ADAPTER_CONFIG)
    if (inside := path_in_mount(editor, base)) and editor.is_directory(inside):
        check_model(editor, report, inside)
    elif inside and editor.settings.server:
        report_broken_reference(report, path, inside[:300])
    elif base:
        message = f"{path} names the base model {base}, which the server must find outside this directory"
        report.note("external-base", message, path=path)
    check_preprocessors(editor, report, directory, {})
    weights.ignore_other_weights(editor, report, directory)


def check_sentence_modules(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Check the steps that a sentence-transformers model lists in modules.json, each in its own directory."""
    if (path := join(directory, "modules.json")) not in editor.files:
        if join(directory, "1_Pooling/config.json") in editor.files:
            message = "there is a 1_Pooling/ and no modules.json, so the model's own pooling will not be used"
            add_finding = report.error if editor.settings.server else report.warn
            add_finding("missing-file", message, "upload all that the model's save method wrote.")
        return
    report.opens(path, "json")
    for name in _SENTENCE_SETTINGS:
        open_json(editor, report, join(directory, name))
    for kind, step in _steps(editor, directory):
        if kind == "Transformer" and step != directory:
            check_with_preprocessors(editor, report, step)
        if kind not in ("Pooling", "Dense", "Normalize"):
            continue
        settings = join(step, "config.json")
        if settings not in editor.files and kind != "Normalize":
            report_broken_reference(report, path, settings)
        config = open_json(editor, report, settings)
        if kind == "Pooling" and "model_type" in (config or {}):
            fix = "upload all that one call of the model's save method wrote."
            report.error(
                "config-mismatch", f"{settings} is a model's {CONFIG}, and not a pooling's", fix, settings
            )
        if kind == "Dense":
            names = (join(step, name) for name in ("model.safetensors", "pytorch_model.bin"))
            if weights := next((name for name in names if name in editor.files), None):
                open_weights(editor, report, weights)
                _check_dense_step(editor, report, weights, settings, config or {})
            else:
                report_broken_reference(report, path, f"weights in {step}")


def _check_dense_step(
    editor: LayoutEditor, report: LoadReport, weights: str, path: str, config: dict[str, Any]
) -> None:
    with contextlib.suppress(Unchecked):
        checkpoint = read_checkpoint(editor, [weights])
        matrix = checkpoint and checkpoint.tensors.get("linear.weight")
        wanted = [config.get("out_features"), config.get("in_features")]
        if matrix and all(isinstance(size, int) for size in wanted) and list(matrix.shape) != wanted:
            message = (
                f"{path} describes a matrix of {wanted}, and {weights} holds one of {list(matrix.shape)}"
            )
            report.error(
                "config-mismatch", message, "upload all that one call of the model's save method wrote.", path
            )


def check_sentence_modules_leniently(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Check those steps for vLLM, which skips a missing or damaged one and then gives other embeddings."""
    for finding in check_server(editor, partial(check_sentence_modules, directory=directory)).findings:
        # vLLM does not need the settings files beside modules.json.
        is_step = finding.path not in [join(directory, name) for name in _SENTENCE_SETTINGS]
        is_fatal = editor.settings.server and is_step and finding.code in DAMAGE
        is_tolerated = finding.severity == "error" and not is_fatal
        report.findings.append(replace(finding, severity="warning") if is_tolerated else finding)


def _has_no_encoder_at_top(editor: LayoutEditor, directory: str) -> bool:
    steps = _steps(editor, directory)
    return bool(steps) and ("Transformer", directory) not in steps


def _steps(editor: LayoutEditor, directory: str) -> list[tuple[str, str]]:
    """Return the class and the directory of each step, or nothing if modules.json is not a list of steps."""
    try:
        modules = json.loads(editor.read_config(join(directory, "modules.json")) or b"[]")[:_MAX_MODULES]
        return [
            (step["type"].rpartition(".")[2], join(directory, step["path"].strip("./"))) for step in modules
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
