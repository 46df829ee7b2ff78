"""Whatever calls mlflow.pyfunc.load_model on DEST, as `mlflow models serve` and Seldon's server do."""

from collections.abc import Iterable

from initializer.core.paths import join
from initializer.layout.arrange import lift
from initializer.layout.editor import Draft
from initializer.layout.missing import report_missing
from initializer.layout.names import folder_of
from initializer.layout.normalize import UTF16_MARKS
from initializer.layout.report import Verdict
from initializer.servers.mlflow import mlmodel
from initializer.servers.mlflow.flavors import Walk


def check(draft: Draft, verdict: Verdict, folder: str = "") -> None:
    path = join(folder, "MLmodel")
    if path not in draft.files:
        report_missing(draft, verdict, folder, "MLmodel", () if folder else draft.named("MLmodel"))
        return
    verdict.opens(path)
    for text in (path, join(folder, "requirements.txt")):
        if text in draft.files and (draft.head(text) or b"").startswith(UTF16_MARKS):
            message = f"{text} is in UTF-16, and MLflow reads it as UTF-8"
            verdict.error("byte-order-mark", message, "save it as UTF-8.", text)
    try:
        flavors = mlmodel.flavors(draft, folder)
    except ValueError as error:
        verdict.error("invalid-config", f"{path} cannot be read: {error}", "log the model again.", path)
        return
    if flavors is None:
        if mlmodel.is_too_long(draft, path):
            verdict.unchecked(path, "it is too long to parse")
        return
    if not isinstance(flavors.get("python_function", {}).get("loader_module"), str):
        fix = "log a model that has a predict method, or wrap it in an mlflow.pyfunc.PythonModel."
        message = f"{path} has no python_function flavor with a loader_module, so it cannot be served"
        verdict.error("no-pyfunc", message, fix, path)
        return
    Walk(draft, verdict, folder, flavors).follow()


def arrange(draft: Draft) -> None:
    lift(draft, map(folder_of, draft.named("MLmodel")), "MLflow models")
    mend_paths(draft, [""])


def mend_paths(draft: Draft, folders: Iterable[str]) -> None:
    """Turn the backslashes in the paths of models that were logged on Windows into slashes."""
    edits = {}
    for folder in folders:
        try:
            walk = Walk(draft, Verdict(), folder, mlmodel.flavors(draft, folder) or {})
        except ValueError:
            continue
        walk.follow()
        content = before = draft.config(walk.description) or b""
        for name in sorted(walk.windows_paths, key=len, reverse=True):
            # Between double quotes, YAML doubles each backslash.
            for written in (name.replace("\\", "\\\\"), name):
                content = content.replace(written.encode(), name.replace("\\", "/").encode())
        if content != before:
            edits[walk.description] = content
    draft.write(edits, "its paths were written with backslashes")
