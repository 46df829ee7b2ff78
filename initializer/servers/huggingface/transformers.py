"""Whatever calls from_pretrained on DEST: transformers itself, or sentence-transformers on top of it."""

import json
import posixpath
from typing import Any

from initializer.core.paths import join
from initializer.layout.arrange import rename
from initializer.layout.editor import Draft
from initializer.layout.missing import report_dangling
from initializer.layout.names import listed
from initializer.layout.report import Verdict
from initializer.layout.shards import is_unused_index, series_of
from initializer.servers.huggingface import adapters, preprocessors, sentence_modules, weights
from initializer.servers.huggingface.config import (
    ADAPTER_CONFIG,
    CONFIG,
    check_config,
    report_no_config,
)
from initializer.servers.huggingface.weights import SAFETENSORS, SAFETENSORS_INDEX

# In the order that transformers tries them, unless the configuration's transformers_weights names a file.
_WEIGHTS = (SAFETENSORS, SAFETENSORS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_MOUNT = "/mnt/models/"
_MOST_INDEXED_TENSORS = 50_000


def check(draft: Draft, verdict: Verdict, folder: str = "") -> None:
    names = draft.files_in(folder)
    if ADAPTER_CONFIG in names and CONFIG not in names:
        _check_adapter(draft, verdict, folder)
        return
    # sentence-transformers may keep its encoder in a folder, or have none.
    if CONFIG in names or not sentence_modules.has_no_encoder_at_top(draft, folder):
        check_with_preprocessors(draft, verdict, folder)
    sentence_modules.check(draft, verdict, folder)


def check_with_preprocessors(draft: Draft, verdict: Verdict, folder: str = "") -> None:
    config = check_model(draft, verdict, folder)
    if join(folder, CONFIG) in draft.files:
        preprocessors.check(draft, verdict, folder, config or {})


def check_model(draft: Draft, verdict: Verdict, folder: str) -> dict[str, Any] | None:
    """Follow the configuration and the weights. Returns the configuration if it could be read."""
    if join(folder, CONFIG) not in draft.files:
        report_no_config(draft, verdict, folder)
        return None
    config = check_config(draft, verdict, folder, imports_model=True)
    if isinstance(named := (config or {}).get("transformers_weights"), str):
        if (path := posixpath.normpath(join(folder, named))) in draft.files:
            weights.open_weights(draft, verdict, path)
        else:
            report_dangling(verdict, join(folder, CONFIG), path)
    elif not _open_usual_weights(draft, verdict, folder):
        return config
    if config is not None:
        weights.pass_over_the_rest(draft, verdict, folder)
    return config


def arrange(draft: Draft) -> None:
    weights.lift_model(draft)
    present = [name for name in _WEIGHTS if name in draft.files]
    if len(present) > 1 and is_unused_index(draft, present[0]):
        draft.drop(present[:1], f"the patterns leave out its shards, and it hides {present[1]}")
    make_weights_reachable(draft)


def make_weights_reachable(draft: Draft, *, may_rename: bool = True) -> None:
    """Give a name that transformers tries to lone weights, or an index to a whole series of shards."""
    names = draft.files_in("")
    config = check_config(draft, Verdict(), "", imports_model=False)
    if config is None or "transformers_weights" in config or not set(_WEIGHTS).isdisjoint(names):
        return
    loose = _loose_weights(names)
    series = series_of(loose)
    is_whole = [total for _, total, _ in series] == [len(loose)] if series else len(loose) == 1
    if is_whole and not series and may_rename:
        rename(draft, loose[0], SAFETENSORS if loose[0].endswith(".safetensors") else _WEIGHTS[2])
    elif is_whole and loose[0].endswith(".safetensors"):
        _write_index(draft, loose)


def _loose_weights(names: list[str]) -> list[str]:
    others = [name for name in names if not name.startswith(("adapter_model.", "consolidated"))]
    others = [name for name in others if name not in weights.TRAINING_STATE]
    return [n for n in others if n.endswith(".safetensors")] or [n for n in others if n.endswith(".bin")]


def _write_index(draft: Draft, shards: list[str]) -> None:
    from initializer.formats.safetensors import tensor_names

    weight_map: dict[str, str] = {}
    for shard in shards:
        tensors = tensor_names(shard, draft.files[shard], draft.open)
        if not tensors or len(weight_map) + len(tensors) > _MOST_INDEXED_TENSORS:
            return
        weight_map |= dict.fromkeys(tensors, shard)
    content = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2).encode() + b"\n"
    draft.write({SAFETENSORS_INDEX: content}, "transformers finds these weights only through an index")


def _open_usual_weights(draft: Draft, verdict: Verdict, folder: str) -> bool:
    """Returns whether the choice is beyond doubt, so that other weights may be skipped."""
    names = draft.files_in(folder)
    if (chosen := next((name for name in _WEIGHTS if name in names), None)) is None:
        _report_unreachable_weights(draft, verdict, folder, _loose_weights(names))
        return False
    path = join(folder, chosen)
    weights.open_weights(draft, verdict, path)
    if chosen.endswith(".json") or (index := f"{path}.index.json") not in draft.files:
        return True
    shards = draft.references(index, "shard-index")
    if not shards or path in shards or not all(shard in draft.files for shard in shards):
        return True
    verdict.warn(
        "shadowed-weights",
        f"transformers will load {path} and ignore the complete set of shards in {index}, which may be newer",
        "delete the weights that are out of date, or leave them out with STORAGE_IGNORE_PATTERNS.",
        path,
    )
    return False


def _report_unreachable_weights(draft: Draft, verdict: Verdict, folder: str, loose: list[str]) -> None:
    if not loose:
        weights.report_no_weights(
            draft, verdict, folder, "model.safetensors, pytorch_model.bin or index of shards"
        )
    elif weights.report_incomplete(verdict, [join(folder, name) for name in loose]):
        return
    elif draft.settings.server and series_of(loose) and draft.head(join(folder, loose[0])) is None:
        verdict.note("no-index", f"an index for {listed(loose)} will be written once they have been fetched")
    else:
        message = f"transformers needs {SAFETENSORS} or an index of shards, and there is only {listed(loose)}"
        verdict.error("no-index", message, "upload all that save_pretrained wrote.")


def _check_adapter(draft: Draft, verdict: Verdict, folder: str) -> None:
    """With PEFT installed, transformers loads the base that the adapter names, and then the adapter."""
    base = adapters.check_folder(draft, verdict, folder)
    path = join(folder, ADAPTER_CONFIG)
    if base and base.startswith(_MOUNT) and draft.is_folder(inside := base.removeprefix(_MOUNT).strip("/")):
        check_model(draft, verdict, inside)
    elif base:
        message = f"{path} names the base model {base}, which the server must find outside this folder"
        verdict.note("external-base", message, path=path)
    preprocessors.check(draft, verdict, folder, {})
    weights.pass_over_the_rest(draft, verdict, folder)
