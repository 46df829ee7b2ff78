"""Holds each ensemble's steps to the models that they call."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence

from initializer.layout.editor import LayoutEditor
from initializer.layout.names import listed
from initializer.layout.report import LoadReport
from initializer.servers.triton.config import Config, Step, Tensor
from initializer.servers.triton.model import TritonModel

# These backends never add a tensor to a config. With any other, a tensor that we do not see may exist.
_TAKE_THE_CONFIG_AS_IT_IS = ("ensemble", "pytorch", "fil", "identity")
_FIX = "make the ensemble's steps agree with their models' config.pbtxt."
_MAX_STEPS = 1000


def check(editor: LayoutEditor, report: LoadReport, models: Sequence[TritonModel]) -> None:
    by_name = {model.name: model for model in models}
    calls: dict[str, list[str]] = {}
    for model in models:
        if model.config and model.config.steps and not model.config.faults:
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
            for fault in _conflicts(config, step, model.config, uses):
                report.error("invalid-step", f"{subject} {fault}", _FIX, path)
            add_finding = report.error if model.backend in _TAKE_THE_CONFIG_AS_IT_IS else report.warn
            for mapped, declared in (
                (step.inputs, model.config.inputs),
                (step.outputs, model.config.outputs),
            ):
                if declared and (unknown := [name[:100] for name in mapped if name not in declared]):
                    message = f"{subject} maps {listed(unknown)}, which {model.config_path} does not declare"
                    add_finding("invalid-step", message, _FIX, path)
    if len(config.steps) > _MAX_STEPS:
        report.unchecked(ensemble.config_path, f"only {_MAX_STEPS} steps are compared with their models")


def _conflicts(
    ensemble: Config, step: Step, model: Config, uses: dict[str, tuple[str, Tensor]]
) -> Iterator[str]:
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
