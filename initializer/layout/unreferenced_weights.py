"""Checks weights that no known server would open, each as the format that its name promises."""

import re
from dataclasses import replace
from itertools import islice

from initializer.core.layout import Finding
from initializer.core.paths import join
from initializer.formats import UNKNOWN, kind_by_name
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import SAVED_MODEL, WEIGHT_SUFFIXES, directory_of, name_of, suffix_of
from initializer.layout.report import DAMAGE, LoadReport
from initializer.layout.shards import (
    incomplete_series,
    is_left_behind,
    is_left_out,
    report_unused_index,
    series_of,
)

_MAX_CHECKED = 1000
_MAX_EXPORTS = 16
_ENDINGS = (*WEIGHT_SUFFIXES, ".index.json", "model.json", "model.txt")
_KNOWN_ENDINGS = (
    *_ENDINGS,
    ".json",
    ".txt",
    ".md",
    ".png",
    ".jpg",
    ".gif",
    ".pdf",
    ".csv",
    ".ipynb",
    ".pack",
)
_MIN_MODEL = 2**20
# Too many programs use these for files of their own.
_VAGUE_SUFFIXES = (".bin", ".model", ".pb", ".ckpt", ".txt", ".json")
_NETWORK_ENDINGS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".pt2", ".ckpt", ".gguf", ".onnx", ".index.json"),
    *(".pb", ".h5", ".keras", ".tflite", ".msgpack", ".plan", ".engine", ".mar"),
)
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")
_TENSORFLOW_EXPORTS = (".ckpt", ".pb", ".graphdef", ".h5", ".keras", ".tflite", ".onnx")
_BESIDE_A_GRAPH = (*SAVED_MODEL, "fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb")


def check(editor: LayoutEditor) -> list[Finding]:
    """Damage is an error if every model here has some. Otherwise the server may open only the sound ones."""
    paths = [path for path in editor.notable if path.endswith(_ENDINGS)]
    # An empty file of no stated format may be a mere placeholder.
    paths = [path for path in paths if editor.files[path] or _promised_formats(path)]
    if len(editor.files) == 1:
        paths += (path for path, size in editor.files.items() if size and not suffix_of(path))
    # An index comes first, as it stands for its shards.
    paths.sort(key=lambda path: not path.endswith(".index.json"))
    report, sound = LoadReport(), list[str]()
    for path in paths[:_MAX_CHECKED]:
        if path in report.opened:
            continue
        if report_unused_index(editor, report, path):
            continue
        checked = editor.check(path, _promised_formats(path))
        report.opened |= dict.fromkeys(checked.opened[1:])
        findings = [f for f in checked.findings if f.code != "wrong-format" or path.endswith(".safetensors")]
        if not any(f.severity == "error" and f.code in DAMAGE for f in findings):
            sound.append(path)
        report.findings += findings
    if len(paths) > _MAX_CHECKED:
        report.note("partly-checked", f"the headers of {_MAX_CHECKED} of {len(paths)} weight files were read")
    partial = [shards for (_, total, _), shards in series_of(paths).items() if len(shards) < total]
    may_hold_more = len(paths) > _MAX_CHECKED or _may_hold_an_unknown_model(editor)
    any_sound = may_hold_more or bool(sound)
    # Beside shards, a tokenizer, a scaler or Trainer's own state is not another model.
    any_whole = may_hold_more or any(map(_is_a_network, set(sound).difference(*partial)))
    _report_partial_series(editor, report, partial, is_all=not any_whole)

    def is_fatal(finding: Finding) -> bool:
        is_partial = finding.code == "missing-shard" and not is_left_behind(editor, finding)
        return finding.code in DAMAGE and not (any_whole if is_partial else any_sound)

    return [
        replace(f, severity="warning") if f.severity == "error" and not is_fatal(f) else f
        for f in report.findings
    ]


def _report_partial_series(
    editor: LayoutEditor, report: LoadReport, partial: list[list[str]], *, is_all: bool
) -> None:
    """Report each series that no other file describes. `is_all` says that no whole model lies beside them."""
    described = {*report.opened, *(finding.path for finding in report.errors)}
    # A URI may name one shard, and another pair or another run may bring the rest.
    is_a_part = editor.tree.one_of_several or series_of([editor.tree.name_hint, *editor.tree.foreign])
    for shards in filter(described.isdisjoint, partial):
        for error in incomplete_series(shards):
            if is_all and _is_a_network(shards[0]) and not is_a_part and not is_left_out(editor, error):
                report.findings.append(error)
            else:
                report.warn("incomplete-shards", error.message, error.fix)


def _is_a_network(path: str) -> bool:
    return path.endswith(_NETWORK_ENDINGS) and not _TRAINING_STATE.match(name_of(path))


def has_other_weights(editor: LayoutEditor) -> bool:
    """Whether a SavedModel that has no variables/ lies beside a whole checkpoint or another export."""
    if any(
        editor.is_directory(join(directory_of(graph), "variables")) for graph in editor.named(*SAVED_MODEL)
    ):
        return False
    indexes = islice((path for path in editor.files if path.endswith(".index")), _MAX_EXPORTS)
    exports = (path for path in editor.notable if path.endswith(_TENSORFLOW_EXPORTS))
    others = islice((path for path in exports if name_of(path) not in _BESIDE_A_GRAPH), _MAX_EXPORTS)
    return any(not editor.check(path, ("variables-index",)).findings for path in indexes) or any(
        not editor.check(path, _promised_formats(path)).findings for path in others
    )


def has_sound_export(editor: LayoutEditor) -> bool:
    """Whether a transformers directory carries a whole ONNX or GGUF copy, which may be all that was pulled."""
    exports = [path for path in editor.notable if path.endswith((".onnx", ".gguf"))][:_MAX_EXPORTS]
    return "config.json" in editor.files and any(
        not editor.check(path, _promised_formats(path)).findings for path in exports
    )


def _may_hold_an_unknown_model(editor: LayoutEditor) -> bool:
    others = (size for path, size in editor.files.items() if not path.endswith(_KNOWN_ENDINGS))
    return any(size > _MIN_MODEL for size in others)


def _promised_formats(path: str) -> tuple[str, ...]:
    kind = kind_by_name(path)
    is_vague = path.endswith(_VAGUE_SUFFIXES) and kind not in ("shard-index", "savedmodel", "pytorch")
    return () if kind == UNKNOWN or is_vague else (kind,)
