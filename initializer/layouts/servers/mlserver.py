"""MLServer loads every model-settings.json below its folder, or else one model that variables describe."""

import json
import posixpath
from typing import Any

from initializer.core.layout import Model
from initializer.core.paths import join
from initializer.layouts.draft import Draft
from initializer.layouts.formats.detection import format_of, model_files
from initializer.layouts.names import folder_of, name_of, suffix_of
from initializer.layouts.servers import _steps
from initializer.layouts.verdict import Verdict

_SETTINGS = "model-settings.json"
# By format: the runtime, and the names that it tries in a folder.
_RUNTIMES = {
    "pickle": ("mlserver_sklearn.SKLearnModel", ("model.joblib", "model.pickle", "model.pkl")),
    "xgboost": ("mlserver_xgboost.XGBoostModel", ("model.bst", "model.json", "model.ubj")),
    "lightgbm": ("mlserver_lightgbm.LightGBMModel", ("model.bst",)),
}
_MLFLOW_RUNTIME = "mlserver_mlflow.MLflowRuntime"
_FORMATS = {runtime: format for format, (runtime, _) in _RUNTIMES.items()}
_NAMES = tuple(name for _, names in _RUNTIMES.values() for name in names)
# Where KServe and Seldon mount DEST.
_MOUNT = "/mnt/models"
_MOST_OPENED = 64


def arrange(draft: Draft) -> None:
    if _settings_files(draft):
        # It finds models at any depth, but its own settings.json only at the top.
        top = draft.folders_in("")
        if len(top) == 1 and not draft.files_in("") and f"{top[0]}/settings.json" in draft.files:
            _steps.lift(draft, top, "folders")
        moves = {old: new for path in _settings_files(draft) for old, new in _rename_for(draft, path).items()}
        draft.move(moves, "the runtime opens this name")
    elif descriptions := draft.named("MLmodel"):
        _steps.lift(draft, map(folder_of, descriptions), "MLflow models")
        _write_settings(draft, _MLFLOW_RUNTIME, ".")
    elif file := _steps.lift_model_file(draft, *_RUNTIMES, names=_known_names(draft)):
        format = _format(draft, file)
        name = file if file in _RUNTIMES[format][1] else _usual_name(draft, file, format)
        _steps.rename(draft, file, name)
        _write_settings(draft, _RUNTIMES[format][0], f"./{name}")


def check(draft: Draft, verdict: Verdict) -> None:
    paths = _settings_files(draft)
    for path in paths:
        try:
            _check_model(draft, verdict, path)
        except ValueError as error:
            fix = "correct it, and save it as UTF-8 with no byte order mark."
            verdict.error("invalid-config", f"{path} is not valid: {error}", fix, path)
    if len(paths) > 1:
        verdict.file = None
    if not paths and _SETTINGS not in draft.tree.foreign:
        _check_without_settings(draft, verdict)


def _settings_files(draft: Draft) -> list[str]:
    # Its search passes over hidden folders.
    return [path for path in draft.named(_SETTINGS) if "/." not in f"/{path}"]


def _known_names(draft: Draft) -> list[str]:
    """The usual names settle a choice only within one runtime, and a model.json may be anything."""
    paths = [p for p in draft.named(*_NAMES) if draft.head(p) is None or format_of(draft, p) in _RUNTIMES]
    if len({_format(draft, path) for path in paths}) > 1:
        return []
    return [name for name in _NAMES if name in map(name_of, paths)]


def _format(draft: Draft, path: str) -> str:
    format = format_of(draft, path)
    guess = {".json": "xgboost", ".txt": "lightgbm"}.get(suffix_of(path), "pickle")
    return format if format in _RUNTIMES else guess


def _usual_name(draft: Draft, path: str, format: str) -> str:
    return _steps.booster_name(draft, path) if format == "xgboost" else _RUNTIMES[format][1][0]


def _write_settings(draft: Draft, runtime: str, uri: str) -> None:
    # With no name here, the one that KServe or Seldon puts in MLSERVER_MODEL_NAME holds.
    name = {"name": draft.settings.model_name} if draft.settings.model_name else {}
    settings = name | {"implementation": runtime, "parameters": {"uri": uri}}
    content = json.dumps(settings, indent=2).encode() + b"\n"
    draft.write({_SETTINGS: content}, "tells MLServer the runtime and the file")


def _read_settings(draft: Draft, path: str) -> tuple[dict[str, Any], str | None]:
    """The settings, and the path that their uri means if that is in the model."""
    if (settings := draft.json_object(path)) is None:
        return {}, None
    parameters = settings.get("parameters") or {}
    uri = (parameters.get("uri") or ".") if isinstance(parameters, dict) else None
    if not all(
        isinstance(v, str) for v in (uri, settings.get("name", ""), settings.get("implementation", ""))
    ):
        raise ValueError("name, implementation and parameters.uri must be strings")
    uri = str(uri).removeprefix("file://")
    target = posixpath.normpath(posixpath.join(_MOUNT, folder_of(path), uri))
    inside = "://" not in uri and f"{target}/".startswith(f"{_MOUNT}/")
    return settings, target[len(_MOUNT) + 1 :] if inside else None


def _rename_for(draft: Draft, path: str) -> dict[str, str]:
    """Where settings name only a folder, the one model file in it gets a name that the runtime tries."""
    try:
        settings, folder = _read_settings(draft, path)
    except ValueError:
        return {}
    format = _FORMATS.get(settings.get("implementation", ""))
    if not format or folder is None or set(_RUNTIMES[format][1]) & set(names := draft.files_in(folder)):
        return {}
    files = [join(folder, name) for name in names[:_MOST_OPENED]]
    file = _steps.only([file for file in files if format_of(draft, file) == format], "model files")
    return {file: join(folder, _usual_name(draft, file, format))} if file else {}


def _check_model(draft: Draft, verdict: Verdict, path: str) -> None:
    settings, target = _read_settings(draft, path)
    runtime, folder = settings.get("implementation"), folder_of(path)
    if name := settings.get("name") or name_of(folder):
        verdict.models.append(Model(name=name, path=folder or ".", backend=runtime))
    if target is None:
        return
    if not runtime:
        fix = "add it, unless the server has MLSERVER_MODEL_IMPLEMENTATION."
        verdict.warn("missing-setting", f"{path} names no implementation", fix, path)
    format = _FORMATS.get(runtime or "")
    if not draft.exists(target):
        # A runtime of the user's own may mean anything by its uri.
        report = verdict.error if format or runtime == _MLFLOW_RUNTIME else verdict.warn
        fix = "correct parameters.uri, which is relative to that file, or upload the model."
        report("missing-file", f"{path} points at {target}, which is not there", fix, path)
    elif format and target in draft.files:
        _steps.expect_format(draft, verdict, target, format)
        verdict.file = target
    elif format:
        verdict.file = _steps.expect_file(draft, verdict, target, _RUNTIMES[format][1], format)
    elif runtime == _MLFLOW_RUNTIME:
        _check_mlflow(draft, verdict, target)


def _check_mlflow(draft: Draft, verdict: Verdict, folder: str) -> None:
    from initializer.layouts.servers import mlflow

    mlflow.check(draft, verdict, folder)


def _check_without_settings(draft: Draft, verdict: Verdict) -> None:
    if draft.named("MLmodel"):
        runtime = _MLFLOW_RUNTIME
        _check_mlflow(draft, verdict, "")
    elif files := model_files(draft, *_RUNTIMES):
        format = _format(draft, files[0])
        runtime, names = _RUNTIMES[format]
        verdict.file = _steps.expect_file(draft, verdict, "", names, format)
    else:
        wanted = f"{_SETTINGS}, and no scikit-learn, XGBoost, LightGBM or MLflow model to write one for"
        _steps.report_missing(draft, verdict, "", wanted)
        return
    if not verdict.errors:
        verdict.note(
            "missing-setting",
            f"there is no {_SETTINGS}, so MLServer needs MLSERVER_MODEL_IMPLEMENTATION={runtime} "
            "and MLSERVER_MODEL_URI",
            "KServe and Seldon Core 1 set both. Elsewhere, --server mlserver writes the file.",
        )
