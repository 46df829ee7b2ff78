"""Checks weights that no known server would open, each as the format that its name promises."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from initializer.core.layout import Finding
from initializer.core.paths import join
from initializer.formats import UNKNOWN, kind_by_name
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import SAVED_MODEL, WEIGHT_SUFFIXES, directory_of, name_of, suffix_of
from initializer.layout.recognition import Recognised
from initializer.layout.report import DAMAGE, LoadReport
from initializer.layout.weights import (
    incomplete_series,
    is_left_out,
    is_unused_index,
    is_wholly_absent,
    report_unused_index,
    series_of,
)

# MERGED: A diffusers pipeline, which loads one set of weights from the directory of each component.

_PIPELINE_INDEX = "model_index.json"
# A variant such as fp16 comes before "json" in an index's name, or did before "index" in older releases.
_SHARD_INDEX = re.compile(r".*\.index(?:\.\w+)?\.json")
_FORMATS = {".safetensors": ("safetensors",), ".bin": ("pytorch",)}
# Pipelines are commonly loaded with these set to None, so their weights may be left behind on purpose.
_OPTIONAL = ("safety_checker", "text_encoder_3", "image_encoder")
_MAX_COMPONENTS = 32
_MAX_FILES = 200


def _check_pipeline(editor: LayoutEditor, directory: str) -> list[Finding]:
    """Errors for each component that has weights and no whole set. Any variant may be the one that loads."""
    try:
        index = editor.json_object(join(directory, _PIPELINE_INDEX)) or {}
    except ValueError:
        return []
    # A checkpoint in one file, beside the components, may be all that the server opens.
    if any(not faults for faults in _faults_by_set(editor, directory)):
        return []
    components = [name for name, kind in index.items() if isinstance(kind, list) and any(kind)]
    findings: list[Finding] = []
    for name in components[:_MAX_COMPONENTS]:
        sets = list(_faults_by_set(editor, join(directory, name)))
        faults = [fault for faults in sets for fault in faults]
        if all(sets) and not (name in _OPTIONAL and all(is_wholly_absent(editor, fault) for fault in faults)):
            findings += (replace(fault, severity="error") for fault in faults)
    return findings


def _faults_by_set(editor: LayoutEditor, directory: str) -> Iterator[list[Finding]]:
    """The damage in each index with its shards, each series that has no index, and each whole file."""
    paths = [join(directory, name) for name in editor.files_in(directory)[:_MAX_FILES]]
    indexed: set[str] = set()
    for path in filter(_SHARD_INDEX.fullmatch, paths):
        if not is_unused_index(editor, path):
            indexed.update(editor.check(path, ("shard-index",)).opened)
            yield _damage(editor, path)
    weights = [path for path in paths if path.endswith(tuple(_FORMATS)) and path not in indexed]
    series = series_of(weights).values()
    for shards in series:
        yield [*incomplete_series(shards), *(fault for path in shards for fault in _damage(editor, path))]
    for path in sorted(set(weights).difference(*series)):
        yield _damage(editor, path)


def _damage(editor: LayoutEditor, path: str) -> list[Finding]:
    formats = _FORMATS.get(path[path.rindex(".") :], ("shard-index",))
    return [f for f in editor.check(path, formats).findings if f.severity == "error" and f.code in DAMAGE]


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


def check_weights(editor: LayoutEditor) -> list[Finding]:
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
        is_partial = finding.code == "missing-shard" and not is_wholly_absent(editor, finding)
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


def has_intact_export(editor: LayoutEditor) -> bool:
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


# MERGED: Checks weights that the model's own code opens, which no server's rules follow.

# Formats that are a pipeline, or that wrap one in code of their own.
_MAY_BE_A_PIPELINE = ("diffusers", "mlflow", "triton")


def find_incomplete_weights(editor: LayoutEditor, found: Recognised, report: LoadReport) -> list[Finding]:
    """What shows that a model which has passed is incomplete all the same."""
    pipelines = [path for path in editor.named(_PIPELINE_INDEX) if not report.is_ignored(path)]
    if len(pipelines) == 1 and found.format in _MAY_BE_A_PIPELINE:
        return _check_pipeline(editor, directory_of(pipelines[0]))
    # A runtime of the user's own, as for MLServer or Triton's Python backend, passes whatever lies beside it.
    if any(path.endswith(WEIGHT_SUFFIXES) for path in report.opened):
        return []
    if not any(path.endswith((".safetensors", ".index.json")) or "-of-" in path for path in editor.notable):
        return []
    return [
        finding
        for finding in check_weights(editor)
        if finding.severity == "error" and not report.is_ignored(path := finding.path or "")
        if finding.code == "missing-shard" or path.endswith(".safetensors")
        # A tokenizer's directory often holds the index or the pointers of weights that are not needed.
        if not is_wholly_absent(editor, finding)
    ]
