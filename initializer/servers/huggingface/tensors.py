"""Holds the weights that a loader opens to their index, to config.json and to the tokenizer."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from initializer.core.manifest import Finding
from initializer.core.paths import join
from initializer.formats.reading import Tensor, Unchecked
from initializer.formats.vocabulary import token_count
from initializer.layout.checkpoint import Checkpoint, check_shards, read_checkpoint
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, name_of
from initializer.layout.report import LoadReport
from initializer.layout.weights import series_of
from initializer.servers.huggingface.architecture import ConfiguredModel
from initializer.servers.huggingface.builtin_types import BUILTIN_TYPES
from initializer.servers.huggingface.config import CONFIG

_FORMATS = (("safetensors",), ("pytorch",), ("shard-index",))
# In the order that a tokenizer prefers them.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_MAX_MISMATCHES = 3
_SAVE_TOGETHER = "upload the config.json and the weights that one call of save_pretrained wrote."
_PACKED_ENDINGS = (".qweight", ".weight_packed", ".weight.absmax")


def check_tensors(
    editor: LayoutEditor, report: LoadReport, directory: str, config: Mapping[str, Any] | None
) -> None:
    """Check the weights that `report` has opened in a directory. `config` is its config.json, if used."""
    opened = tuple(
        path
        for path, formats in report.opened.items()
        if formats in _FORMATS and path in editor.files and directory_of(path) == directory
        if not name_of(path).startswith("adapter_model.")
    )
    if opened:
        key = ("tensors", opened, bool(config))
        report.findings += editor.remembered(key, lambda: _findings(editor, directory, opened, config or {}))


def read_weights(editor: LayoutEditor, opened: tuple[str, ...]) -> Checkpoint | None:
    """Read the headers of these files, or of an index's shards. Return None if any is absent or damaged."""
    paths = editor.references(opened[0], "shard-index") if opened[0].endswith(".json") else opened
    is_whole = all(len(shards) >= total for (_, total, _), shards in series_of(opened).items())
    return (
        read_checkpoint(editor, paths)
        if paths and is_whole and all(p in editor.files for p in paths)
        else None
    )


def _findings(
    editor: LayoutEditor, directory: str, opened: tuple[str, ...], config: Mapping[str, Any]
) -> list[Finding]:
    report = LoadReport()
    try:
        checkpoint = read_weights(editor, opened)
    except Unchecked as limit:
        report.note(
            "partly-checked", f"the tensors of {opened[0]} were not compared: {limit}", path=opened[0]
        )
        return report.findings
    if checkpoint is None:
        return []
    report.findings += check_shards(
        editor, checkpoint, opened[0] if opened[0].endswith(".json") else None, config
    )
    if config and not report.errors:
        model = ConfiguredModel(config, checkpoint.tensors)
        _check_model(editor, report, directory, config, model)
        _check_quantisation(editor, report, directory, config, checkpoint.tensors)
        if not report.errors and model.vocabulary_size:
            _check_vocabulary(editor, report, directory, config, model.vocabulary_size)
    return report.findings


def _is_built_in(config: Mapping[str, Any]) -> bool:
    """Whether transformers has the model's class. Other code may read the same settings in its own way."""
    return str(config.get("model_type")) in BUILTIN_TYPES and not config.get("auto_map")


def _check_model(
    editor: LayoutEditor,
    report: LoadReport,
    directory: str,
    config: Mapping[str, Any],
    model: ConfiguredModel,
) -> None:
    path = join(directory, CONFIG)
    add_finding = report.error if _is_built_in(config) else report.warn
    mismatches = model.mismatches(needs_head=join(directory, "modules.json") not in editor.files)
    if problems := list(islice(mismatches, _MAX_MISMATCHES)):
        add_finding(
            "config-mismatch", f"{path} does not fit the weights: {'; '.join(problems)}", _SAVE_TOGETHER, path
        )
    elif unused := next(model.unused_layers(), None):
        report.warn("config-mismatch", f"{path} leaves weights unused: {unused}", _SAVE_TOGETHER, path)


def _check_quantisation(
    editor: LayoutEditor,
    report: LoadReport,
    directory: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
) -> None:
    """Check that something tells the loader how to unpack quantised weights."""
    nested = (value for value in config.values() if isinstance(value, dict))
    keys = [key for settings in (config, *nested) for key in settings]
    if any("quant" in name or "compression" in name for name in (*keys, *editor.visible_in(directory))):
        return
    if packed := next((name for name in tensors if name.endswith(_PACKED_ENDINGS)), None):
        path = join(directory, CONFIG)
        add_finding = report.error if _is_built_in(config) else report.warn
        message = f"the weights are quantised, as {packed} shows, and {path} has no quantization_config"
        add_finding("config-mismatch", message, _SAVE_TOGETHER, path)


def _check_vocabulary(
    editor: LayoutEditor, report: LoadReport, directory: str, config: Mapping[str, Any], rows: int
) -> None:
    """Check that the embeddings have a row for each ordinary token. Padding gives many of them more."""
    paths = (join(directory, name) for name in _VOCABULARIES)
    if not (path := next((path for path in paths if path in editor.files), None)):
        return
    # A few special tokens at the end of a vocabulary often have no row, and no request holds them.
    if (count := token_count(path, editor.files[path], editor.open) or 0) > rows + rows // 100 + 2:
        # The server may be given a tokenizer from another mapping.
        add_finding = report.error if _is_built_in(config) and not editor.tree.one_of_several else report.warn
        message = f"{path} has {count} tokens, and the weights have embeddings for only {rows}"
        add_finding(
            "tokenizer-mismatch", message, "upload the tokenizer that this model was trained with.", path
        )
