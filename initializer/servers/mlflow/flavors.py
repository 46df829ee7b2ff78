"""Follows the paths in an MLmodel file as MLflow's loader for each flavor does."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from initializer.core.paths import join
from initializer.formats import UNKNOWN
from initializer.layout.editor import LayoutEditor
from initializer.layout.missing import open_first, report_dangling
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, name_of
from initializer.layout.report import LoadReport

# The formats that a flavor accepts in the one file that it names.
_FILE_FORMATS = {
    "sklearn": ("pickle", "skops"),
    "xgboost": ("xgboost",),
    "lightgbm": ("lightgbm", "pickle", "skops"),
    "catboost": ("catboost",),
    "onnx": ("onnx",),
    "statsmodels": ("pickle",),
    "pmdarima": ("pickle",),
    "prophet": ("json",),
    "pytorch": ("pytorch",),
}


def _text(value: object) -> str:
    """A value that should be a string. Printing any other would expand its YAML aliases without bound."""
    return value if isinstance(value, str) else ""


@dataclass
class Walk:
    editor: LayoutEditor
    report: LoadReport
    directory: str
    flavors: dict[str, dict[str, Any]]
    # The paths in MLmodel that name a file only once their backslashes are slashes.
    windows_paths: set[str] = field(default_factory=set)

    @property
    def description(self) -> str:
        return join(self.directory, "MLmodel")

    def follow(self) -> None:
        function = self.flavors.get("python_function", {})
        flavor = _text(function.get("loader_module")).removeprefix("mlflow.")
        own = self.flavors.get(flavor, {})
        if (path := self._find(function.get("python_model"))) and path in self.editor.files:
            self.report.opens(path, "pickle")
        if path := self._find(function.get("model_code_path"), by_name=True):
            self._open_code(path)
        artifacts = function.get("artifacts")
        for artifact in artifacts.values() if isinstance(artifacts, dict) else ():
            if isinstance(artifact, dict) and (path := self._find(artifact.get("path"))):
                self._open_artifact(path)
        # PaddlePaddle's model_path is the stem of several files.
        names = [function.get("data"), function.get("model_path") if flavor != "paddle" else None]
        names += [own.get("data")] if flavor == "keras" else []
        for name in names:
            if path := self._find(name):
                self._open_model(path, flavor, own)
        if flavor == "tensorflow" and (path := self._find(own.get("saved_model_dir"))):
            self._open_saved_model(path)
        if flavor == "transformers":
            self._open_pipeline(own)
        self._check_optional(function)

    def _resolve(self, name: str) -> str:
        path = posixpath.normpath(join(self.directory, name))
        return "" if path == "." else path

    def _find(self, name: object, *, by_name: bool = False) -> str | None:
        """The path that `name` means, or None after reporting why it means none."""
        if not isinstance(name, str) or not name:
            return None
        path, mended = (
            self._resolve(name_of(text) if by_name else text) for text in (name, name.replace("\\", "/"))
        )
        if self.editor.exists(path):
            return path
        if self.editor.exists(mended):
            self.windows_paths.add(name)
            message = f"{self.description} names {name} with backslashes, as MLflow writes it on Windows"
            self.report.error("windows-path", message, f"write it as {mended}.", self.description)
        elif not name.startswith("/") or by_name:
            report_dangling(self.report, self.description, path)
        return None

    def _open_code(self, path: str) -> None:
        if (source := self.editor.config(path)) is None:
            return
        self.report.opens(path, "python")
        if b"set_model" not in source and not self.flavors.get("python_function", {}).get("code"):
            message = f"{path} does not call mlflow.models.set_model, so it gives MLflow no model"
            self.report.error("no-class", message, "upload the file again, or add that call.", path)

    def _open_artifact(self, path: str) -> None:
        """The model's own code reads it, so it is held only to the format that it turns out to have."""
        if path in self.editor.files and path.endswith(WEIGHT_SUFFIXES):
            format = self.editor.format_of(path)
            self.report.opens(path, *(() if format == UNKNOWN else (format,)))

    def _open_model(self, path: str, flavor: str, own: dict[str, Any]) -> None:
        if path in self.editor.files:
            is_other_export = flavor == "catboost" and own.get("save_format", "cbm") != "cbm"
            if flavor in _FILE_FORMATS and not is_other_export:
                self.report.opens(path, *_FILE_FORMATS[flavor])
            else:
                self._open_artifact(path)
        elif flavor == "pytorch":
            self._open_torch(path)
        elif flavor in ("keras", "tensorflow"):
            self._open_keras(path)
        elif flavor == "sentence_transformers":
            from initializer.servers.huggingface import transformers

            if join(path, "config.json") in self.editor.files:
                transformers.check(self.editor, self.report, path)

    def _open_torch(self, directory: str) -> None:
        if (exported := join(directory, "model.pt2")) in self.editor.files:
            self._open_artifact(exported)
        elif open_first(self.editor, self.report, directory, ["model.pth"], "pytorch"):
            self._open_pickler_name(join(directory, "pickle_module_info.txt"))

    def _open_pickler_name(self, path: str) -> None:
        """MLflow imports the module that this file names, whose name MLmodel holds too."""
        if path not in self.editor.files:
            report_dangling(self.report, self.description, path)
        elif (name := self.editor.config(path)) is not None:
            self.report.opens(path)
            declared = _text(self.flavors["python_function"].get("pickle_module_name")).encode()
            if not re.fullmatch(rb"\w[\w.]*", name) or (name != declared and declared.startswith(name)):
                message = f"{path} does not hold the name of a module"
                self.report.error("damaged", message, "upload the file again.", path)

    def _open_keras(self, directory: str) -> None:
        for name, format in (("model.keras", "keras"), ("model.h5", "hdf5")):
            if (path := join(directory, name)) in self.editor.files:
                self.report.opens(path, format)
                return
        self._open_saved_model(join(directory, "model"))

    def _open_saved_model(self, directory: str) -> None:
        if (graph := join(directory, "saved_model.pb")) in self.editor.files:
            self.report.opens(graph, "savedmodel")
        elif f"{graph}txt" not in self.editor.files:
            report_dangling(self.report, self.description, f"a model in {directory_of(graph)}")

    def _open_pipeline(self, own: dict[str, Any]) -> None:
        """A pipeline that was logged by its Hub revision alone names no files."""
        from initializer.servers.huggingface import adapters, preprocessors, transformers

        if path := self._find(own.get("peft_adaptor")):
            adapters.check_directory(self.editor, self.report, path)
        if path := self._find(own.get("model_binary")):
            transformers.check_model(self.editor, self.report, path)
            components = own.get("components")
            for component in components[:8] if isinstance(components, list) else ():
                if part := self._find(f"components/{_text(component)}"):
                    preprocessors.check(self.editor, self.report, part, {})

    def _check_optional(self, function: dict[str, Any]) -> None:
        """Files that only some ways of serving need: the environment to rebuild, and code to import."""
        environment = function.get("env")
        names = [
            function.get("code"),
            *(environment.values() if isinstance(environment, dict) else [environment]),
        ]
        for name in names:
            if isinstance(name, str) and not self.editor.exists(self._resolve(name.replace("\\", "/"))):
                message = f"{self.description} names {name}, which is not there"
                self.report.warn(
                    "missing-file", message, "upload the model's whole directory.", self.description
                )
