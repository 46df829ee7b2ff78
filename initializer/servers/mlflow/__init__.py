"""Whatever calls mlflow.pyfunc.load_model on DEST, as `mlflow models serve` and Seldon's server do."""

from collections.abc import Iterable

from initializer.core.paths import join
from initializer.layout.arrange import lift
from initializer.layout.editor import LayoutEditor
from initializer.layout.missing import report_missing
from initializer.layout.names import directory_of
from initializer.layout.normalize import UTF16_MARKS
from initializer.layout.report import LoadReport
from initializer.servers.mlflow import mlmodel
from initializer.servers.mlflow.flavors import Walk


def check(editor: LayoutEditor, report: LoadReport, directory: str = "") -> None:
    path = join(directory, "MLmodel")
    if path not in editor.files:
        report_missing(editor, report, directory, "MLmodel", () if directory else editor.named("MLmodel"))
        return
    report.opens(path)
    for text in (path, join(directory, "requirements.txt")):
        if text in editor.files and (editor.head(text) or b"").startswith(UTF16_MARKS):
            message = f"{text} is in UTF-16, and MLflow reads it as UTF-8"
            report.error("byte-order-mark", message, "save it as UTF-8.", text)
    try:
        flavors = mlmodel.flavors(editor, directory)
    except ValueError as error:
        report.error("invalid-config", f"{path} cannot be read: {error}", "log the model again.", path)
        return
    if flavors is None:
        if mlmodel.is_too_long(editor, path):
            report.unchecked(path, "it is too long to parse")
        return
    if not isinstance(flavors.get("python_function", {}).get("loader_module"), str):
        fix = "log a model that has a predict method, or wrap it in an mlflow.pyfunc.PythonModel."
        message = f"{path} has no python_function flavor with a loader_module, so it cannot be served"
        report.error("no-pyfunc", message, fix, path)
        return
    Walk(editor, report, directory, flavors).follow()


def arrange(editor: LayoutEditor) -> None:
    lift(editor, map(directory_of, editor.named("MLmodel")), "MLflow models")
    mend_paths(editor, [""])


def mend_paths(editor: LayoutEditor, directories: Iterable[str]) -> None:
    """Turn the backslashes in the paths of models that were logged on Windows into slashes."""
    edits = {}
    for directory in directories:
        try:
            walk = Walk(editor, LoadReport(), directory, mlmodel.flavors(editor, directory) or {})
        except ValueError:
            continue
        walk.follow()
        content = before = editor.config(walk.description) or b""
        for name in sorted(walk.windows_paths, key=len, reverse=True):
            # Between double quotes, YAML doubles each backslash.
            for written in (name.replace("\\", "\\\\"), name):
                content = content.replace(written.encode(), name.replace("\\", "/").encode())
        if content != before:
            edits[walk.description] = content
    editor.write(edits, "its paths were written with backslashes")
