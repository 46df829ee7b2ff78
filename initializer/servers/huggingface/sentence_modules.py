"""The modules.json of a sentence-transformers model, which names a directory for each step after the encoder."""

import json
from dataclasses import replace
from functools import partial

from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.missing import report_dangling
from initializer.layout.report import DAMAGE, LoadReport, check_server
from initializer.servers.huggingface.config import open_json
from initializer.servers.huggingface.weights import open_weights

_MAX_MODULES = 64
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")


def check(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    if (path := join(directory, "modules.json")) not in editor.files:
        if join(directory, "1_Pooling/config.json") in editor.files:
            message = "there is a 1_Pooling/ and no modules.json, so the model's own pooling will not be used"
            add_finding = report.error if editor.settings.server else report.warn
            add_finding("missing-file", message, "upload all that the model's save method wrote.")
        return
    report.opens(path, "json")
    for name in _SETTINGS:
        open_json(editor, report, join(directory, name))
    for kind, step in _steps(editor, directory):
        if kind not in ("Pooling", "Dense", "Normalize"):
            continue
        settings = join(step, "config.json")
        if settings not in editor.files and kind != "Normalize":
            report_dangling(report, path, settings)
        open_json(editor, report, settings)
        if kind == "Dense":
            names = (join(step, name) for name in ("model.safetensors", "pytorch_model.bin"))
            if weights := next((name for name in names if name in editor.files), None):
                open_weights(editor, report, weights)
            else:
                report_dangling(report, path, f"weights in {step}")


def has_no_encoder_at_top(editor: LayoutEditor, directory: str) -> bool:
    steps = _steps(editor, directory)
    return bool(steps) and ("Transformer", directory) not in steps


def advise(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """For vLLM, which passes over a step that is missing or damaged, and then gives other embeddings."""
    for finding in check_server(editor, partial(check, directory=directory)).findings:
        # It can do without the files of settings beside modules.json.
        is_step = finding.path not in [join(directory, name) for name in _SETTINGS]
        is_fatal = editor.settings.server and is_step and finding.code in DAMAGE
        is_waived = finding.severity == "error" and not is_fatal
        report.findings.append(replace(finding, severity="warning") if is_waived else finding)


def _steps(editor: LayoutEditor, directory: str) -> list[tuple[str, str]]:
    """The class and the directory of each step. None are given if the file is not a list of steps."""
    try:
        modules = json.loads(editor.config(join(directory, "modules.json")) or b"[]")[:_MAX_MODULES]
        return [
            (step["type"].rpartition(".")[2], join(directory, step["path"].strip("./"))) for step in modules
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
