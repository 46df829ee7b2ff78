"""What Triton would say of a repository. By default it exits if any one model fails."""

from initializer.core.layout import Model
from initializer.core.paths import LOST_AND_FOUND, join
from initializer.layouts.draft import Draft
from initializer.layouts.formats.triton_config import Config
from initializer.layouts.missing import report_missing
from initializer.layouts.names import folder_of, listed, place
from initializer.layouts.recognition import triton_models
from initializer.layouts.servers._triton_model import CONFIG, TritonModel
from initializer.layouts.verdict import Verdict

_ARRANGE = "set --server triton to have it arranged"


def check(draft: Draft, verdict: Verdict) -> None:
    found = triton_models(draft)
    if not any(folder and not folder_of(folder) for folder in found) and not _has_named_backend(draft):
        _report_no_repository(draft, verdict, found)
        return
    models = [TritonModel(draft, folder) for folder in draft.folders_in("")]
    for model in models:
        _check_model(draft, verdict, model)
    served = {model.name: model.versions_served for model in verdict.models}
    for model in models:
        _check_steps(draft, verdict, model, served)
    for name in sorted(draft.tree.foreign):
        if name.endswith("/") and not draft.is_folder(name[:-1]):
            message = f"the destination already holds {name}, which Triton will take for a model"
            if name == f"{LOST_AND_FOUND}/" or name.startswith("."):
                fix = "mount the volume with a subPath, or use a folder inside it as the repository."
                verdict.error("stray-folder", message, fix)
            else:
                verdict.warn("stray-folder", message, "remove it unless it is one.")


def _has_named_backend(draft: Draft) -> bool:
    """A folder such as `echo.identity` names its backend, and needs no file that we know."""
    return any("." in name[1:] and TritonModel(draft, name).versions for name in draft.folders_in(""))


def _report_no_repository(draft: Draft, verdict: Verdict, found: list[str]) -> None:
    if found == [""]:
        message = "this is one model's folder, and Triton needs the repository around it"
        verdict.error("too-deep", message, f"point the URI one level up, or {_ARRANGE}.")
    elif found:
        repositories = sorted({place(folder_of(folder)) for folder in found})
        message = f"the models are in {listed(repositories)}, and Triton looks only in the top folder"
        verdict.error("too-shallow", message, "point the URI, or the server's --model-repository, there.")
    else:
        near = draft.model_files("onnx", "tensorrt", "torchscript")
        report_missing(draft, verdict, "", "model in the form NAME/1/model.onnx", near)


def _check_model(draft: Draft, verdict: Verdict, model: TritonModel) -> None:
    name, config = model.folder, model.config
    if not model.has_config and not model.versions:
        fix = "move it out of the repository, or leave it out with STORAGE_IGNORE_PATTERNS."
        message = f"Triton takes every folder for a model, and {name}/ has no {CONFIG} and no version folder"
        verdict.error("stray-folder", message, fix, name)
        return
    served = config.policy.served(model.versions) if config else None
    verdict.models.append(
        Model(
            name=name,
            path=name,
            backend=model.backend,
            versions_present=tuple(model.versions),
            versions_served=served,
            version_policy=str(config.policy) if config else None,
        )
    )
    if model.fault:
        message = f"{model.config_path} is not valid protobuf text: {model.fault}"
        verdict.error("invalid-config", message, "correct it.", model.config_path)
    if not model.versions:
        fix = f"put its files in {name}/1/ (a number with no leading zero)."
        verdict.error("no-version", f"the model {name} has no version folder", fix, name)
    elif config:
        _check_config(verdict, model, config)
        _check_versions(draft, verdict, model, config)


def _check_config(verdict: Verdict, model: TritonModel, config: Config) -> None:
    name, path = model.folder, model.config_path
    if config.name and config.name != name:
        message = f"{path} names the model {config.name}, and its folder is {name}"
        verdict.error("name-mismatch", message, "make the two the same, or remove the name field.", path)
    if not model.backend:
        fix = f"set backend in {path}, or give the model file its usual name, such as model.onnx."
        verdict.error("no-backend", f"Triton cannot tell which backend the model {name} needs", fix, name)
    if config.unknown_fields:
        message = f"{path} has fields that Triton may refuse: {listed(config.unknown_fields)}"
        verdict.warn("unknown-field", message, "check their spelling.", path)


def _check_versions(draft: Draft, verdict: Verdict, model: TritonModel, config: Config) -> None:
    name, policy = model.folder, config.policy
    served = policy.served(model.versions)
    choose = f"set --version-policy (STORAGE_VERSION_POLICY), or version_policy in {model.config_path}"
    has = f"the model {name} has versions {listed(model.versions)}"
    if not served:
        verdict.error("no-version", f"{has}, and its policy ({policy}) serves none", f"{choose}.", name)
        return
    if unserved := [version for version in model.versions if version not in served]:
        message = f"{has}, and its policy ({policy}) leaves {listed(unserved)} unreachable"
        verdict.warn("unserved-versions", message, f"to serve every version, {choose}, to all.", name)
    if policy.kind == "specific" and (absent := [n for n in policy.numbers if n not in model.versions]):
        message = f"{has}, and its policy asks for {listed(absent)} too"
        verdict.warn("absent-versions", message, f"upload them, or {choose}.", name)
    for version, folder in model.versions.items():
        report = verdict.error if version in served else verdict.warn
        if not draft.is_folder(folder):
            message = f"Triton takes a folder in {name}/ that starts with {version} for {folder}/"
            report("no-version", message, "name each version folder with a number alone.", name)
        elif model.lacks_file(folder):
            holds = listed([*draft.files_in(folder), *draft.folders_in(folder)])
            message = (
                f"{folder}/ has no {model.file_names[0]} for the {model.backend} backend; it holds {holds}"
            )
            report("no-model-file", message, "upload or rename it, or set default_model_filename.", folder)
        elif version in served and model.file_names:
            _check_format(draft, verdict, model, folder)


def _check_format(draft: Draft, verdict: Verdict, model: TritonModel, folder: str) -> None:
    path = join(folder, model.file_names[0])
    if path.endswith(".onnx"):
        verdict.opens(path, "onnx")
    elif path.endswith(".pt") and join(folder, "model.py") not in draft.files:
        verdict.opens(path, "torchscript")


def _check_steps(
    draft: Draft, verdict: Verdict, model: TritonModel, served: dict[str, tuple[int, ...] | None]
) -> None:
    for name, version in model.config.steps if model.config else ():
        needs = f"the ensemble {model.folder} needs"
        if name not in served and f"{name}/" not in draft.tree.foreign:
            # The server may have a second repository.
            fix = "add it, unless another --model-repository has it."
            verdict.warn("missing-step", f"{needs} the model {name}, which is not here", fix, model.folder)
        elif version > 0 and (versions := served.get(name)) and version not in versions:
            message = f"{needs} version {version} of {name}, which serves only {listed(versions)}"
            verdict.error("missing-step", message, "upload it, and set --version-policy all.", model.folder)
