"""Checks weights that the model's own code opens, which no server's rules follow."""

from initializer.core.layout import Finding
from initializer.layout import diffusers, unreferenced_weights
from initializer.layout.editor import Draft
from initializer.layout.names import WEIGHT_SUFFIXES, folder_of
from initializer.layout.recognition import Recognised
from initializer.layout.report import Verdict
from initializer.layout.shards import is_left_behind

# Formats that are a pipeline, or that wrap one in code of their own.
_MAY_BE_A_PIPELINE = ("diffusers", "mlflow", "triton")


def errors(draft: Draft, found: Recognised, verdict: Verdict) -> list[Finding]:
    """What shows that a model which has passed is incomplete all the same."""
    pipelines = [path for path in draft.named(diffusers.INDEX) if not verdict.is_passed_over(path)]
    if len(pipelines) == 1 and found.format in _MAY_BE_A_PIPELINE:
        return diffusers.check(draft, folder_of(pipelines[0]))
    # A runtime of the user's own, as for MLServer or Triton's Python backend, passes whatever lies beside it.
    if any(path.endswith(WEIGHT_SUFFIXES) for path in verdict.opened):
        return []
    if not any(path.endswith((".safetensors", ".index.json")) or "-of-" in path for path in draft.notable):
        return []
    return [
        finding
        for finding in unreferenced_weights.check(draft)
        if finding.severity == "error" and not verdict.is_passed_over(path := finding.path or "")
        if finding.code == "missing-shard" or path.endswith(".safetensors")
        # A tokenizer's directory often holds the index or the pointers of weights that are not needed.
        if not is_left_behind(draft, finding)
    ]
