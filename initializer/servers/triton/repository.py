"""What Triton would say of a repository. By default it exits if any one model fails."""

from initializer.core.layout import Model
from initializer.core.paths import LOST_AND_FOUND
from initializer.core.text import human_size
from initializer.layout.editor import Draft
from initializer.layout.missing import report_missing
from initializer.layout.names import folder_of, listed, place
from initializer.layout.recognition import triton_models
from initializer.layout.report import Verdict
from initializer.servers.triton import ensembles, files
from initializer.servers.triton.config import Config
from initializer.servers.triton.model import (
    ALL_CONFIGS_LIMIT,
    CONFIG,
    LONGEST_CONFIG,
    TritonModel,
    is_mounted_model,
    models_of,
)
from initializer.servers.triton.version_policy import VersionPolicy


def check(draft: Draft, verdict: Verdict) -> None:
    if not is_repository(draft):
        _report_no_repository(draft, verdict)
        return
    models = models_of(draft)
    for model in models:
        _check_model(draft, verdict, model)
    ensembles.check(draft, verdict, models)
    _check_asked_versions(draft, verdict, models)
    if not is_mounted_model(draft):
        _check_foreign_folders(draft, verdict)


def is_repository(draft: Draft) -> bool:
    """Whether the top of the tree is where Triton should look, or is one mounted model."""
    if is_mounted_model(draft) or any(folder and not folder_of(folder) for folder in triton_models(draft)):
        return True
    # A directory such as `echo.identity` names its backend, and needs no file that we know.
    return any("." in name[1:] and TritonModel(draft, name).versions for name in draft.folders_in(""))


def _report_no_repository(draft: Draft, verdict: Verdict) -> None:
    if (found := triton_models(draft)) == [""]:
        message = "this is one model's folder, and Triton needs the repository around it"
        fix = "point the URI one level up, or set --server triton to have it arranged."
        verdict.error("too-deep", message, fix)
    elif found:
        repositories = sorted({place(folder_of(folder)) for folder in found})
        message = f"the models are in {listed(repositories)}, and Triton looks only in the top folder"
        verdict.error("too-shallow", message, "point the URI, or the server's --model-repository, there.")
    else:
        near = draft.model_files("onnx", "tensorrt", "torchscript")
        report_missing(draft, verdict, "", "model in the form NAME/1/model.onnx", near)


def _check_asked_versions(draft: Draft, verdict: Verdict, models: list[TritonModel]) -> None:
    """--version-policy applies to every model, so a version that it names must be in one of them at least."""
    if not draft.settings.version_policy or draft.tree.one_of_several or verdict.errors:
        return
    policy = VersionPolicy.parse(draft.settings.version_policy)
    present = {version for model in models for version in model.versions}
    if policy.kind == "specific" and (absent := [n for n in policy.numbers if n not in present]):
        message = f"--version-policy asks for version {listed(absent)}, which no model has"
        verdict.error("absent-versions", message, "upload it, or correct STORAGE_VERSION_POLICY.")


def _check_foreign_folders(draft: Draft, verdict: Verdict) -> None:
    for name in sorted(draft.tree.foreign):
        if name.endswith("/") and not draft.is_folder(name[:-1]):
            message = f"the destination already holds {name}, which Triton will take for a model"
            if name == f"{LOST_AND_FOUND}/" or name.startswith("."):
                fix = "mount the volume with a subPath, or use a folder inside it as the repository."
                verdict.error("stray-folder", message, fix)
            else:
                verdict.warn("stray-folder", message, "remove it unless it is one.")


def _check_model(draft: Draft, verdict: Verdict, model: TritonModel) -> None:
    name, config = model.name, model.config
    if not model.has_config and not model.versions:
        fix = "move it out of the repository, or leave it out with STORAGE_IGNORE_PATTERNS."
        message = f"Triton takes every folder for a model, and {name}/ has no {CONFIG} and no version folder"
        verdict.error("stray-folder", message, fix, name)
        return
    verdict.models.append(
        Model(
            name=name,
            path=model.folder or ".",
            backend=model.backend,
            versions_present=tuple(model.versions),
            versions_served=model.served,
            version_policy=str(config.policy) if config else None,
        )
    )
    _open_config(draft, verdict, model)
    if not model.versions:
        fix = f"put its files in {name}/1/ (a number with no leading zero)."
        verdict.error("no-version", f"the model {name} has no version folder", fix, model.folder or None)
    elif config:
        _check_config(draft, verdict, model, config)
        _check_versions(draft, verdict, model, config)
        files.open_named_files(draft, verdict, model, config)
        files.pass_over_unserved(draft, verdict, model, config)


def _open_config(draft: Draft, verdict: Verdict, model: TritonModel) -> None:
    path = model.config_path
    # An empty config is as good as none.
    if draft.files.get(path):
        verdict.opens(path)
    if model.is_oversized:
        limits = f"{human_size(LONGEST_CONFIG)} each and {human_size(ALL_CONFIGS_LIMIT)} in all"
        verdict.unchecked(path, f"Triton's configs are read up to {limits}")
    elif model.fault:
        message = f"{path} is not valid protobuf text: {model.fault}"
        if model.has_byte_order_mark:
            verdict.error("byte-order-mark", message, "save it as UTF-8 with no byte order mark.", path)
        else:
            verdict.error("invalid-config", message, "correct it.", path)


def _check_config(draft: Draft, verdict: Verdict, model: TritonModel, config: Config) -> None:
    name, path, asked = model.name, model.config_path, draft.settings.model_name
    if config.name and config.name != name:
        message = f"{path} names the model {config.name[:200]}, and its folder is {name}"
        verdict.error("name-mismatch", message, "make the two the same, or remove the name field.", path)
    elif config.name and asked not in (None, name) and model.folder and draft.origin(path) == CONFIG:
        message = f"--model-name is {asked}, but {CONFIG} names the model {name}, so it is served as {name}"
        verdict.warn("name-mismatch", message, "make the two the same, or remove the name field.", path)
    if not model.backend:
        fix = f"set backend in {path}, or give the model file its usual name, such as model.onnx."
        message = f"Triton cannot tell which backend the model {name} needs"
        verdict.error("no-backend", message, fix, model.folder or None)
    for wrong, meant in config.misspelt:
        verdict.error(
            "unknown-field", f"{path} has {wrong}, which Triton does not know", f"write {meant}.", path
        )
    if config.unknown:
        message = f"{path} has names that only a newer Triton may know: {listed(config.unknown)}"
        verdict.warn("unknown-field", message, "check their spelling.", path)
    # A misspelt field leaves gaps that would be reported as faults of their own.
    for fault in () if config.misspelt else config.faults:
        verdict.error("invalid-config", f"Triton refuses {path}: {fault}", "correct it.", path)


def _check_versions(draft: Draft, verdict: Verdict, model: TritonModel, config: Config) -> None:
    policy, served, path = config.policy, set(model.served or ()), model.folder or None
    choose = f"set --version-policy (STORAGE_VERSION_POLICY), or version_policy in {model.config_path}"
    has = f"the model {model.name} has versions {listed(model.versions)}"
    if not served:
        verdict.error("no-version", f"{has}, and its policy ({policy}) serves none", f"{choose}.", path)
        return
    if unserved := [version for version in model.versions if version not in served]:
        message = f"{has}, and its policy ({policy}) leaves {listed(unserved)} unreachable"
        verdict.warn("unserved-versions", message, f"to serve every version, {choose}, to all.", path)
    if policy.kind == "specific" and (absent := [n for n in policy.numbers if n not in model.versions]):
        message = f"{has}, and its policy asks for {listed(absent)} too"
        verdict.warn("absent-versions", message, f"upload them, or {choose}.", path)
    for version in sorted(served):
        if draft.is_folder(folder := model.versions[version]):
            files.open_version(draft, verdict, model, folder)
        else:
            message = f"Triton takes a folder in {model.name}/ that starts with {version} for {folder}/"
            verdict.error("no-version", message, "name each version folder with a number alone.", path)
