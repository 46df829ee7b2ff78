"""Whatever calls mlflow.pyfunc.load_model on DEST, as `mlflow models serve` and Seldon's server do."""

import posixpath

from initializer.core.paths import join
from initializer.layouts.draft import Draft
from initializer.layouts.formats import mlmodel
from initializer.layouts.names import folder_of
from initializer.layouts.servers._steps import lift, report_missing
from initializer.layouts.verdict import Verdict

_PATH_KEYS = ("model_path", "data", "python_model")


def arrange(draft: Draft) -> None:
    lift(draft, map(folder_of, draft.named("MLmodel")), "MLflow models")


def check(draft: Draft, verdict: Verdict, folder: str = "") -> None:
    path = join(folder, "MLmodel")
    if path not in draft.files:
        report_missing(draft, verdict, folder, "MLmodel", draft.named("MLmodel"))
        return
    try:
        flavors = mlmodel.flavors(draft, folder)
    except ValueError as error:
        verdict.error("invalid-config", f"{path} cannot be read: {error}", "log the model again.", path)
        return
    if flavors is None:
        return
    if (function := flavors.get("python_function")) is None:
        fix = "log a model that has a predict method, or wrap it in an mlflow.pyfunc.PythonModel."
        verdict.error("no-pyfunc", f"{path} has no python_function flavor, so it cannot be served", fix, path)
        return
    needed = [function.get(key) for key in _PATH_KEYS]
    if isinstance(artifacts := function.get("artifacts"), dict):
        needed += (artifact.get("path") for artifact in artifacts.values() if isinstance(artifact, dict))
    for name in needed:
        if isinstance(name, str) and not draft.exists(target := _resolve(folder, name)):
            fix = "upload the model's whole folder, and check the allow and ignore patterns."
            verdict.error("missing-file", f"{path} names {target}, which is not there", fix, path)


def _resolve(folder: str, name: str) -> str:
    path = posixpath.normpath(join(folder, name))
    return "" if path == "." else path
