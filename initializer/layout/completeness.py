"""Checks weights that the model's own code opens, which no server's rules follow."""

from initializer.core.layout import Finding
from initializer.layout import diffusers, unreferenced_weights
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of
from initializer.layout.recognition import Recognised
from initializer.layout.report import LoadReport
from initializer.layout.shards import is_left_behind

# Formats that are a pipeline, or that wrap one in code of their own.
_MAY_BE_A_PIPELINE = ("diffusers", "mlflow", "triton")


def errors(editor: LayoutEditor, found: Recognised, report: LoadReport) -> list[Finding]:
    """What shows that a model which has passed is incomplete all the same."""
    pipelines = [path for path in editor.named(diffusers.INDEX) if not report.is_passed_over(path)]
    if len(pipelines) == 1 and found.format in _MAY_BE_A_PIPELINE:
        return diffusers.check(editor, directory_of(pipelines[0]))
    # A runtime of the user's own, as for MLServer or Triton's Python backend, passes whatever lies beside it.
    if any(path.endswith(WEIGHT_SUFFIXES) for path in report.opened):
        return []
    if not any(path.endswith((".safetensors", ".index.json")) or "-of-" in path for path in editor.notable):
        return []
    return [
        finding
        for finding in unreferenced_weights.check(editor)
        if finding.severity == "error" and not report.is_passed_over(path := finding.path or "")
        if finding.code == "missing-shard" or path.endswith(".safetensors")
        # A tokenizer's directory often holds the index or the pointers of weights that are not needed.
        if not is_left_behind(editor, finding)
    ]
