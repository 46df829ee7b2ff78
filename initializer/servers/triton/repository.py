"""Checks a Triton repository and its ensembles. By default, Triton exits if any one model fails to load."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence

from initializer.core.log import human_size
from initializer.core.manifest import Model
from initializer.core.paths import LOST_AND_FOUND
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import describe_directory, directory_of, listed
from initializer.layout.recognition import triton_models
from initializer.layout.report import LoadReport, report_missing
from initializer.servers.triton.config import Config, EnsembleStep, Tensor, VersionPolicy
from initializer.servers.triton.model import (
    CONFIG,
    MAX_PBTXT_BYTES,
    MAX_TOTAL_PBTXT_BYTES,
    TritonModel,
    ignore_unserved_versions,
    is_mounted_model,
    models_of,
    open_named_files,
    open_version,
)

# These backends never add a tensor to a config. With any other, a tensor that we do not see may exist.
_BACKENDS_WITH_FULL_CONFIG = ("ensemble", "pytorch", "fil", "identity")
_STEP_FIX = "make the ensemble's steps agree with their models' config.pbtxt."
_MAX_STEPS = 1000


def check_repository(editor: LayoutEditor, report: LoadReport) -> None:
    if not is_repository(editor):
        _report_no_repository(editor, report)
        return
    models = models_of(editor)
    for model in models:
        _check_model(editor, report, model)
    _check_ensembles(editor, report, models)
    _check_asked_versions(editor, report, models)
    if not is_mounted_model(editor):
        _check_foreign_directories(editor, report)


def is_repository(editor: LayoutEditor) -> bool:
    """Whether the top of the tree is where Triton should look, or is one mounted model."""
    if is_mounted_model(editor) or any(
        directory and not directory_of(directory) for directory in triton_models(editor)
    ):
        return True
    # A directory such as `echo.identity` names its backend, and needs no file that we know.
    return any("." in name[1:] and TritonModel(editor, name).versions for name in editor.directories_in(""))


def _report_no_repository(editor: LayoutEditor, report: LoadReport) -> None:
    if (found := triton_models(editor)) == [""]:
        message = "this is one model's directory, and Triton needs the repository around it"
        fix = "point the URI one level up, or set --server triton to have it arranged."
        report.error("too-deep", message, fix)
    elif found:
        repositories = sorted({describe_directory(directory_of(directory)) for directory in found})
        message = f"the models are in {listed(repositories)}, and Triton looks only in the top directory"
        report.error("too-shallow", message, "point the URI, or the server's --model-repository, there.")
    else:
        near = editor.model_files("onnx", "tensorrt", "torchscript")
        report_missing(editor, report, "", "model in the form NAME/1/model.onnx", near)


def _check_asked_versions(editor: LayoutEditor, report: LoadReport, models: list[TritonModel]) -> None:
    """Check that some model has each version in --version-policy, which applies to all of them."""
    if not editor.settings.version_policy or editor.tree.one_of_several or report.errors:
        return
    policy = VersionPolicy.parse(editor.settings.version_policy)
    present = {version for model in models for version in model.versions}
    if policy.kind == "specific" and (absent := [n for n in policy.numbers if n not in present]):
        message = f"--version-policy asks for version {listed(absent)}, which no model has"
        report.error("absent-versions", message, "upload it, or correct STORAGE_VERSION_POLICY.")


def _check_foreign_directories(editor: LayoutEditor, report: LoadReport) -> None:
    """Report the directories in DEST that we did not deliver, which Triton also takes for models."""
    for name in sorted(editor.tree.foreign):
        if name.endswith("/") and not editor.is_directory(name[:-1]):
            message = f"the destination already holds {name}, which Triton will take for a model"
            if name == f"{LOST_AND_FOUND}/" or name.startswith("."):
                fix = "mount the volume with a subPath, or use a directory inside it as the repository."
                report.error("stray-folder", message, fix)
            else:
                report.warn("stray-folder", message, "remove it unless it is one.")


def _check_model(editor: LayoutEditor, report: LoadReport, model: TritonModel) -> None:
    name, config = model.name, model.config
    if not model.has_config and not model.versions:
        fix = "move it out of the repository, or leave it out with STORAGE_IGNORE_PATTERNS."
        message = (
            f"Triton takes every directory for a model, and {name}/ has no {CONFIG} and no version directory"
        )
        report.error("stray-folder", message, fix, name)
        return
    report.models.append(
        Model(
            name=name,
            path=model.directory or ".",
            backend=model.backend,
            versions_present=tuple(model.versions),
            versions_served=model.served,
            version_policy=str(config.policy) if config else None,
        )
    )
    _open_config(editor, report, model)
    if not model.versions:
        fix = f"put its files in {name}/1/ (a number with no leading zero)."
        report.error("no-version", f"the model {name} has no version directory", fix, model.directory or None)
    elif config:
        _check_config(editor, report, model, config)
        _check_versions(editor, report, model, config)
        open_named_files(editor, report, model, config)
        ignore_unserved_versions(editor, report, model, config)


def _open_config(editor: LayoutEditor, report: LoadReport, model: TritonModel) -> None:
    path = model.config_path
    # An empty config is as good as none.
    if editor.files.get(path):
        report.opens(path)
    if model.is_oversized:
        limits = f"{human_size(MAX_PBTXT_BYTES)} each and {human_size(MAX_TOTAL_PBTXT_BYTES)} in all"
        report.unchecked(path, f"Triton's configs are read up to {limits}")
    elif model.parse_error:
        message = f"{path} is not valid protobuf text: {model.parse_error}"
        if model.has_byte_order_mark:
            report.error("byte-order-mark", message, "save it as UTF-8 with no byte order mark.", path)
        else:
            report.error("invalid-config", message, "correct it.", path)


def _check_config(editor: LayoutEditor, report: LoadReport, model: TritonModel, config: Config) -> None:
    name, path, asked = model.name, model.config_path, editor.settings.model_name
    if config.name and config.name != name:
        message = f"{path} names the model {config.name[:200]}, and its directory is {name}"
        report.error("name-mismatch", message, "make the two the same, or remove the name field.", path)
    elif config.name and asked not in (None, name) and model.directory and editor.origin(path) == CONFIG:
        message = f"--model-name is {asked}, but {CONFIG} names the model {name}, so it is served as {name}"
        report.warn("name-mismatch", message, "make the two the same, or remove the name field.", path)
    if not model.backend:
        fix = f"set backend in {path}, or give the model file its usual name, such as model.onnx."
        message = f"Triton cannot tell which backend the model {name} needs"
        report.error("no-backend", message, fix, model.directory or None)
    for wrong, intended in config.misspelt:
        report.error(
            "unknown-field", f"{path} has {wrong}, which Triton does not know", f"write {intended}.", path
        )
    if config.unknown:
        message = f"{path} has names that only a newer Triton may know: {listed(config.unknown)}"
        report.warn("unknown-field", message, "check their spelling.", path)
    # A misspelt field leaves gaps that would be reported as errors of their own.
    for problem in () if config.misspelt else config.errors:
        report.error("invalid-config", f"Triton refuses {path}: {problem}", "correct it.", path)


def _check_versions(editor: LayoutEditor, report: LoadReport, model: TritonModel, config: Config) -> None:
    policy, served, path = config.policy, set(model.served or ()), model.directory or None
    choose = f"set --version-policy (STORAGE_VERSION_POLICY), or version_policy in {model.config_path}"
    has = f"the model {model.name} has versions {listed(model.versions)}"
    if not served:
        report.error("no-version", f"{has}, and its policy ({policy}) serves none", f"{choose}.", path)
        return
    if unserved := [version for version in model.versions if version not in served]:
        message = f"{has}, and its policy ({policy}) leaves {listed(unserved)} unreachable"
        report.warn("unserved-versions", message, f"to serve every version, {choose}, to all.", path)
    if policy.kind == "specific" and (absent := [n for n in policy.numbers if n not in model.versions]):
        message = f"{has}, and its policy asks for {listed(absent)} too"
        report.warn("absent-versions", message, f"upload them, or {choose}.", path)
    for version in sorted(served):
        if editor.is_directory(directory := model.versions[version]):
            open_version(editor, report, model, directory)
        else:
            message = f"Triton takes a directory in {model.name}/ that starts with {version} for {directory}/"
            report.error("no-version", message, "name each version directory with a number alone.", path)


def _check_ensembles(editor: LayoutEditor, report: LoadReport, models: Sequence[TritonModel]) -> None:
    """Check each ensemble's steps against the models that they call."""
    by_name = {model.name: model for model in models}
    calls: dict[str, list[str]] = {}
    for model in models:
        if model.config and model.config.steps and not model.config.errors:
            calls[model.name] = [step.model for step in model.config.steps]
            _check_steps(editor, report, model, model.config, by_name)
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        message = f"ensembles call each other in a circle: {listed(error.args[1][::-1])}"
        report.error("circular-ensemble", message, "remove one of those steps.", error.args[1][0])


def _check_steps(
    editor: LayoutEditor,
    report: LoadReport,
    ensemble: TritonModel,
    config: Config,
    models: Mapping[str, TritonModel],
) -> None:
    subject, path = f"the ensemble {ensemble.name}", ensemble.directory or None
    # The first model to use each of the ensemble's tensors, and how it declares it.
    uses = {name: (ensemble.name, tensor) for name, tensor in {**config.inputs, **config.outputs}.items()}
    for step in config.steps[:_MAX_STEPS]:
        if not (model := models.get(step.model)):
            # The server may have a second repository, or the model a mount of its own.
            if f"{step.model}/" not in editor.tree.foreign and not editor.tree.one_of_several:
                message = f"{subject} needs the model {step.model[:200]}, which is not here"
                report.warn(
                    "missing-step", message, "add it, unless another --model-repository has it.", path
                )
        elif step.version > 0 and model.served and step.version not in model.served:
            served = listed(model.served)
            message = f"{subject} needs version {step.version} of {model.name}, which serves only {served}"
            report.error("missing-step", message, "upload it, and set --version-policy all.", path)
        elif model.config and model.has_config:
            for problem in _conflicts(config, step, model.config, uses):
                report.error("invalid-step", f"{subject} {problem}", _STEP_FIX, path)
            add_finding = report.error if model.backend in _BACKENDS_WITH_FULL_CONFIG else report.warn
            for mapped, declared in (
                (step.inputs, model.config.inputs),
                (step.outputs, model.config.outputs),
            ):
                if declared and (unknown := [name[:100] for name in mapped if name not in declared]):
                    message = f"{subject} maps {listed(unknown)}, which {model.config_path} does not declare"
                    add_finding("invalid-step", message, _STEP_FIX, path)
    if len(config.steps) > _MAX_STEPS:
        report.unchecked(ensemble.config_path, f"only {_MAX_STEPS} steps are compared with their models")


def _conflicts(
    ensemble: Config, step: EnsembleStep, model: Config, uses: dict[str, tuple[str, Tensor]]
) -> Iterator[str]:
    """Yield the ways in which a step disagrees with its model's config. Adds the step's tensors to `uses`."""
    if 0 < model.max_batch_size < ensemble.max_batch_size:
        yield f"takes batches of {ensemble.max_batch_size}, and {step.model} only of {model.max_batch_size}"
    needed = (name for name, tensor in model.inputs.items() if not tensor.is_optional)
    if unmapped := next((name for name in needed if name not in step.inputs), None):
        yield f"gives {step.model} nothing for its input {unmapped[:100]}"
    for mapped, declared in ((step.inputs, model.inputs), (step.outputs, model.outputs)):
        for own_name, name in mapped.items():
            if tensor := declared.get(own_name):
                user, first = uses.setdefault(name, (step.model, tensor))
                if not _agree(first, tensor):
                    both = f"{_described(first)} in {user}, and as {_described(tensor)} in {step.model}"
                    yield f"has {name[:100]} as {both}"


def _agree(first: Tensor, second: Tensor) -> bool:
    if first.data_type != second.data_type and "TYPE_INVALID" not in (first.data_type, second.data_type):
        return False
    shorter, longer = sorted((first.dims, second.dims), key=len)
    # One of the two may leave out the dimension of the batch.
    pairs = zip(reversed(shorter), reversed(longer), strict=False)
    return not shorter or (len(longer) - len(shorter) <= 1 and all(a == b or -1 in (a, b) for a, b in pairs))


def _described(tensor: Tensor) -> str:
    return f"{tensor.data_type} [{listed(tensor.dims)}]"
