"""MLServer, which loads each model-settings.json in DEST, or else one model that its variables describe.

KServe and Seldon choose the runtime with MLSERVER_MODEL_IMPLEMENTATION, and an `implementation` in a settings
file would override it. So we write one only if the user asks, with --mlserver-runtime auto.
"""

import json
import posixpath
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from initializer.core.manifest import Model
from initializer.core.paths import join
from initializer.core.settings import Settings
from initializer.layout.arrange import at_most_one, lift, likelier_model, loadable_name
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed, name_of
from initializer.layout.recognition import Recognised
from initializer.layout.report import LoadReport, check_server, report_broken_reference
from initializer.servers.base import ReloadRequests, Server
from initializer.servers.mlserver import runtimes
from initializer.servers.mlserver.runtimes import (
    AUTO,
    FILE_RUNTIMES,
    HUGGING_FACE,
    MLFLOW,
    SETTINGS_FILE,
    configured_runtime,
)

# Where KServe and Seldon mount DEST.
_MOUNT = "/mnt/models"
_MAX_OPENED_FILES = 64


class MLServer(Server):
    reload_requests = ReloadRequests()

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        paths = _settings_paths(editor)
        report.brings_libraries = "environment.tar.gz" in editor.files
        if "settings.json" in editor.files:
            report.opens("settings.json", "json")
        if not paths:
            if SETTINGS_FILE not in editor.tree.foreign:
                runtimes.check_default_model(editor, report)
            return
        parsed = check_server(editor, partial(_parse_settings, paths=paths))
        if len({error.path for error in parsed.errors}) == len(paths) and _falls_back(editor, parsed):
            fix = "correct the file. Until then MLServer ignores it, and goes by its variables."
            report.findings += (replace(error, severity="warning", fix=fix) for error in parsed.errors)
            runtimes.check_default_model(editor, report)
            return
        report.findings += parsed.findings
        report.opened |= parsed.opened
        for model in _valid_settings(editor):
            _check_model(editor, report, model)
        if len(paths) > 1:
            report.file = None
        _warn_of_unserved(editor, report, paths)

    def arrange(self, editor: LayoutEditor) -> None:
        if not _settings_paths(editor):
            runtimes.arrange_default_model(editor)
            return
        # MLServer finds models at any depth, but its own settings.json only at the top.
        top = editor.directories_in("")
        if len(top) == 1 and not editor.files_in("") and f"{top[0]}/settings.json" in editor.files:
            lift(editor, top, "directories")
        moves: dict[str, str] = {}
        edits, mlflow_directories = {}, []
        for model in _valid_settings(editor):
            moves |= _rename_for(editor, model)
            if changes := _corrected_parameters(editor, model):
                edits[model.path] = model.with_parameters(**changes)
            if _runtime_of(editor, model) == MLFLOW and (directory := _uri_path(model)) is not None:
                mlflow_directories.append(directory)
        runtimes.repair_mlflow_paths(editor, mlflow_directories)
        editor.move(moves, "the runtime opens this name")
        editor.write(edits, "MLServer needs a quoted version, and / between directories")

    def apply_options(self, editor: LayoutEditor) -> None:
        if _settings_paths(editor):
            edits = {
                m.path: m.with_parameters(uri=".") for m in _valid_settings(editor) if _needs_uri(editor, m)
            }
            editor.write(edits, "with no uri, MLSERVER_MODEL_URI would point this model at the top directory")
            return
        configured, name = editor.settings.mlserver_runtime, editor.settings.model_name
        if SETTINGS_FILE in editor.tree.foreign or configured not in (None, AUTO):
            return
        # If the file has no name, the one that KServe or Seldon puts in MLSERVER_MODEL_NAME applies.
        document: dict[str, object] = {"name": name} if name else {}
        runtime, guess = runtimes.guess_runtime(editor)
        if configured == AUTO and runtime and not guess.errors:
            document |= {
                "implementation": runtime,
                "parameters": {"uri": f"./{guess.file}" if guess.file else "."},
            }
        if document:
            editor.write({SETTINGS_FILE: _encode_settings(document)}, "describes the model to MLServer")

    def claims(self, found: Recognised) -> bool:
        # A Triton repository may carry MLServer's settings too.
        return found.format != "triton"

    def is_configured_by_us(self, settings: Settings) -> bool:
        return settings.mlserver_runtime == AUTO


@dataclass(frozen=True)
class ModelSettings:
    """One model-settings.json."""

    path: str
    document: dict[str, Any]

    @classmethod
    def read(cls, editor: LayoutEditor, path: str) -> "ModelSettings | None":
        """Return None if the file cannot be read. Raise ValueError if MLServer could not parse it."""
        if (document := editor.json_object(path)) is None:
            return None
        settings = cls(path, document)
        if not isinstance(document.get("parameters") or {}, dict):
            raise ValueError("parameters must be an object")
        texts = (
            document.get("name", ""),
            document.get("implementation", ""),
            settings.parameters.get("uri") or "",
        )
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("name, implementation and parameters.uri must be strings")
        return settings

    @property
    def parameters(self) -> dict[str, Any]:
        return self.document.get("parameters") or {}

    @property
    def has_unquoted_version(self) -> bool:
        return not isinstance(self.parameters.get("version"), str | None)

    def resolve(self, uri: object) -> str | None:
        """Return the path in DEST that a parameter refers to, or None if it points elsewhere."""
        uri = str(uri or ".").removeprefix("file://")
        uri_path = posixpath.normpath(posixpath.join(_MOUNT, directory_of(self.path), uri))
        inside = "://" not in uri and f"{uri_path}/".startswith(f"{_MOUNT}/")
        return uri_path[len(_MOUNT) + 1 :] if inside else None

    def with_parameters(self, **changes: str) -> bytes:
        """Return the file's new content, with these parameters changed."""
        return _encode_settings(self.document | {"parameters": self.parameters | changes})


def _encode_settings(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _settings_paths(editor: LayoutEditor) -> list[str]:
    """Return the settings files that MLServer finds: at any depth, but not in hidden directories."""
    return [path for path in editor.named(SETTINGS_FILE) if "/." not in f"/{path}"]


def _uri_path_in_invalid(editor: LayoutEditor, path: str) -> str | None:
    """Return the path that an invalid settings file seems to give as its uri, if that path exists."""
    content = editor.read_config(path) or b""
    text = content.decode(json.detect_encoding(content), "replace")
    uri = re.search(r"""["']uri["']\s*:\s*["']([^"'\n]+)["']""", text)
    uri_path = ModelSettings(path, {}).resolve(uri[1].replace("\\", "/")) if uri else None
    return uri_path if uri_path is not None and editor.exists(uri_path) else None


def _valid_settings(editor: LayoutEditor) -> list[ModelSettings]:
    found = []
    for path in _settings_paths(editor):
        try:
            settings = ModelSettings.read(editor, path)
        except ValueError:
            continue
        found += [settings] if settings else []
    return found


def _runtime_of(editor: LayoutEditor, model: ModelSettings) -> str | None:
    return runtimes.short_name(model.document.get("implementation", "")) or configured_runtime(editor)


def _uri_path(model: ModelSettings) -> str | None:
    return model.resolve(model.parameters.get("uri"))


def _parse_settings(editor: LayoutEditor, report: LoadReport, paths: list[str]) -> None:
    for path in paths:
        report.opens(path, "json")
        try:
            model = ModelSettings.read(editor, path)
        except ValueError as error:
            fix = "correct it, and save it as UTF-8 with no byte order mark."
            report.error("invalid-config", f"{path} is not valid: {error}", fix, path)
            continue
        if model and model.has_unquoted_version:
            message = f"{path} is not valid: parameters.version must be a string"
            report.error("unquoted-version", message, "put the version in quotes.", path)


def _falls_back(editor: LayoutEditor, parsed: LoadReport) -> bool:
    """Whether a model still loads from MLServer's variables, when it ignores every settings file."""
    can_be_repaired = all(error.code in ("byte-order-mark", "unquoted-version") for error in parsed.errors)
    if editor.settings.mlserver_runtime == AUTO or (can_be_repaired and not configured_runtime(editor)):
        return False
    default = check_server(editor, runtimes.check_default_model)
    if not default.opened or default.errors:
        return False
    # What loads in their place must be the model that the settings mean, and not an older one beside it.
    meant = (_uri_path_in_invalid(editor, error.path) for error in parsed.errors if error.path)
    return all(uri_path in (None, "", *default.opened) for uri_path in meant)


def _check_model(editor: LayoutEditor, report: LoadReport, model: ModelSettings) -> None:
    runtime, directory, uri_path = _runtime_of(editor, model), directory_of(model.path), _uri_path(model)
    if name := model.document.get("name") or name_of(directory):
        report.models.append(Model(name=name, path=directory or ".", backend=runtime))
    for key in ("environment_tarball", "environment_path"):
        path = model.resolve(model.parameters[key]) if model.parameters.get(key) else None
        report.brings_libraries |= bool(model.parameters.get(key))
        if path and not editor.exists(path):
            report_broken_reference(report, model.path, path)
    extra = model.parameters.get("extra")
    if uri_path is None or (
        runtime == HUGGING_FACE and isinstance(extra, dict) and extra.get("pretrained_model")
    ):
        return
    if not editor.exists(uri_path):
        # A custom runtime may interpret its uri in any way.
        add_finding = report.error if runtime in (*FILE_RUNTIMES, MLFLOW) else report.warn
        fix = "correct parameters.uri, which is relative to that file, or upload the model."
        code = (
            "windows-path"
            if editor.exists(uri_path.replace("\\", "/").removeprefix("./"))
            else "missing-file"
        )
        add_finding(code, f"{model.path} points at {uri_path}, which is not there", fix, model.path)
    elif runtime:
        runtimes.check_runtime(editor, report, runtime, uri_path)
    elif not uri_path:
        runtimes.check_default_model(editor, report)
    else:
        fix = "add it, unless the server has MLSERVER_MODEL_IMPLEMENTATION."
        report.note("missing-setting", f"{model.path} names no implementation", fix, model.path)


def _warn_of_unserved(editor: LayoutEditor, report: LoadReport, paths: list[str]) -> None:
    """Warn of a repository's models that have no settings file, which MLServer skips silently."""
    if SETTINGS_FILE in paths:
        return
    described = {path.partition("/")[0] for path in (*paths, *report.opened)}
    found = editor.named("MLmodel", *runtimes.FORMATS_BY_NAME)
    if directories := sorted({path.partition("/")[0] for path in found if "/" in path} - described):
        message = (
            f"MLServer will not serve the models in {listed(directories)}, which have no {SETTINGS_FILE}"
        )
        report.warn("missing-setting", message, "add one to each that should be served.")


def _needs_uri(editor: LayoutEditor, model: ModelSettings) -> bool:
    """Whether a nested model's stock runtime finds its file only in the model's own directory."""
    runtime, directory = _runtime_of(editor, model), directory_of(model.path)
    if not directory or model.parameters.get("uri") or runtime not in (*FILE_RUNTIMES, MLFLOW):
        return False
    names = FILE_RUNTIMES[runtime].names if runtime in FILE_RUNTIMES else ("MLmodel",)
    return any(join(directory, name) in editor.files for name in names)


def _corrected_parameters(editor: LayoutEditor, model: ModelSettings) -> dict[str, str]:
    changes = {}
    if type(version := model.parameters.get("version")) is int:
        changes["version"] = str(version)
    uri = str(model.parameters.get("uri"))
    repaired = uri.replace("\\", "/")
    if repaired != uri and (uri_path := model.resolve(repaired)) is not None and editor.exists(uri_path):
        changes["uri"] = repaired
    return changes


def _rename_for(editor: LayoutEditor, model: ModelSettings) -> dict[str, str]:
    """Return the move that gives the one model file in the uri's directory a name that the runtime tries."""
    runtime, directory = FILE_RUNTIMES.get(_runtime_of(editor, model) or ""), _uri_path(model)
    if not runtime or directory is None or set(runtime.names) & set(names := editor.files_in(directory)):
        return {}
    files = [join(directory, name) for name in names[:_MAX_OPENED_FILES]]
    file = at_most_one([file for file in files if editor.format_of(file) == runtime.format], "model files")
    if not file or likelier_model(editor, file):
        return {}
    return {file: join(directory, loadable_name(editor, file, runtime.format, runtime.names))}
