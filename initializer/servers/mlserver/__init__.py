"""MLServer loads every model-settings.json below its folder, or else one model that its variables describe.

KServe and Seldon choose the runtime with MLSERVER_MODEL_IMPLEMENTATION, and an `implementation` in a
settings file would override it. So one is written only when the user asks, with the runtime "auto".
"""

from dataclasses import replace
from functools import partial

from initializer.core.layout import Model
from initializer.core.paths import join
from initializer.layout import arrange as arranging
from initializer.layout.editor import Draft
from initializer.layout.missing import report_dangling
from initializer.layout.names import folder_of, listed, name_of
from initializer.layout.report import Verdict, judge
from initializer.servers.mlserver import default_model, runtimes, settings
from initializer.servers.mlserver.default_model import AUTO, configured_runtime
from initializer.servers.mlserver.runtimes import FILE_RUNTIMES, HUGGING_FACE, MLFLOW
from initializer.servers.mlserver.settings import ModelSettings

_MOST_OPENED = 64


def check(draft: Draft, verdict: Verdict) -> None:
    paths = settings.find_all(draft)
    verdict.brings_libraries = "environment.tar.gz" in draft.files
    if "settings.json" in draft.files:
        verdict.opens("settings.json", "json")
    if not paths:
        if settings.NAME not in draft.tree.foreign:
            default_model.check(draft, verdict)
        return
    parsed = judge(draft, partial(_parse_settings, paths=paths))
    if len({error.path for error in parsed.errors}) == len(paths) and _falls_back(draft, parsed):
        fix = "correct the file. Until then MLServer ignores it, and goes by its variables."
        verdict.findings += (replace(error, severity="warning", fix=fix) for error in parsed.errors)
        default_model.check(draft, verdict)
        return
    verdict.findings += parsed.findings
    verdict.opened |= parsed.opened
    for model in settings.read_valid(draft):
        _check_model(draft, verdict, model)
    if len(paths) > 1:
        verdict.file = None
    _warn_of_unserved(draft, verdict, paths)


def arrange(draft: Draft) -> None:
    if not settings.find_all(draft):
        default_model.arrange(draft)
        return
    # It finds models at any depth, but its own settings.json only at the top.
    top = draft.folders_in("")
    if len(top) == 1 and not draft.files_in("") and f"{top[0]}/settings.json" in draft.files:
        arranging.lift(draft, top, "folders")
    moves: dict[str, str] = {}
    edits, logged = {}, []
    for model in settings.read_valid(draft):
        moves |= _rename_for(draft, model)
        if changes := _corrected_parameters(draft, model):
            edits[model.path] = model.with_parameters(**changes)
        if _runtime_of(draft, model) == MLFLOW and (folder := _target(model)) is not None:
            logged.append(folder)
    runtimes.mend_mlflow(draft, logged)
    draft.move(moves, "the runtime opens this name")
    draft.write(edits, "MLServer needs a quoted version, and / between folders")


def complete(draft: Draft) -> None:
    if settings.find_all(draft):
        edits = {
            m.path: m.with_parameters(uri=".") for m in settings.read_valid(draft) if _needs_uri(draft, m)
        }
        draft.write(edits, "with no uri, MLSERVER_MODEL_URI would point this model at the top folder")
        return
    configured, name = draft.settings.mlserver_runtime, draft.settings.model_name
    if settings.NAME in draft.tree.foreign or configured not in (None, AUTO):
        return
    # With no name here, the one that KServe or Seldon puts in MLSERVER_MODEL_NAME holds.
    document: dict[str, object] = {"name": name} if name else {}
    runtime, answer = default_model.guess(draft)
    if configured == AUTO and runtime and not answer.errors:
        document |= {
            "implementation": runtime,
            "parameters": {"uri": f"./{answer.file}" if answer.file else "."},
        }
    if document:
        draft.write({settings.NAME: settings.encoded(document)}, "describes the model to MLServer")


def _runtime_of(draft: Draft, model: ModelSettings) -> str | None:
    return runtimes.canonical(model.document.get("implementation", "")) or configured_runtime(draft)


def _target(model: ModelSettings) -> str | None:
    return model.resolve(model.parameters.get("uri"))


def _parse_settings(draft: Draft, verdict: Verdict, paths: list[str]) -> None:
    for path in paths:
        verdict.opens(path, "json")
        try:
            model = ModelSettings.read(draft, path)
        except ValueError as error:
            fix = "correct it, and save it as UTF-8 with no byte order mark."
            verdict.error("invalid-config", f"{path} is not valid: {error}", fix, path)
            continue
        if model and model.has_unquoted_version:
            message = f"{path} is not valid: parameters.version must be a string"
            verdict.error("unquoted-version", message, "put the version in quotes.", path)


def _falls_back(draft: Draft, parsed: Verdict) -> bool:
    """Whether a model still loads when MLServer passes over every settings file as invalid."""
    can_be_mended = all(error.code in ("byte-order-mark", "unquoted-version") for error in parsed.errors)
    if draft.settings.mlserver_runtime == AUTO or (can_be_mended and not configured_runtime(draft)):
        return False
    default = judge(draft, default_model.check)
    if not default.opened or default.errors:
        return False
    # What loads in their place must be the model that the settings mean, and not an older one beside it.
    meant = (settings.stated_target(draft, error.path) for error in parsed.errors if error.path)
    return all(target in (None, "", *default.opened) for target in meant)


def _check_model(draft: Draft, verdict: Verdict, model: ModelSettings) -> None:
    runtime, folder, target = _runtime_of(draft, model), folder_of(model.path), _target(model)
    if name := model.document.get("name") or name_of(folder):
        verdict.models.append(Model(name=name, path=folder or ".", backend=runtime))
    for key in ("environment_tarball", "environment_path"):
        path = model.resolve(model.parameters[key]) if model.parameters.get(key) else None
        verdict.brings_libraries |= bool(model.parameters.get(key))
        if path and not draft.exists(path):
            report_dangling(verdict, model.path, path)
    extra = model.parameters.get("extra")
    if target is None or (
        runtime == HUGGING_FACE and isinstance(extra, dict) and extra.get("pretrained_model")
    ):
        return
    if not draft.exists(target):
        # A runtime of the user's own may mean anything by its uri.
        report = verdict.error if runtime in (*FILE_RUNTIMES, MLFLOW) else verdict.warn
        fix = "correct parameters.uri, which is relative to that file, or upload the model."
        code = (
            "windows-path" if draft.exists(target.replace("\\", "/").removeprefix("./")) else "missing-file"
        )
        report(code, f"{model.path} points at {target}, which is not there", fix, model.path)
    elif runtime:
        runtimes.follow(draft, verdict, runtime, target)
    elif not target:
        default_model.check(draft, verdict)
    else:
        fix = "add it, unless the server has MLSERVER_MODEL_IMPLEMENTATION."
        verdict.note("missing-setting", f"{model.path} names no implementation", fix, model.path)


def _warn_of_unserved(draft: Draft, verdict: Verdict, paths: list[str]) -> None:
    """In a repository of models, a folder that has lost its settings is passed over in silence."""
    if settings.NAME in paths:
        return
    described = {path.partition("/")[0] for path in (*paths, *verdict.opened)}
    found = draft.named("MLmodel", *runtimes.TELLING_NAMES)
    if folders := sorted({path.partition("/")[0] for path in found if "/" in path} - described):
        message = f"MLServer will not serve the models in {listed(folders)}, which have no {settings.NAME}"
        verdict.warn("missing-setting", message, "add one to each that should be served.")


def _needs_uri(draft: Draft, model: ModelSettings) -> bool:
    """Whether a nested model's stock runtime finds its file only in the model's own folder."""
    runtime, folder = _runtime_of(draft, model), folder_of(model.path)
    if not folder or model.parameters.get("uri") or runtime not in (*FILE_RUNTIMES, MLFLOW):
        return False
    names = FILE_RUNTIMES[runtime].names if runtime in FILE_RUNTIMES else ("MLmodel",)
    return any(join(folder, name) in draft.files for name in names)


def _corrected_parameters(draft: Draft, model: ModelSettings) -> dict[str, str]:
    changes = {}
    if type(version := model.parameters.get("version")) is int:
        changes["version"] = str(version)
    uri = str(model.parameters.get("uri"))
    mended = uri.replace("\\", "/")
    if mended != uri and (target := model.resolve(mended)) is not None and draft.exists(target):
        changes["uri"] = mended
    return changes


def _rename_for(draft: Draft, model: ModelSettings) -> dict[str, str]:
    """Where settings name only a folder, the one model file in it gets a name that the runtime tries."""
    runtime, folder = FILE_RUNTIMES.get(_runtime_of(draft, model) or ""), _target(model)
    if not runtime or folder is None or set(runtime.names) & set(names := draft.files_in(folder)):
        return {}
    files = [join(folder, name) for name in names[:_MOST_OPENED]]
    file = arranging.only([file for file in files if draft.format_of(file) == runtime.format], "model files")
    if not file or arranging.likelier_model(draft, file):
        return {}
    return {file: join(folder, runtime.name_for(draft, file))}
