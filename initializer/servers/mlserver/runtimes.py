"""What MLServer's own runtimes open. Any other runtime is the user's, and may read anything."""

from functools import partial
from typing import NamedTuple

from initializer.core.paths import join
from initializer.layout import arrange as arranging
from initializer.layout.arrange import likelier_model
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, name_of
from initializer.layout.report import LoadReport, check_server, open_first

SETTINGS_FILE = "model-settings.json"
MLFLOW = "mlserver_mlflow.MLflowRuntime"
HUGGING_FACE = "mlserver_huggingface.HuggingFaceRuntime"
# The value of --mlserver-runtime for a server that has no such variables.
AUTO = "auto"


class FileRuntime(NamedTuple):
    format: str
    # The names that it tries in a directory, in order.
    names: tuple[str, ...]


FILE_RUNTIMES = {
    "mlserver_sklearn.SKLearnModel": FileRuntime("pickle", ("model.joblib", "model.pickle", "model.pkl")),
    "mlserver_xgboost.XGBoostModel": FileRuntime("xgboost", ("model.bst", "model.json", "model.ubj")),
    "mlserver_lightgbm.LightGBMModel": FileRuntime("lightgbm", ("model.bst",)),
    "mlserver_catboost.CatboostModel": FileRuntime("catboost", ("model.cbm", "model.bin")),
}
_BY_FORMAT = {runtime.format: name for name, runtime in FILE_RUNTIMES.items()}
# Under these names a file that is in no known format is a damaged model, not another kind of file.
TELLING_NAMES = {
    **dict.fromkeys(("model.joblib", "model.pickle", "model.pkl"), "pickle"),
    "model.bst": "xgboost",
    "model.ubj": "xgboost",
    "model.cbm": "catboost",
}


def canonical(implementation: str) -> str:
    """The short path of one of MLServer's runtimes, which can also be imported from its inner module."""
    parts = implementation.split(".")
    short = f"{parts[0]}.{parts[-1]}"
    return short if short in (*FILE_RUNTIMES, MLFLOW, HUGGING_FACE) else implementation


def follow(editor: LayoutEditor, report: LoadReport, runtime: str, target: str) -> None:
    """Record what a runtime opens when its uri is the file or directory `target`."""
    if runtime in FILE_RUNTIMES:
        format, names = FILE_RUNTIMES[runtime]
        if target in editor.files:
            report.opens(target, format)
            report.file = target
        else:
            report.file = open_first(editor, report, target, names, format)
    elif runtime == MLFLOW:
        from initializer.servers import mlflow

        mlflow.check_directory(editor, report, target)
    elif runtime == HUGGING_FACE and join(target, "config.json") in editor.files:
        from initializer.servers.huggingface import transformers

        # With Optimum, which a variable can switch on, it reads ONNX instead.
        if not any(name.endswith(".onnx") for name in editor.files_in(target)):
            transformers.check_with_preprocessors(editor, report, target)


def _likely_runtimes(editor: LayoutEditor) -> list[str]:
    """The runtimes that the files could be meant for, the likeliest first."""
    runtimes = [MLFLOW] if editor.named("MLmodel") else []
    if "config.json" in editor.files and any(
        p.endswith((".safetensors", "_model.bin")) for p in editor.files_in("")
    ):
        runtimes.append(HUGGING_FACE)
    for path in editor.model_files(*_BY_FORMAT):
        if not likelier_model(editor, path):
            # During a plan, a file may be in any format that its name allows.
            runtimes += (_BY_FORMAT[format] for format in _BY_FORMAT if editor.may_be(path, format))
    runtimes += (_BY_FORMAT[TELLING_NAMES[name_of(path)]] for path in editor.named(*TELLING_NAMES))
    return list(dict.fromkeys(runtimes))


def mend_mlflow(editor: LayoutEditor, directories: list[str]) -> None:
    """MLflow's rules, and the YAML parser with them, are imported only for an MLflow model."""
    if directories:
        from initializer.servers import mlflow

        mlflow.repair_windows_paths(editor, directories)


def configured_runtime(editor: LayoutEditor) -> str | None:
    """What the server's MLSERVER_MODEL_IMPLEMENTATION is known to hold."""
    runtime = editor.settings.mlserver_runtime
    return canonical(runtime) if runtime and runtime != AUTO else None


def guess_runtime(editor: LayoutEditor) -> tuple[str | None, LoadReport]:
    """The likeliest runtime that loads the top directory. If none does, the likeliest of all."""
    answers = [
        (runtime, check_server(editor, partial(follow, runtime=runtime, target="")))
        for runtime in _likely_runtimes(editor)
    ]
    runtime, answer = min(answers, key=lambda pair: bool(pair[1].errors), default=(None, LoadReport()))
    if runtime != MLFLOW and answers and answers[0][0] == MLFLOW and "MLmodel" in editor.files:
        answer.findings += answers[0][1].as_warnings()
    return runtime, answer


def check_default_model(editor: LayoutEditor, report: LoadReport) -> None:
    if runtime := configured_runtime(editor):
        follow(editor, report, runtime, "")
        return
    runtime, answer = guess_runtime(editor)
    report.adopt(answer)
    if not runtime:
        is_ours_to_choose = editor.settings.mlserver_runtime == AUTO
        add_finding = report.error if is_ours_to_choose else report.note
        message = f"there is no {SETTINGS_FILE}, and no model that one of MLServer's own runtimes reads"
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


def arrange_default_model(editor: LayoutEditor) -> None:
    configured = configured_runtime(editor)
    likely = [configured] if configured else _likely_runtimes(editor)
    if MLFLOW in likely:
        arranging.lift(editor, map(directory_of, editor.named("MLmodel")), "MLflow models")
        mend_mlflow(editor, [""])
        return
    candidates = [FILE_RUNTIMES[runtime] for runtime in likely if runtime in FILE_RUNTIMES]
    # The usual names settle a choice only within one runtime.
    names = candidates[0].names if len(candidates) == 1 else ()
    if candidates and (
        file := arranging.lift_model_file(editor, *(c.format for c in candidates), names=names)
    ):
        runtime = next((c for c in candidates if c.format == editor.format_of(file)), candidates[0])
        arranging.rename(editor, file, arranging.loadable_name(editor, file, runtime.format, runtime.names))
