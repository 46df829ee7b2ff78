"""Checks weights that no known server would open, each as the format that its name promises."""

from dataclasses import replace

from initializer.core.layout import Finding
from initializer.layouts.draft import Draft
from initializer.layouts.formats import UNKNOWN, kind_by_name
from initializer.layouts.judging import DAMAGE
from initializer.layouts.names import WEIGHT_SUFFIXES, suffix_of
from initializer.layouts.shards import incomplete_series, report_unused_index
from initializer.layouts.verdict import Verdict

_MOST_CHECKED = 1000
_MOST_EXPORTS = 16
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
_LEAST_MODEL = 2**20
# Too many programs use these for files of their own.
_VAGUE_SUFFIXES = (".bin", ".model", ".pb", ".ckpt", ".txt", ".json")


def check(draft: Draft) -> list[Finding]:
    """Damage is an error if every model here has some. Otherwise the server may open only the sound ones."""
    paths = [path for path in draft.notable if path.endswith(_ENDINGS)]
    # An empty file of no stated format may be a mere placeholder.
    paths = [path for path in paths if draft.files[path] or _promised_formats(path)]
    if len(draft.files) == 1:
        paths += (path for path, size in draft.files.items() if size and not suffix_of(path))
    # An index comes first, as it stands for its shards.
    paths.sort(key=lambda path: not path.endswith(".index.json"))
    verdict, any_sound = Verdict(), len(paths) > _MOST_CHECKED or _may_hold_an_unknown_model(draft)
    for path in paths[:_MOST_CHECKED]:
        if path in verdict.opened:
            continue
        if report_unused_index(draft, verdict, path):
            continue
        checked = draft.check(path, _promised_formats(path))
        verdict.opened |= dict.fromkeys(checked.opened[1:])
        findings = [f for f in checked.findings if f.code != "wrong-format" or path.endswith(".safetensors")]
        any_sound |= not any(f.severity == "error" and f.code in DAMAGE for f in findings)
        verdict.findings += findings
    if len(paths) > _MOST_CHECKED:
        verdict.note(
            "partly-checked", f"the headers of {_MOST_CHECKED} of {len(paths)} weight files were read"
        )
    unindexed = [path for path in paths if "-of-" in path and path not in verdict.opened]
    for message in incomplete_series(unindexed):
        verdict.warn("incomplete-shards", message, "upload the rest, or wait for the upload to end.")
    return [
        replace(f, severity="warning") if f.severity == "error" and (any_sound or f.code not in DAMAGE) else f
        for f in verdict.findings
    ]


def has_sound_export(draft: Draft) -> bool:
    """Whether a transformers folder carries a whole ONNX or GGUF copy, which may be all that was pulled."""
    exports = [path for path in draft.notable if path.endswith((".onnx", ".gguf"))][:_MOST_EXPORTS]
    return "config.json" in draft.files and any(
        not draft.check(path, _promised_formats(path)).findings for path in exports
    )


def _may_hold_an_unknown_model(draft: Draft) -> bool:
    others = (size for path, size in draft.files.items() if not path.endswith(_KNOWN_ENDINGS))
    return any(size > _LEAST_MODEL for size in others)


def _promised_formats(path: str) -> tuple[str, ...]:
    kind = kind_by_name(path)
    is_vague = path.endswith(_VAGUE_SUFFIXES) and kind not in ("shard-index", "savedmodel", "pytorch")
    return () if kind == UNKNOWN or is_vague else (kind,)
