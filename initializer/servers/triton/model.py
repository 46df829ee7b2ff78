"""One model in a Triton repository: its backend and versions, and the files that Triton opens for it."""

import contextlib
import posixpath
import re
from dataclasses import replace
from functools import cached_property

from initializer.core.paths import join
from initializer.formats.reading import BYTE_ORDER_MARKS
from initializer.layout.editor import LayoutEditor
from initializer.layout.mount import path_in_mount
from initializer.layout.names import SAVED_MODEL, TRITON_FILES, listed, name_of, suffix_of
from initializer.layout.recognition import triton_models
from initializer.layout.report import LoadReport, report_broken_reference
from initializer.layout.view import MAX_CONFIG_BYTES
from initializer.servers.tfserving import check_tags
from initializer.servers.triton.config import PLATFORMS, Config, parse
from initializer.servers.triton.graph import check_graph
from initializer.servers.triton.text_format import InvalidConfig

CONFIG = "config.pbtxt"
MAX_PBTXT_BYTES = 2**20
MAX_TOTAL_PBTXT_BYTES = 8 * 2**20
# The FIL backend's file, by its parameter model_type.
_FIL_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
_OPENVINO_FORMATS = {".xml": "openvino", ".onnx": "onnx", ".tflite": "tflite"}
# What the backends look for when the model is a directory.
_NAMES_IN_DIRECTORY = {"onnxruntime": ("model.onnx",), "tensorflow": SAVED_MODEL}


class TritonModel:
    """One directory of a repository, as Triton reads it."""

    def __init__(self, editor: LayoutEditor, directory: str, max_config_bytes: int = MAX_PBTXT_BYTES) -> None:
        self._editor = editor
        self.directory = directory
        # The top of the tree is a model only where the tree is one mount inside a repository.
        self.name = directory or editor.tree.mount_name
        self.config_path = join(directory, CONFIG)
        self.has_config = self.config_path in editor.files
        self.is_oversized = editor.files.get(self.config_path, 0) > max_config_bytes
        # Why config.pbtxt cannot be parsed.
        self.parse_error: str | None = None
        # None if there is a config.pbtxt and we do not know what it says.
        self.config: Config | None = None
        content = None if self.is_oversized else self.config_content()
        self.has_byte_order_mark = bool(content and content.startswith(BYTE_ORDER_MARKS))
        if self.has_byte_order_mark:
            self.parse_error = "it starts with a byte order mark"
        elif content is not None:
            try:
                self.config = parse(content)
            except InvalidConfig as error:
                self.parse_error = str(error)

    def config_content(self) -> bytes | None:
        if not self.has_config:
            return b""
        if self._editor.files[self.config_path] <= MAX_CONFIG_BYTES:
            return self._editor.read_config(self.config_path)
        return self._editor.read(self.config_path, 0, MAX_PBTXT_BYTES)

    @cached_property
    def versions(self) -> dict[int, str]:
        """The directory of each version. Triton ignores 01, and takes 1_old for version 1."""
        names = self._editor.directories_in(self.directory)
        matches = (re.match(r"0$|[1-9][0-9]{0,17}(?![0-9])", name) for name in names)
        return {
            number: join(self.directory, str(number)) for number in sorted(int(m[0]) for m in matches if m)
        }

    @cached_property
    def served(self) -> tuple[int, ...] | None:
        """The versions that the policy serves, or None if the config could not be read."""
        return self.config.policy.served(self.versions) if self.config else None

    @cached_property
    def backend(self) -> str | None:
        config = self.config or parse(b"")
        if config.backend or config.platform:
            return config.backend or PLATFORMS.get(config.platform, (config.platform,))[0]
        if config.default_model_filename:
            return TRITON_FILES.get(config.default_model_filename)
        # Triton guesses from the first directory by name alone, whether or not it is a version.
        for first in self._editor.directories_in(self.directory)[:1]:
            if backend := self.backend_implied_by(join(self.directory, first)):
                return backend
        return self.name.partition(".")[2] or None

    def backend_implied_by(self, directory: str) -> str | None:
        present = (name for name in TRITON_FILES if self._editor.exists(join(directory, name)))
        return TRITON_FILES.get(next(present, ""))

    @property
    def file_names(self) -> tuple[str, ...]:
        """The names of which each version needs one. Empty if we do not know the backend's rules."""
        config, backend = self.config, self.backend
        if config is None or config.has_agents or config.files_by_gpu or config.runtime:
            return ()
        # With a platform, the Python backend brings its own model.py.
        if backend not in (*TRITON_FILES.values(), "fil", "vllm") or (
            backend == "python" and config.platform
        ):
            return ()
        if backend == "vllm":
            return ("model.json", "model.py")
        if config.default_model_filename:
            return (config.default_model_filename,)
        if backend == "fil":
            name = _FIL_FILES.get(config.parameters.get("model_type", "xgboost"))
            return (name,) if name else ()
        if backend == "openvino":
            # It also reads other frameworks' files.
            return ("model.xml", "model.onnx", "model.saved_model", "model.pdmodel", "model.tflite")
        if backend == "pytorch" and config.platform != "torch_aoti":
            return ("model.pt", "model.pt2", "model.py")
        if config.platform in PLATFORMS:
            return (PLATFORMS[config.platform][1],)
        return tuple(name for name, implied in TRITON_FILES.items() if implied == backend)

    def model_path(self, version_directory: str) -> str | None:
        """Return the file or directory that the backend opens for a version."""
        paths = (join(version_directory, name) for name in self.file_names)
        return next(filter(self._editor.exists, paths), None)

    def lacks_file(self, version_directory: str) -> bool:
        return bool(self.file_names) and not self.model_path(version_directory)


def is_mount_in_repository(editor: LayoutEditor) -> bool:
    """Whether the tree is one of several mounts, and not /mnt/models itself."""
    return editor.tree.one_of_several and editor.tree.mount_name != "models"


def is_mounted_model(editor: LayoutEditor) -> bool:
    """Whether the tree is one model's directory, mounted beside others inside the repository."""
    return is_mount_in_repository(editor) and triton_models(editor) == [""]


def models_of(editor: LayoutEditor) -> list[TritonModel]:
    """Return the repository's models. Triton takes every directory at the top for one."""
    models, bytes_left = [], MAX_TOTAL_PBTXT_BYTES
    for directory in [""] if is_mounted_model(editor) else editor.directories_in(""):
        models.append(model := TritonModel(editor, directory, min(bytes_left, MAX_PBTXT_BYTES)))
        bytes_left -= 0 if model.is_oversized else editor.files.get(model.config_path, 0)
    return models


def open_named_files(editor: LayoutEditor, report: LoadReport, model: TritonModel, config: Config) -> None:
    """Check the labels, sample data and Python environment that the config names."""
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
                report_broken_reference(report, model.config_path, path[:300])
        elif name not in config.label_files:
            report.opens(path)
        elif editor.files[path]:
            # Triton takes any text for labels, even a Git LFS pointer.
            report.findings += (replace(f, severity="warning") for f in editor.validate(path, ()).findings)


def open_version(editor: LayoutEditor, report: LoadReport, model: TritonModel, directory: str) -> None:
    """Check the file that the backend opens in one version directory."""
    if model.lacks_file(directory):
        _report_no_file(editor, report, model, directory, model.file_names[0])
    if not (path := model.model_path(directory)):
        return
    if editor.is_directory(path):
        if not (names := _NAMES_IN_DIRECTORY.get(model.backend or "")):
            return
        inner = next((join(path, name) for name in names if join(path, name) in editor.files), None)
        if inner is None:
            _report_no_file(editor, report, model, path, names[0])
            return
        path = inner
    report.opens(path, *_accepted_formats(editor, model, path))
    if model.backend == "python":
        _check_class(editor, report, path)
    elif model.backend == "onnxruntime" and model.config and not model.config.misspelt:
        check_graph(editor, report, model.config_path, model.config, path)
    elif model.backend == "vllm" and path.endswith(".json"):
        _check_vllm_model(editor, report, path)
    elif name_of(path) == "saved_model.pb" and model.config and "TF_GRAPH_TAG" not in model.config.parameters:
        check_tags(editor, report, path)


def _accepted_formats(editor: LayoutEditor, model: TritonModel, path: str) -> tuple[str, ...]:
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
        case "openvino" if suffix in _OPENVINO_FORMATS:
            return (_OPENVINO_FORMATS[suffix],)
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


def _check_vllm_model(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    """Check the paths in the vLLM backend's model.json, where they lead into DEST."""
    with contextlib.suppress(ValueError):
        settings = editor.json_object(path) or {}
        for key in ("model", "tokenizer"):
            if (named := path_in_mount(editor, settings.get(key))) and not editor.exists(named):
                report_broken_reference(report, path, named[:300])


def _check_class(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    source = editor.read_config(path)
    if source and b"TritonPythonModel" not in source and not re.search(rb"import\s*\*", source):
        fix = "name the model's class TritonPythonModel."
        report.error("no-class", f"{path} neither defines nor imports TritonPythonModel", fix, path)


def ignore_unserved_versions(
    editor: LayoutEditor, report: LoadReport, model: TritonModel, config: Config
) -> None:
    """Mark the versions that are not served as ignored.

    A version is kept if the server may be told to use another config, or if the config points into it.
    """
    if config.has_agents or not model.served or editor.is_directory(join(model.directory, "configs")):
        return
    is_guessed = not (config.backend or config.platform or config.default_model_filename)
    # Triton guesses the backend from the first directory, so skipping one must not change the guess.
    if is_guessed and any(model.backend_implied_by(f) != model.backend for f in model.versions.values()):
        return
    paths = (value for value in (*config.parameters.values(), *config.label_files) if "/" in value)
    mentioned = {part for path in paths for part in path.split("/")}
    served = set(model.served)
    for version, directory in model.versions.items():
        if version not in served and str(version) not in mentioned:
            report.ignores(directory)
