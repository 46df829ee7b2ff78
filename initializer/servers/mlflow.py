"""Any server that calls mlflow.pyfunc.load_model on DEST, as `mlflow models serve` and Seldon's server do."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml

from initializer.core.paths import join
from initializer.formats import UNKNOWN
from initializer.layout.arrange import UTF16_MARKS, lift
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, name_of
from initializer.layout.report import LoadReport, open_first, report_broken_reference, report_missing
from initializer.servers.base import Server

# This keeps only a name and its versions, since an option or a URL in a requirements file may hold a token.
_REQUIREMENT = re.compile(
    r"\s*([A-Za-z0-9][\w.-]*)(?:\[[\w,. -]*\])?\s*([=<>!~][=<>!~\w.*+, -]*?)?\s*(?:$|[;#@\\]|--)"
)
_MAX_REQUIREMENTS = 500
_MAX_OPEN_BRACKETS = 32
_MAX_TOKENS = 10_000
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


class MLflow(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        check_directory(editor, report, "")

    def arrange(self, editor: LayoutEditor) -> None:
        lift(editor, map(directory_of, editor.named("MLmodel")), "MLflow models")
        repair_windows_paths(editor, [""])


def check_directory(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Check the MLflow model in a directory. MLServer's MLflow runtime uses this too."""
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
        flavors = _read_flavors(editor, directory)
    except ValueError as error:
        report.error("invalid-config", f"{path} cannot be read: {error}", "log the model again.", path)
        return
    if flavors is None:
        if _is_too_long(editor, path):
            report.unchecked(path, "it is too long to parse")
        return
    if not isinstance(flavors.get("python_function", {}).get("loader_module"), str):
        fix = "log a model that has a predict method, or wrap it in an mlflow.pyfunc.PythonModel."
        message = f"{path} has no python_function flavor with a loader_module, so it cannot be served"
        report.error("no-pyfunc", message, fix, path)
        return
    _FlavorChecker(editor, report, directory, flavors).follow()


def repair_windows_paths(editor: LayoutEditor, directories: Iterable[str]) -> None:
    """Turn the backslashes in the paths of models that were logged on Windows into slashes."""
    edits = {}
    for directory in directories:
        try:
            checker = _FlavorChecker(editor, LoadReport(), directory, _read_flavors(editor, directory) or {})
        except ValueError:
            continue
        checker.follow()
        content = before = editor.read_config(checker.mlmodel) or b""
        for name in sorted(checker.windows_paths, key=len, reverse=True):
            # Between double quotes, YAML doubles each backslash.
            for written in (name.replace("\\", "\\\\"), name):
                content = content.replace(written.encode(), name.replace("\\", "/").encode())
        if content != before:
            edits[checker.mlmodel] = content
    editor.write(edits, "its paths were written with backslashes")


@dataclass
class _FlavorChecker:
    """Follows the paths in an MLmodel file, as MLflow's loader for each flavor does."""

    editor: LayoutEditor
    report: LoadReport
    directory: str
    flavors: dict[str, dict[str, Any]]
    # The paths in MLmodel that name a file only once their backslashes are slashes.
    windows_paths: set[str] = field(default_factory=set)

    @property
    def mlmodel(self) -> str:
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
        """Return the path that a name in MLmodel refers to, or report its absence and return None."""
        if not isinstance(name, str) or not name:
            return None
        path, repaired = (
            self._resolve(name_of(text) if by_name else text) for text in (name, name.replace("\\", "/"))
        )
        if self.editor.exists(path):
            return path
        if self.editor.exists(repaired):
            self.windows_paths.add(name)
            message = f"{self.mlmodel} names {name} with backslashes, as MLflow writes it on Windows"
            self.report.error("windows-path", message, f"write it as {repaired}.", self.mlmodel)
        elif not name.startswith("/") or by_name:
            report_broken_reference(self.report, self.mlmodel, path)
        return None

    def _open_code(self, path: str) -> None:
        if (source := self.editor.read_config(path)) is None:
            return
        self.report.opens(path, "python")
        if b"set_model" not in source and not self.flavors.get("python_function", {}).get("code"):
            message = f"{path} does not call mlflow.models.set_model, so it gives MLflow no model"
            self.report.error("no-class", message, "upload the file again, or add that call.", path)

    def _open_artifact(self, path: str) -> None:
        """Open a file that the model's own code reads, and accept whichever format it turns out to have."""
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
                transformers.check_pretrained(self.editor, self.report, path)

    def _open_torch(self, directory: str) -> None:
        if (exported := join(directory, "model.pt2")) in self.editor.files:
            self._open_artifact(exported)
        elif open_first(self.editor, self.report, directory, ["model.pth"], "pytorch"):
            self._open_pickler_name(join(directory, "pickle_module_info.txt"))

    def _open_pickler_name(self, path: str) -> None:
        """Check the file that names the pickle module for MLflow to import. MLmodel holds that name too."""
        if path not in self.editor.files:
            report_broken_reference(self.report, self.mlmodel, path)
        elif (name := self.editor.read_config(path)) is not None:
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
            report_broken_reference(self.report, self.mlmodel, f"a model in {directory_of(graph)}")

    def _open_pipeline(self, own: dict[str, Any]) -> None:
        """Check a transformers pipeline. One that was logged by its Hub revision alone names no files."""
        from initializer.servers.huggingface import transformers, weights
        from initializer.servers.huggingface.config import check_preprocessors

        if path := self._find(own.get("peft_adaptor")):
            weights.check_adapter(self.editor, self.report, path)
        if path := self._find(own.get("model_binary")):
            transformers.check_model(self.editor, self.report, path)
            components = own.get("components")
            for component in components[:8] if isinstance(components, list) else ():
                if part := self._find(f"components/{_text(component)}"):
                    check_preprocessors(self.editor, self.report, part, {})

    def _check_optional(self, function: dict[str, Any]) -> None:
        """Warn of missing files that only some ways of serving need: the environment, and code to import."""
        environment = function.get("env")
        names = [
            function.get("code"),
            *(environment.values() if isinstance(environment, dict) else [environment]),
        ]
        for name in names:
            if isinstance(name, str) and not self.editor.exists(self._resolve(name.replace("\\", "/"))):
                message = f"{self.mlmodel} names {name}, which is not there"
                self.report.warn("missing-file", message, "upload the model's whole directory.", self.mlmodel)


def _text(value: object) -> str:
    """Return a string as it is, and "" for any other value, whose YAML aliases could expand without bound."""
    return value if isinstance(value, str) else ""


def _read_flavors(editor: LayoutEditor, directory: str) -> dict[str, dict[str, Any]] | None:
    """Return MLmodel's flavors, or None if it is unreadable. Raise ValueError if it is invalid."""
    if (document := _read_yaml(editor, join(directory, "MLmodel"))) is None:
        return None
    found = document.get("flavors")
    return {k: v for k, v in found.items() if isinstance(v, dict)} if isinstance(found, dict) else {}


def read_requirements(editor: LayoutEditor, directory: str) -> tuple[str, ...]:
    """Return the libraries that a model declares, each as a name and its versions."""
    content = editor.read_config(join(directory, "requirements.txt")) or b""
    lines = content.decode("utf-8-sig", "replace").splitlines()
    with contextlib.suppress(ValueError):
        lines = lines or _conda_requirements(editor, directory)
    with contextlib.suppress(ValueError):
        declared = _read_flavors(editor, directory) or {}
        for name, flavor, key in (
            ("python", "python_function", "python_version"),
            ("scikit-learn", "sklearn", "sklearn_version"),
        ):
            if isinstance(version := declared.get(flavor, {}).get(key), str):
                lines.insert(0, f"{name}=={version}")
    by_name: dict[str, str] = {}
    for line in lines[:_MAX_REQUIREMENTS]:
        if match := _REQUIREMENT.match(line[:200]):
            name = re.sub(r"[-_.]+", "-", match[1]).lower()
            versions = re.sub(r"^=(?!=)", "==", (match[2] or "").replace(" ", ""))
            by_name.setdefault(name, name + versions)
    return tuple(sorted(by_name.values()))


def _conda_requirements(editor: LayoutEditor, directory: str) -> list[str]:
    dependencies = (_read_yaml(editor, join(directory, "conda.yaml")) or {}).get("dependencies")
    lines = []
    for item in dependencies[:_MAX_REQUIREMENTS] if isinstance(dependencies, list) else ():
        group = item.get("pip") if isinstance(item, dict) else [item]
        if isinstance(group, list):
            lines += [line for line in group[:_MAX_REQUIREMENTS] if isinstance(line, str)]
    return lines


def _is_too_long(editor: LayoutEditor, path: str) -> bool:
    content = editor.read_config(path)
    return content is not None and _parse_yaml(content) is None


def _read_yaml(editor: LayoutEditor, path: str) -> dict[str, Any] | None:
    document = None if (content := editor.read_config(path)) is None else _parse_yaml(content)
    if isinstance(document, str):
        raise ValueError(document)
    return document


@functools.lru_cache(maxsize=4)
def _parse_yaml(content: bytes) -> dict[str, Any] | str | None:
    """Return the mapping, or the reason why it is invalid, or None if it is too long to parse.

    The reason is returned and not raised so that it is cached too: several rules read the same file.
    """
    try:
        document = yaml.load(content, _BoundedLoader)
    except _TooManyTokens:
        return None
    except yaml.MarkedYAMLError as error:
        return f"it is not valid YAML at line {error.problem_mark.line + 1 if error.problem_mark else 1}"
    except Exception:  # Besides YAMLError, its constructors let through whatever a bad scalar raises.
        return "it is not valid YAML, or is nested too deeply"
    return document if isinstance(document, dict) else "it is not a YAML mapping"


class _TooManyTokens(Exception):
    """The document has more tokens than we parse."""


class _BoundedLoader(yaml.SafeLoader):
    """A YAML loader whose time and memory stay bounded on any input."""

    def fetch_more_tokens(self) -> None:
        """Limit both tokens and open brackets, since each token costs a pass over the open brackets."""
        if self.flow_level > _MAX_OPEN_BRACKETS:
            raise yaml.YAMLError("it is nested too deeply")
        if self.tokens_taken > _MAX_TOKENS:
            raise _TooManyTokens
        super().fetch_more_tokens()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Drop merge keys. MLflow writes none, and a few nested ones expand without bound."""
        node.value = [pair for pair in node.value if pair[0].tag != "tag:yaml.org,2002:merge"]


# Integers are not parsed: no rule reads one, and one in base 60 takes quadratic time.
_BoundedLoader.add_constructor("tag:yaml.org,2002:int", lambda _loader, _node: 0)
