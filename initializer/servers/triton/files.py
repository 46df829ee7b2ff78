"""The files that Triton and its backends open for one model."""

import posixpath
import re
from dataclasses import replace

from initializer.core.paths import join
from initializer.formats import onnx
from initializer.layout.editor import LayoutEditor
from initializer.layout.missing import report_dangling
from initializer.layout.names import SAVED_MODEL, listed, name_of, suffix_of
from initializer.layout.report import LoadReport
from initializer.servers.triton.config import Config
from initializer.servers.triton.model import TritonModel

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
_OPENVINO_KINDS = {".xml": "openvino", ".onnx": "onnx", ".tflite": "tflite"}
# What the backends look for when the model is a directory.
_IN_A_DIRECTORY = {"onnxruntime": ("model.onnx",), "tensorflow": SAVED_MODEL}


def open_named_files(editor: LayoutEditor, report: LoadReport, model: TritonModel, config: Config) -> None:
    """The labels, sample data and Python environment that the config names."""
    if config.has_agents:
        return
    names = [*config.label_files, *config.data_files]
    environment = config.parameters.get("EXECUTION_ENV_PATH", "")
    if environment.startswith(_MODEL_DIRECTORY + "/") and model.backend == "python":
        names.append(environment.removeprefix(_MODEL_DIRECTORY))
    for name in names:
        path = posixpath.normpath(join(model.directory, name.lstrip("/")))
        if path not in editor.files:
            if not editor.is_directory(path) and not path.startswith(".."):
                report_dangling(report, model.config_path, path[:300])
        elif name not in config.label_files:
            report.opens(path)
        elif editor.files[path]:
            # Triton takes any text for labels, even a pointer.
            report.findings += (replace(f, severity="warning") for f in editor.check(path, ()).findings)


def open_version(editor: LayoutEditor, report: LoadReport, model: TritonModel, directory: str) -> None:
    if model.lacks_file(directory):
        _report_no_file(editor, report, model, directory, model.file_names[0])
    if not (path := model.model_path(directory)):
        return
    if editor.is_directory(path):
        if not (names := _IN_A_DIRECTORY.get(model.backend or "")):
            return
        inner = next((join(path, name) for name in names if join(path, name) in editor.files), None)
        if inner is None:
            _report_no_file(editor, report, model, path, names[0])
            return
        path = inner
    report.opens(path, *_kinds(editor, model, path))
    if model.backend == "python":
        _check_class(editor, report, path)
    elif model.backend == "onnxruntime" and model.config and (model.config.inputs or model.config.outputs):
        _check_tensor_names(editor, report, model.config_path, model.config, path)


def _kinds(editor: LayoutEditor, model: TritonModel, path: str) -> tuple[str, ...]:
    name, suffix = name_of(path), suffix_of(path)
    match model.backend:
        case "onnxruntime":
            return ("onnx",)
        case "python":
            return ("python",)
        case "tensorrt":
            return ("tensorrt",)
        case "tensorflow" if name == "saved_model.pb":
            return ("savedmodel",)
        case "openvino" if suffix in _OPENVINO_KINDS:
            return (_OPENVINO_KINDS[suffix],)
        # Beside a model.py, the file is that program's to load.
        case "pytorch" if suffix == ".pt" and not editor.exists(path.removesuffix(name) + "model.py"):
            return ("torchscript",)
        # FIL parses LightGBM's text itself, and does not mind the line ends.
        case "fil" if name.startswith("xgboost."):
            return ("xgboost",)
        case "vllm" if suffix == ".json":
            return ("json",)
    return ()


def _report_no_file(
    editor: LayoutEditor, report: LoadReport, model: TritonModel, directory: str, name: str
) -> None:
    holds = listed([*editor.files_in(directory), *editor.directories_in(directory)]) or "nothing"
    message = f"{directory}/ has no {name[:200]} for the {model.backend} backend; it holds {holds}"
    report.error("no-model-file", message, "upload or rename it, or set default_model_filename.", directory)


def _check_tensor_names(
    editor: LayoutEditor, report: LoadReport, config_path: str, config: Config, path: str
) -> None:
    """The ONNX Runtime backend refuses a config with a tensor that the graph lacks."""
    if not (names := onnx.tensor_names(path, editor.files[path], editor.open)):
        return
    for role, declared, present in zip(
        ("input", "output"), (config.inputs, config.outputs), names, strict=True
    ):
        if unknown := [name[:100] for name in sorted(declared.keys() - set(present))]:
            actual = listed([name[:100] for name in present])
            message = f"{config_path} has the {role} {listed(unknown)}, and {path} has only {actual}"
            report.error("invalid-config", message, "use the graph's own names.", config_path)


def _check_class(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    source = editor.config(path)
    if source and b"TritonPythonModel" not in source and not re.search(rb"import\s*\*", source):
        fix = "name the model's class TritonPythonModel."
        report.error("no-class", f"{path} neither defines nor imports TritonPythonModel", fix, path)


def pass_over_unserved(editor: LayoutEditor, report: LoadReport, model: TritonModel, config: Config) -> None:
    """Unless the server may be told to use another config, or the config points into the version."""
    if config.has_agents or not model.served or editor.is_directory(join(model.directory, "configs")):
        return
    is_guessed = not (config.backend or config.platform or config.default_model_filename)
    # The directory that comes first decides a guessed backend, so each that might must lead to the same.
    if is_guessed and any(model.backend_implied_by(f) != model.backend for f in model.versions.values()):
        return
    paths = (value for value in (*config.parameters.values(), *config.label_files) if "/" in value)
    mentioned = {part for path in paths for part in path.split("/")}
    served = set(model.served)
    for version, directory in model.versions.items():
        if version not in served and str(version) not in mentioned:
            report.passes_over(directory)
