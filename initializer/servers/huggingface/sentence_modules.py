"""The modules.json of a sentence-transformers model, which names a folder for each step after the encoder."""

import json
from dataclasses import replace
from functools import partial

from initializer.core.paths import join
from initializer.layout.editor import Draft
from initializer.layout.missing import report_dangling
from initializer.layout.report import DAMAGE, Verdict, judge
from initializer.servers.huggingface.config import open_json
from initializer.servers.huggingface.weights import open_weights

_MOST_MODULES = 64
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")


def check(draft: Draft, verdict: Verdict, folder: str) -> None:
    if (path := join(folder, "modules.json")) not in draft.files:
        if join(folder, "1_Pooling/config.json") in draft.files:
            message = "there is a 1_Pooling/ and no modules.json, so the model's own pooling will not be used"
            report = verdict.error if draft.settings.server else verdict.warn
            report("missing-file", message, "upload all that the model's save method wrote.")
        return
    verdict.opens(path, "json")
    for name in _SETTINGS:
        open_json(draft, verdict, join(folder, name))
    for kind, step in _steps(draft, folder):
        if kind not in ("Pooling", "Dense", "Normalize"):
            continue
        settings = join(step, "config.json")
        if settings not in draft.files and kind != "Normalize":
            report_dangling(verdict, path, settings)
        open_json(draft, verdict, settings)
        if kind == "Dense":
            names = (join(step, name) for name in ("model.safetensors", "pytorch_model.bin"))
            if weights := next((name for name in names if name in draft.files), None):
                open_weights(draft, verdict, weights)
            else:
                report_dangling(verdict, path, f"weights in {step}")


def has_no_encoder_at_top(draft: Draft, folder: str) -> bool:
    steps = _steps(draft, folder)
    return bool(steps) and ("Transformer", folder) not in steps


def advise(draft: Draft, verdict: Verdict, folder: str) -> None:
    """For vLLM, which passes over a step that is missing or damaged, and then gives other embeddings."""
    for finding in judge(draft, partial(check, folder=folder)).findings:
        # It can do without the files of settings beside modules.json.
        is_step = finding.path not in [join(folder, name) for name in _SETTINGS]
        is_fatal = draft.settings.server and is_step and finding.code in DAMAGE
        is_waived = finding.severity == "error" and not is_fatal
        verdict.findings.append(replace(finding, severity="warning") if is_waived else finding)


def _steps(draft: Draft, folder: str) -> list[tuple[str, str]]:
    """The class and the folder of each step. None are given if the file is not a list of steps."""
    try:
        modules = json.loads(draft.config(join(folder, "modules.json")) or b"[]")[:_MOST_MODULES]
        return [(step["type"].rpartition(".")[2], join(folder, step["path"].strip("./"))) for step in modules]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
