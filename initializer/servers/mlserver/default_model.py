"""The one model that MLServer's variables describe, which it loads when it finds no settings file."""

from functools import partial

from initializer.layout import arrange as arranging
from initializer.layout.editor import Draft
from initializer.layout.names import folder_of
from initializer.layout.report import Verdict, judge
from initializer.servers.mlserver import runtimes, settings
from initializer.servers.mlserver.runtimes import FILE_RUNTIMES, MLFLOW

# The value of --mlserver-runtime for a server that has no such variables.
AUTO = "auto"


def configured_runtime(draft: Draft) -> str | None:
    """What the server's MLSERVER_MODEL_IMPLEMENTATION is known to hold."""
    runtime = draft.settings.mlserver_runtime
    return runtimes.canonical(runtime) if runtime and runtime != AUTO else None


def guess(draft: Draft) -> tuple[str | None, Verdict]:
    """The likeliest runtime that loads the top folder. If none does, the likeliest of all."""
    answers = [
        (runtime, judge(draft, partial(runtimes.follow, runtime=runtime, target="")))
        for runtime in runtimes.likely(draft)
    ]
    runtime, answer = min(answers, key=lambda pair: bool(pair[1].errors), default=(None, Verdict()))
    if runtime != MLFLOW and answers and answers[0][0] == MLFLOW and "MLmodel" in draft.files:
        answer.findings += answers[0][1].as_warnings()
    return runtime, answer


def check(draft: Draft, verdict: Verdict) -> None:
    if runtime := configured_runtime(draft):
        runtimes.follow(draft, verdict, runtime, "")
        return
    runtime, answer = guess(draft)
    verdict.adopt(answer)
    if not runtime:
        is_ours_to_choose = draft.settings.mlserver_runtime == AUTO
        report = verdict.error if is_ours_to_choose else verdict.note
        message = f"there is no {settings.NAME}, and no model that one of MLServer's own runtimes reads"
        report(
            "unknown-format",
            message,
            "add a settings file that names your own runtime." if is_ours_to_choose else "",
        )
    elif draft.settings.server and not draft.settings.mlserver_runtime and not answer.errors:
        message = (
            f"MLServer needs MLSERVER_MODEL_IMPLEMENTATION={runtime} or a runtime like it, as KServe and"
        )
        message += " Seldon set. Elsewhere, STORAGE_MLSERVER_RUNTIME=auto writes it into a settings file"
        verdict.note("missing-setting", message)


def arrange(draft: Draft) -> None:
    configured = configured_runtime(draft)
    likely = [configured] if configured else runtimes.likely(draft)
    if MLFLOW in likely:
        arranging.lift(draft, map(folder_of, draft.named("MLmodel")), "MLflow models")
        runtimes.mend_mlflow(draft, [""])
        return
    candidates = [FILE_RUNTIMES[runtime] for runtime in likely if runtime in FILE_RUNTIMES]
    # The usual names settle a choice only within one runtime.
    names = candidates[0].names if len(candidates) == 1 else ()
    if candidates and (
        file := arranging.lift_model_file(draft, *(c.format for c in candidates), names=names)
    ):
        runtime = next((c for c in candidates if c.format == draft.format_of(file)), candidates[0])
        arranging.rename(draft, file, runtime.name_for(draft, file))
