"""Checks the weights that no server's rules lead to, such as those that a model's own code opens."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from initializer.core.manifest import Finding
from initializer.core.paths import join
from initializer.formats import UNKNOWN, kind_by_name
from initializer.formats.reading import Unchecked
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

_PIPELINE_INDEX = "model_index.json"
# A variant such as fp16 comes before "json" in an index's name, or did before "index" in older releases.
_SHARD_INDEX = re.compile(r".*\.index(?:\.\w+)?\.json")
_COMPONENT_FORMATS = {".safetensors": ("safetensors",), ".bin": ("pytorch",)}
# Pipelines are commonly loaded with these set to None, so their weights may be left behind on purpose.
_OPTIONAL_COMPONENTS = ("safety_checker", "text_encoder_3", "image_encoder")
_PARTIAL = ("missing-shard", "missing-tensor")
_MAX_COMPONENTS = 32
_MAX_COMPONENT_FILES = 200
_MAX_VALIDATED_FILES = 1000
_MAX_EXPORTS = 16
_WEIGHT_ENDINGS = (*WEIGHT_SUFFIXES, ".index.json", "model.json", "model.txt")
_DOCUMENT_ENDINGS = (".json", ".txt", ".md", ".png", ".jpg", ".gif", ".pdf", ".csv", ".ipynb", ".pack")
_MIN_UNKNOWN_MODEL_BYTES = 2**20
# Too many programs use these for files of their own.
_GENERIC_SUFFIXES = (".bin", ".model", ".pb", ".ckpt", ".txt", ".json")
_NETWORK_ENDINGS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".pt2", ".ckpt", ".gguf", ".onnx", ".index.json"),
    *(".pb", ".h5", ".keras", ".tflite", ".msgpack", ".plan", ".engine", ".mar"),
)
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")
_TENSORFLOW_EXPORTS = (".ckpt", ".pb", ".graphdef", ".h5", ".keras", ".tflite", ".onnx")
_SAVED_MODEL_FILES = (*SAVED_MODEL, "fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb")
# The formats that are a diffusers pipeline, or that may wrap one in code of their own.
_PIPELINE_FORMATS = ("diffusers", "mlflow", "triton")


def find_incomplete_weights(editor: LayoutEditor, found: Recognised, report: LoadReport) -> list[Finding]:
    """Return the errors which show that a model is incomplete, although its server's rules found none."""
    pipelines = [path for path in editor.named(_PIPELINE_INDEX) if not report.is_ignored(path)]
    if len(pipelines) == 1 and found.format in _PIPELINE_FORMATS:
        return _check_pipeline(editor, directory_of(pipelines[0]))
    # Weights that a server's rules opened have been validated. A custom runtime, as for MLServer or Triton's
    # Python backend, opens none that we know of.
    if any(path.endswith(WEIGHT_SUFFIXES) for path in report.opened):
        return []
    if not any(path.endswith((".safetensors", ".index.json")) or "-of-" in path for path in editor.relevant):
        return []
    return [
        finding
        for finding in check_weights(editor)
        if finding.severity == "error" and not report.is_ignored(path := finding.path or "")
        if finding.code in _PARTIAL or path.endswith(".safetensors")
        # A tokenizer's directory often holds the index or the pointers of weights that are not needed.
        if not is_wholly_absent(editor, finding)
    ]


def check_weights(editor: LayoutEditor) -> list[Finding]:
    """Validate each weight file as the format that its name implies.

    Damage is an error only if every model in the tree has some. Otherwise it is a warning, since the server
    may open only the intact files.
    """
    paths = [path for path in editor.relevant if path.endswith(_WEIGHT_ENDINGS)]
    # An empty file of no stated format may be a mere placeholder.
    paths = [path for path in paths if editor.files[path] or _formats_by_name(path)]
    if len(editor.files) == 1:
        paths += (path for path, size in editor.files.items() if size and not suffix_of(path))
    # Indexes come first, since validating one covers its shards.
    paths.sort(key=lambda path: not path.endswith(".index.json"))
    report, intact = LoadReport(), list[str]()
    for path in paths[:_MAX_VALIDATED_FILES]:
        if path in report.opened or report_unused_index(editor, report, path):
            continue
        checked = editor.validate(path, _formats_by_name(path))
        report.opened |= dict.fromkeys(checked.opened[1:])
        findings = [f for f in checked.findings if f.code != "wrong-format" or path.endswith(".safetensors")]
        findings += _lost_tensors(editor, path)
        if not any(f.severity == "error" and f.code in DAMAGE for f in findings):
            intact.append(path)
        report.findings += findings
    if len(paths) > _MAX_VALIDATED_FILES:
        report.note(
            "partly-checked", f"the headers of {_MAX_VALIDATED_FILES} of {len(paths)} weight files were read"
        )
    partial = [shards for (_, total, _), shards in series_of(paths).items() if len(shards) < total]
    may_hold_more = len(paths) > _MAX_VALIDATED_FILES or _may_hold_an_unknown_model(editor)
    any_intact = may_hold_more or bool(intact)
    # Beside shards, a tokenizer, a scaler or Trainer's own state is not another model.
    any_whole = may_hold_more or any(map(_is_neural_network, set(intact).difference(*partial)))
    _report_partial_series(editor, report, partial, no_whole_model=not any_whole)

    def is_fatal(finding: Finding) -> bool:
        is_partial = finding.code in _PARTIAL and not is_wholly_absent(editor, finding)
        return finding.code in DAMAGE and not (any_whole if is_partial else any_intact)

    return [
        replace(f, severity="warning") if f.severity == "error" and not is_fatal(f) else f
        for f in report.findings
    ]


def _report_partial_series(
    editor: LayoutEditor, report: LoadReport, partial: list[list[str]], *, no_whole_model: bool
) -> None:
    """Report each incomplete series of shards that no index or earlier error already covers."""
    described = {*report.opened, *(finding.path for finding in report.errors)}
    # A URI may name one shard, and another mapping or another run may bring the rest.
    is_a_part = editor.tree.one_of_several or series_of([editor.tree.name_hint, *editor.tree.foreign])
    for shards in filter(described.isdisjoint, partial):
        for error in incomplete_series(shards):
            if (
                no_whole_model
                and _is_neural_network(shards[0])
                and not is_a_part
                and not is_left_out(editor, error)
            ):
                report.findings.append(error)
            else:
                report.warn("incomplete-shards", error.message, error.fix)


def _is_neural_network(path: str) -> bool:
    return path.endswith(_NETWORK_ENDINGS) and not _TRAINING_STATE.match(name_of(path))


def has_other_weights(editor: LayoutEditor) -> bool:
    """Whether a SavedModel that has no variables/ is beside a whole checkpoint or another export."""
    if any(
        editor.is_directory(join(directory_of(graph), "variables")) for graph in editor.named(*SAVED_MODEL)
    ):
        return False
    indexes = islice((path for path in editor.files if path.endswith(".index")), _MAX_EXPORTS)
    exports = (path for path in editor.relevant if path.endswith(_TENSORFLOW_EXPORTS))
    others = islice((path for path in exports if name_of(path) not in _SAVED_MODEL_FILES), _MAX_EXPORTS)
    return any(not editor.validate(path, ("variables-index",)).findings for path in indexes) or any(
        not editor.validate(path, _formats_by_name(path)).findings for path in others
    )


def has_intact_export(editor: LayoutEditor) -> bool:
    """Whether a transformers directory has an intact ONNX or GGUF export, which may be all that is used."""
    exports = [path for path in editor.relevant if path.endswith((".onnx", ".gguf"))][:_MAX_EXPORTS]
    return "config.json" in editor.files and any(
        not editor.validate(path, _formats_by_name(path)).findings for path in exports
    )


def _may_hold_an_unknown_model(editor: LayoutEditor) -> bool:
    known = (*_WEIGHT_ENDINGS, *_DOCUMENT_ENDINGS)
    others = (size for path, size in editor.files.items() if not path.endswith(known))
    return any(size > _MIN_UNKNOWN_MODEL_BYTES for size in others)


def _formats_by_name(path: str) -> tuple[str, ...]:
    """Return the format that a file's name implies, or nothing if it implies none."""
    kind = kind_by_name(path)
    is_generic = path.endswith(_GENERIC_SUFFIXES) and kind not in ("shard-index", "savedmodel", "pytorch")
    return () if kind == UNKNOWN or is_generic else (kind,)


def _check_pipeline(editor: LayoutEditor, directory: str) -> list[Finding]:
    """Return the errors in each component of a diffusers pipeline that has weights, but no intact set.

    One intact set is enough, since any variant may be the one that is loaded.
    """
    try:
        index = editor.json_object(join(directory, _PIPELINE_INDEX)) or {}
    except ValueError:
        return []
    # A checkpoint in one file, beside the components, may be all that the server opens.
    if any(not errors for errors in _damage_by_set(editor, directory)):
        return []
    components = [name for name, kind in index.items() if isinstance(kind, list) and any(kind)]
    findings: list[Finding] = []
    for name in components[:_MAX_COMPONENTS]:
        sets = list(_damage_by_set(editor, join(directory, name)))
        errors = [error for errors in sets for error in errors]
        if all(sets) and not (
            name in _OPTIONAL_COMPONENTS and all(is_wholly_absent(editor, error) for error in errors)
        ):
            findings += (replace(error, severity="error") for error in errors)
    return findings


def _damage_by_set(editor: LayoutEditor, directory: str) -> Iterator[list[Finding]]:
    """Yield the damage in each set of weights: an index and its shards, a series with no index, or a file."""
    paths = [join(directory, name) for name in editor.files_in(directory)[:_MAX_COMPONENT_FILES]]
    indexed: set[str] = set()
    for path in filter(_SHARD_INDEX.fullmatch, paths):
        if not is_unused_index(editor, path):
            indexed.update(editor.validate(path, ("shard-index",)).opened)
            yield _damage(editor, path)
    weights = [path for path in paths if path.endswith(tuple(_COMPONENT_FORMATS)) and path not in indexed]
    series = series_of(weights).values()
    for shards in series:
        yield [*incomplete_series(shards), *(error for path in shards for error in _damage(editor, path))]
    for path in sorted(set(weights).difference(*series)):
        yield _damage(editor, path)


def _damage(editor: LayoutEditor, path: str) -> list[Finding]:
    formats = _COMPONENT_FORMATS.get(path[path.rindex(".") :], ("shard-index",))
    damage = [
        f for f in editor.validate(path, formats).findings if f.severity == "error" and f.code in DAMAGE
    ]
    return damage or _lost_tensors(editor, path)


def _lost_tensors(editor: LayoutEditor, path: str) -> list[Finding]:
    """Return the error if this is an index whose shards are all there, and lack tensors that it names."""
    if not _SHARD_INDEX.fullmatch(path):
        return []
    from initializer.layout.checkpoint import check_shards, read_checkpoint

    shards = editor.references(path, "shard-index")
    with contextlib.suppress(Unchecked):
        if all(shard in editor.files for shard in shards) and (checkpoint := read_checkpoint(editor, shards)):
            return [f for f in check_shards(editor, checkpoint, path, {}) if f.severity == "error"]
    return []
