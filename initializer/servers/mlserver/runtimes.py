"""MLServer's stock runtimes, and the default model that it loads when it finds no settings file.

Any other runtime is a custom one, which may read anything and is not checked.
"""

from functools import partial
from typing import NamedTuple

from initializer.core.paths import join
from initializer.layout.arrange import (
    lift,
    lift_model_file,
    likelier_model,
    loadable_name,
    rename,
)
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, name_of
from initializer.layout.report import LoadReport, check_server, open_first

SETTINGS_FILE = "model-settings.json"
MLFLOW = "mlserver_mlflow.MLflowRuntime"
HUGGING_FACE = "mlserver_huggingface.HuggingFaceRuntime"
# The value of --mlserver-runtime that asks us to choose the runtime, and to write it to a settings file.
AUTO = "auto"


class FileRuntime(NamedTuple):
    """A stock runtime that loads one file."""

    format: str
    # The names that it tries in a directory, in order.
    names: tuple[str, ...]


FILE_RUNTIMES = {
    "mlserver_sklearn.SKLearnModel": FileRuntime("pickle", ("model.joblib", "model.pickle", "model.pkl")),
    "mlserver_xgboost.XGBoostModel": FileRuntime("xgboost", ("model.bst", "model.json", "model.ubj")),
    "mlserver_lightgbm.LightGBMModel": FileRuntime("lightgbm", ("model.bst",)),
    "mlserver_catboost.CatboostModel": FileRuntime("catboost", ("model.cbm", "model.bin")),
}
_RUNTIMES_BY_FORMAT = {runtime.format: name for name, runtime in FILE_RUNTIMES.items()}
# A file with one of these names that is in no known format is a damaged model, not another kind of file.
FORMATS_BY_NAME = {
    **dict.fromkeys(("model.joblib", "model.pickle", "model.pkl"), "pickle"),
    "model.bst": "xgboost",
    "model.ubj": "xgboost",
    "model.cbm": "catboost",
}


def short_name(implementation: str) -> str:
    """Return a stock runtime's usual name. Each can also be imported from an inner module."""
    parts = implementation.split(".")
    short = f"{parts[0]}.{parts[-1]}"
    return short if short in (*FILE_RUNTIMES, MLFLOW, HUGGING_FACE) else implementation


def check_runtime(editor: LayoutEditor, report: LoadReport, runtime: str, uri_path: str) -> None:
    """Record what a runtime opens when its uri is this file or directory."""
    if runtime in FILE_RUNTIMES:
        format, names = FILE_RUNTIMES[runtime]
        if uri_path in editor.files:
            report.opens(uri_path, format)
            report.file = uri_path
        else:
            report.file = open_first(editor, report, uri_path, names, format)
    elif runtime == MLFLOW:
        from initializer.servers import mlflow

        mlflow.check_directory(editor, report, uri_path)
    elif runtime == HUGGING_FACE and join(uri_path, "config.json") in editor.files:
        from initializer.servers.huggingface import transformers

        # With Optimum, which a variable can switch on, it reads ONNX instead.
        if not any(name.endswith(".onnx") for name in editor.files_in(uri_path)):
            transformers.check_with_preprocessors(editor, report, uri_path)


def _likely_runtimes(editor: LayoutEditor) -> list[str]:
    """Return the runtimes that the files could be meant for, the likeliest first."""
    runtimes = [MLFLOW] if editor.named("MLmodel") else []
    if "config.json" in editor.files and any(
        p.endswith((".safetensors", "_model.bin")) for p in editor.files_in("")
    ):
        runtimes.append(HUGGING_FACE)
    for path in editor.model_files(*_RUNTIMES_BY_FORMAT):
        if not likelier_model(editor, path):
            # During a plan, a file may be in any format that its name allows.
            runtimes += (
                _RUNTIMES_BY_FORMAT[format] for format in _RUNTIMES_BY_FORMAT if editor.may_be(path, format)
            )
    runtimes += (
        _RUNTIMES_BY_FORMAT[FORMATS_BY_NAME[name_of(path)]] for path in editor.named(*FORMATS_BY_NAME)
    )
    return list(dict.fromkeys(runtimes))


def repair_mlflow_paths(editor: LayoutEditor, directories: list[str]) -> None:
    """Repair Windows paths in MLflow models. The YAML parser is imported only if there is such a model."""
    if directories:
        from initializer.servers import mlflow

        mlflow.repair_windows_paths(editor, directories)


def configured_runtime(editor: LayoutEditor) -> str | None:
    """Return the runtime in the server's MLSERVER_MODEL_IMPLEMENTATION, if that is known."""
    runtime = editor.settings.mlserver_runtime
    return short_name(runtime) if runtime and runtime != AUTO else None


def guess_runtime(editor: LayoutEditor) -> tuple[str | None, LoadReport]:
    """Return the likeliest runtime that loads the top directory, or else the likeliest, with its report."""
    reports = [
        (runtime, check_server(editor, partial(check_runtime, runtime=runtime, uri_path="")))
        for runtime in _likely_runtimes(editor)
    ]
    runtime, guess = min(reports, key=lambda pair: bool(pair[1].errors), default=(None, LoadReport()))
    if runtime != MLFLOW and reports and reports[0][0] == MLFLOW and "MLmodel" in editor.files:
        guess.findings += reports[0][1].as_warnings()
    return runtime, guess


def check_default_model(editor: LayoutEditor, report: LoadReport) -> None:
    if runtime := configured_runtime(editor):
        check_runtime(editor, report, runtime, "")
        return
    runtime, guess = guess_runtime(editor)
    report.adopt(guess)
    if not runtime:
        is_ours_to_choose = editor.settings.mlserver_runtime == AUTO
        add_finding = report.error if is_ours_to_choose else report.note
        message = f"there is no {SETTINGS_FILE}, and no model that one of MLServer's own runtimes reads"
        add_finding(
            "unknown-format",
            message,
            "add a settings file that names your own runtime." if is_ours_to_choose else "",
        )
    elif editor.settings.server and not editor.settings.mlserver_runtime and not guess.errors:
        message = (
            f"MLServer needs MLSERVER_MODEL_IMPLEMENTATION={runtime} or a runtime like it, as KServe and "
            "Seldon set. Elsewhere, STORAGE_MLSERVER_RUNTIME=auto writes it into a settings file"
        )
        report.note("missing-setting", message)


def arrange_default_model(editor: LayoutEditor) -> None:
    configured = configured_runtime(editor)
    likely = [configured] if configured else _likely_runtimes(editor)
    if MLFLOW in likely:
        lift(editor, map(directory_of, editor.named("MLmodel")), "MLflow models")
        repair_mlflow_paths(editor, [""])
        return
    candidates = [FILE_RUNTIMES[runtime] for runtime in likely if runtime in FILE_RUNTIMES]
    # The usual names settle a choice only within one runtime.
    names = candidates[0].names if len(candidates) == 1 else ()
    if candidates and (file := lift_model_file(editor, *(c.format for c in candidates), names=names)):
        runtime = next((c for c in candidates if c.format == editor.format_of(file)), candidates[0])
        rename(editor, file, loadable_name(editor, file, runtime.format, runtime.names))
