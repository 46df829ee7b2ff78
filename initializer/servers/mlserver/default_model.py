"""The one model that MLServer's variables describe, which it loads when it finds no settings file."""

from functools import partial

from initializer.layout import arrange as arranging
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of
from initializer.layout.report import LoadReport, check_server
from initializer.servers.mlserver import runtimes, settings
from initializer.servers.mlserver.runtimes import FILE_RUNTIMES, MLFLOW

# The value of --mlserver-runtime for a server that has no such variables.
AUTO = "auto"


def configured_runtime(editor: LayoutEditor) -> str | None:
    """What the server's MLSERVER_MODEL_IMPLEMENTATION is known to hold."""
    runtime = editor.settings.mlserver_runtime
    return runtimes.canonical(runtime) if runtime and runtime != AUTO else None


def guess(editor: LayoutEditor) -> tuple[str | None, LoadReport]:
    """The likeliest runtime that loads the top directory. If none does, the likeliest of all."""
    answers = [
        (runtime, check_server(editor, partial(runtimes.follow, runtime=runtime, target="")))
        for runtime in runtimes.likely(editor)
    ]
    runtime, answer = min(answers, key=lambda pair: bool(pair[1].errors), default=(None, LoadReport()))
    if runtime != MLFLOW and answers and answers[0][0] == MLFLOW and "MLmodel" in editor.files:
        answer.findings += answers[0][1].as_warnings()
    return runtime, answer


def check(editor: LayoutEditor, report: LoadReport) -> None:
    if runtime := configured_runtime(editor):
        runtimes.follow(editor, report, runtime, "")
        return
    runtime, answer = guess(editor)
    report.adopt(answer)
    if not runtime:
        is_ours_to_choose = editor.settings.mlserver_runtime == AUTO
        add_finding = report.error if is_ours_to_choose else report.note
        message = f"there is no {settings.NAME}, and no model that one of MLServer's own runtimes reads"
        add_finding(
            "unknown-format",
            message,
            "add a settings file that names your own runtime." if is_ours_to_choose else "",
        )
    elif editor.settings.server and not editor.settings.mlserver_runtime and not answer.errors:
        message = (
            f"MLServer needs MLSERVER_MODEL_IMPLEMENTATION={runtime} or a runtime like it, as KServe and"
        )
        message += " Seldon set. Elsewhere, STORAGE_MLSERVER_RUNTIME=auto writes it into a settings file"
        report.note("missing-setting", message)


def arrange(editor: LayoutEditor) -> None:
    configured = configured_runtime(editor)
    likely = [configured] if configured else runtimes.likely(editor)
    if MLFLOW in likely:
        arranging.lift(editor, map(directory_of, editor.named("MLmodel")), "MLflow models")
        runtimes.mend_mlflow(editor, [""])
        return
    candidates = [FILE_RUNTIMES[runtime] for runtime in likely if runtime in FILE_RUNTIMES]
    # The usual names settle a choice only within one runtime.
    names = candidates[0].names if len(candidates) == 1 else ()
    if candidates and (
        file := arranging.lift_model_file(editor, *(c.format for c in candidates), names=names)
    ):
        runtime = next((c for c in candidates if c.format == editor.format_of(file)), candidates[0])
        arranging.rename(editor, file, runtime.name_for(editor, file))
