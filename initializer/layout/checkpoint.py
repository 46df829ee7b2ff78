"""Reads the names and shapes of a checkpoint's tensors, and holds its shards to their index."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from initializer.core.manifest import Finding
from initializer.formats import json_text, safetensors
from initializer.formats.reading import FormatError, Reader, Tensor, Unchecked
from initializer.layout.names import listed
from initializer.layout.view import LayoutView
from initializer.layout.weights import series_of

# A tensor takes about 200 bytes of memory. The largest public models have some 140,000.
MAX_TENSORS = 200_000
_MAX_SHARDS = 2000
_MAX_NAME_LENGTH = 200
_MAX_MISSING = 20_000
# The list that a tensor is in, its number there, and the rest of its name.
NUMBERED = re.compile(r"((?:[^.]+\.)+?)(\d{1,6})\.(.+)")
DEPTH_SETTINGS = ("num_layers", "num_hidden_layers", "n_layer", "n_layers")
_DEPTHS = (*DEPTH_SETTINGS, "encoder_layers", "decoder_layers", "num_decoder_layers", "depth")
# Modules that guess further tokens, which a server loads only for speculative decoding.
_PREDICTOR = re.compile(r"mtp|nextn")
# The names under which one matrix of embeddings is also known. Saving keeps one, and an index may list all.
_TIED = re.compile(r"embed|head|shared|wte|decoder\.(?:weight|bias)|output|proj_out")
SAVE_AGAIN = "upload all of the files from one save_pretrained, or wait for the upload to end."


class Checkpoint(NamedTuple):
    tensors: Mapping[str, Tensor]
    # Two shards of one series that hold the same tensors, if there are any.
    twins: tuple[str, str] | None


def read_checkpoint(view: LayoutView, paths: Sequence[str]) -> Checkpoint | None:
    """Read the headers of files that load together. Return None unless all of every one can be read.

    Raise Unchecked if they are too many for us.
    """
    if len(paths) > _MAX_SHARDS:
        raise Unchecked(f"it has over {_MAX_SHARDS} shards")
    tensors: dict[str, Tensor] = {}
    kinds: dict[Tensor, Tensor] = {}
    series = {path: key for key, shards in series_of(paths).items() for path in shards}
    by_content: dict[tuple[object, int], str] = {}
    twins = None
    for path in paths:
        content = 0
        try:
            with view.open(path) as file:
                for name, tensor in _tensors(Reader(path, view.files[path], file)):
                    tensors[name[:_MAX_NAME_LENGTH]] = kinds.setdefault(tensor, tensor)
                    content ^= hash(name)
                    if len(tensors) > MAX_TENSORS:
                        break
        except (OSError, FormatError, Unchecked):
            return None
        if len(tensors) > MAX_TENSORS:
            raise Unchecked(f"it has over {MAX_TENSORS} tensors")
        if (
            content
            and path in series
            and (first := by_content.setdefault((series[path], content), path)) != path
        ):
            twins = first, path
    return Checkpoint(tensors, twins)


def _tensors(reader: Reader) -> Iterator[tuple[str, Tensor]]:
    if reader.path.endswith(".safetensors"):
        return safetensors.tensors(reader)
    from initializer.formats import torch

    return torch.tensors(reader)


def check_shards(
    view: LayoutView, checkpoint: Checkpoint, index: str | None, config: Mapping[str, Any]
) -> Iterator[Finding]:
    """Yield a finding if the index, or else two equal shards, show that tensors were lost.

    Loaders take only the shards' names from an index, so one that is out of date does no harm. Its tensors
    count as lost only if the shards hold none that it does not list.
    """
    twins = " and ".join(checkpoint.twins or ())
    if index is None:
        if checkpoint.twins:
            message = f"{twins} hold the same tensors, so one shard was uploaded under the name of another"
            yield _missing_tensor(message, checkpoint.twins[1], is_certain=True)
        return
    absent, listed_count = _absent_names(view, index, checkpoint.tensors)
    absent = _without_further_layers(absent, checkpoint, config)
    if not twins:
        absent = _without_removed_parts(absent, checkpoint.tensors)
    if lost := [name for name in absent if _is_needed(name, config)]:
        message = f"{index} names tensors that no shard holds: {listed(lost)}"
        cause = f"; {twins} hold the same tensors" if twins else ""
        is_current = listed_count >= len(checkpoint.tensors)
        if is_current or twins:
            yield _missing_tensor(message + cause, index, is_certain=True)
        else:
            yield _missing_tensor(f"{message}; it may be from another save", index, is_certain=False)


def _missing_tensor(message: str, path: str, *, is_certain: bool) -> Finding:
    return Finding(
        severity="error" if is_certain else "warning",
        code="missing-tensor",
        message=message,
        fix=SAVE_AGAIN,
        path=path,
    )


def _absent_names(view: LayoutView, index: str, tensors: Collection[str]) -> tuple[list[str], int]:
    """Return the names in an index that are not among `tensors`, and how many are."""
    absent, present = list[str](), 0
    try:
        with view.open(index) as file:
            entries = json_text.weight_map(Reader(index, view.files[index], file))
            for name, _ in islice(entries, 2 * MAX_TENSORS):
                if name[:_MAX_NAME_LENGTH] in tensors:
                    present += 1
                elif len(absent) < _MAX_MISSING:
                    absent.append(name[:_MAX_NAME_LENGTH])
    except OSError:
        return [], 0
    return absent, present


def _without_further_layers(
    absent: list[str], checkpoint: Checkpoint, config: Mapping[str, Any]
) -> list[str]:
    """Leave out layers after the last that the shards hold, unless the model is known to have them.

    They may have been pruned, or have been for predicting further tokens.
    """
    last: dict[str, int] = {}
    for match in filter(None, map(NUMBERED.match, checkpoint.tensors if absent else ())):
        last[match[1]] = max(int(match[2]), last.get(match[1], 0))
    nested = (value for value in config.values() if isinstance(value, dict))
    stated = (settings.get(key) for settings in (config, *nested) for key in _DEPTHS)
    depth = min((n for n in stated if type(n) is int), default=math.inf if checkpoint.twins else 0)

    def is_further(name: str) -> bool:
        layer = NUMBERED.match(name)
        return bool(layer and int(layer[2]) > last.get(layer[1], math.inf) and int(layer[2]) >= depth)

    return list(filterfalse(is_further, absent))


def _without_removed_parts(absent: list[str], tensors: Collection[str]) -> list[str]:
    """Leave out what may have been removed on purpose: a whole list of layers, such as a vision tower.

    Such a part has tensors outside its layers too, and their names do not show it.
    """
    if not absent:
        return absent
    lists = {match[1] for name in tensors if (match := NUMBERED.match(name))}
    in_layers = [(name, match[1]) for name in absent if (match := NUMBERED.match(name))]
    if all(prefix in lists for _, prefix in in_layers):
        return absent
    return [name for name, prefix in in_layers if prefix in lists]


def _is_needed(name: str, config: Mapping[str, Any]) -> bool:
    """Whether a model that lacks this tensor is sure to be incomplete."""
    # Other endings, and the "bias" of GPT-2's attention, are buffers that a model may compute for itself.
    if not name.endswith((".weight", ".qweight", ".weight_packed")) or _PREDICTOR.search(name):
        return False
    if layer := NUMBERED.match(name):
        # Part of an extra prediction layer may remain, after the last layer in the same list.
        count = text_settings(config).get("num_hidden_layers")
        return not (isinstance(count, int) and int(layer[2]) >= count and layer[1].endswith("layers."))
    return not _TIED.search(name) or (name == "lm_head.weight" and is_untied(config))


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings of the language model, which a multimodal model nests inside its own."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def is_untied(config: Mapping[str, Any]) -> bool:
    """Whether the config says that the output layer has weights of its own. Without a word, it may not."""
    stated = [settings.get("tie_word_embeddings") for settings in (config, text_settings(config))]
    return False in stated and True not in stated
