"""Holds a LoRA adapter's tensors to its own configuration, and to a base model that is fetched with it."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from initializer.core.paths import join
from initializer.formats.reading import Tensor, Unchecked
from initializer.layout.checkpoint import read_checkpoint
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed
from initializer.layout.report import LoadReport
from initializer.servers.huggingface.config import ADAPTER_CONFIG, CONFIG
from initializer.servers.huggingface.tensors import read_weights

_Tensors = Mapping[str, Tensor]

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# In memory, PEFT keeps each factor under its adapter's name.
_NAMED_FACTOR = re.compile(r".+\.lora_[AB]\.[^.]+\.weight")
_BASE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MAX_BASES = 4
_SAVE_AGAIN = "upload the files that one call of the adapter's save_pretrained wrote."


def check_lora(editor: LayoutEditor, report: LoadReport, path: str, config: Mapping[str, Any]) -> None:
    """Check the adapter whose weights are at `path`."""
    if config.get("peft_type") == "LORA":
        report.findings += editor.remembered(("lora", path), lambda: _checked(editor, path, config)).findings
    elif "model_type" in config and {"peft_type", "r"}.isdisjoint(config):
        settings = join(directory_of(path), ADAPTER_CONFIG)
        report.error("adapter-mismatch", f"{settings} is a model's {CONFIG}", _SAVE_AGAIN, settings)


def _checked(editor: LayoutEditor, path: str, config: Mapping[str, Any]) -> LoadReport:
    report = LoadReport()
    with contextlib.suppress(Unchecked):
        if (checkpoint := read_checkpoint(editor, [path])) is None:
            return report
        factors = {
            (m[1], m[2]): t for name, t in checkpoint.tensors.items() if (m := _FACTOR.fullmatch(name))
        }
        if not checkpoint.tensors:
            report.error("missing-tensor", f"{path} holds no tensor", _SAVE_AGAIN, path)
        elif not factors and (named := next(filter(_NAMED_FACTOR.fullmatch, checkpoint.tensors), None)):
            message = f"{path} is a plain state dict, whose names hold the adapter's, as in {named}"
            # A team's own code may load that.
            add_finding = report.error if editor.settings.server else report.warn
            add_finding("adapter-mismatch", message, _SAVE_AGAIN, path)
        elif lone := next((key for key in factors if (key[0], "AB"[key[1] == "A"]) not in factors), None):
            message = f"{path} has only lora_{lone[1]} of the two factors for {lone[0]}"
            report.error("missing-tensor", message, _SAVE_AGAIN, path)
        else:
            pairs = {
                name: (a.shape, factors[name, "B"].shape)
                for (name, side), a in factors.items()
                if side == "A"
            }
            _check_rank(editor, report, path, config, pairs)
            _check_targets(editor, report, path, config, pairs)
            _check_base(editor, report, path, pairs)
    return report


_Pairs = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]


def _check_rank(
    editor: LayoutEditor, report: LoadReport, path: str, config: Mapping[str, Any], pairs: _Pairs
) -> None:
    rank, ranks = config.get("r"), {a[0] for a, _ in pairs.values() if a}
    # For a parameter that holds many experts, a factor stacks those of all of them.
    if (
        ranks
        and rank is not None
        and rank not in list(ranks)
        and not (config.get("rank_pattern") or config.get("target_parameters"))
    ):
        # PEFT fails. vLLM takes the tensors as they are, and scales them wrongly.
        add_finding = report.error if editor.settings.server == "transformers" else report.warn
        settings = join(directory_of(path), ADAPTER_CONFIG)
        message = f"{settings} gives the rank {repr(rank)[:20]}, and {path} has the rank {min(ranks)}"
        add_finding("adapter-mismatch", message, _SAVE_AGAIN, path)


def _check_targets(
    editor: LayoutEditor, report: LoadReport, path: str, config: Mapping[str, Any], pairs: _Pairs
) -> None:
    """Check that a list of target modules names one that has factors. Only a lone string is a pattern."""
    targets = config.get("target_modules")
    if not (pairs and targets and isinstance(targets, list)) or config.get("target_parameters"):
        return
    modules = {name.rpartition(".")[2] for name in pairs}
    if modules.isdisjoint(str(target).rpartition(".")[2] for target in targets):
        # PEFT fails, and vLLM goes by the tensors.
        add_finding = report.error if editor.settings.server == "transformers" else report.warn
        settings = join(directory_of(path), ADAPTER_CONFIG)
        message = (
            f"{path} changes {listed(sorted(modules))}, and target_modules in {settings} lists none of them"
        )
        add_finding("adapter-mismatch", message, _SAVE_AGAIN, path)


def _check_base(editor: LayoutEditor, report: LoadReport, path: str, pairs: _Pairs) -> None:
    """Report an adapter that fits none of the models fetched with it, and has the layers of one."""
    problem = None
    for tensors in editor.remembered("bases", lambda: list(_bases(editor))):
        results = [
            _fits(weight, a, b) or name
            for name, (a, b) in pairs.items()
            if (weight := _weight(tensors, name))
        ]
        if name := next((result for result in results if isinstance(result, str)), None):
            (a, b), weight = pairs[name], _weight(tensors, name)
            problem = f"it changes {name} as a matrix of {[b[0], a[1]]}, which is {list(weight or ())} there"
        elif results:
            return
    if problem:
        message = f"{path} is for another base model than the one fetched with it: {problem}"
        report.error(
            "adapter-mismatch", message, "fetch the base model that the adapter was trained on.", path
        )


def _weight(tensors: _Tensors, module: str) -> tuple[int, ...] | None:
    """Return the shape of a module's matrix. A model's head adds a prefix, which either side may lack."""
    first = next(iter(tensors), "").partition(".")[0]
    for name in (module, module.partition(".")[2], f"{first}.{module}", f"model.{module}"):
        tensor = tensors.get(f"{name}.weight")
        # bitsandbytes may pack a matrix into one column of floats.
        if tensor and tensor.is_float and len(tensor.shape) == 2 and tensor.shape[1] > 1:
            return tensor.shape
    return None


def _fits(weight: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether B times A has the weight's shape. GPT-2's layers store the transpose."""
    return not len(a) == len(b) == 2 or sorted(weight) == sorted((b[0], a[1]))


def _bases(editor: LayoutEditor) -> Iterator[_Tensors]:
    """Yield the tensors of each whole model in this tree and in the run's other targets."""
    others = (LayoutEditor(tree, editor.settings) for tree in editor.tree.other_targets)
    for view in (editor, *others):
        for directory in list(map(directory_of, view.named(CONFIG)))[:_MAX_BASES]:
            paths = (join(directory, name) for name in _BASE_WEIGHTS)
            path = next((path for path in paths if path in view.files), None)
            if path and (checkpoint := read_weights(view, (path,))):
                yield checkpoint.tensors
