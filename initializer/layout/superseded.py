"""Finds older weights that a loader would open in place of newer ones, judged by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from initializer.layout.names import directory_of, name_of

_WEIGHTS = re.compile(
    r"(?P<stem>model|pytorch_model|adapter_model|diffusion_pytorch_model)"
    r"(?:-\d{5,6}-of-(?P<shards>\d{5,6}))?(?P<suffix>\.[a-z]+)(?P<index>\.index\.json)?"
)
# The names that one loader tries, in its order.
_SEARCH_ORDERS = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    ("model.joblib", "model.pickle", "model.pkl"),
    ("model.bst", "model.json", "model.ubj"),
)
# These name the file to open, so the loader does not search.
_POINTERS = ("MLmodel", "model-settings.json")


class _Weights(NamedTuple):
    path: str
    # The name without its shard numbers, as in _SEARCH_ORDERS.
    name: str
    # 0 for a whole file, and None for an index.
    shards: int | None


def superseded(old: Iterable[str], new: Iterable[str]) -> set[str]:
    """Return the `old` paths that are another form of the weights in `new`, and could hide them.

    An older format that loaders try only later hides nothing, and some other program may read it.
    """
    old, new = list(old), list(new)
    pointed = {directory_of(path) for path in (*old, *new) if path.endswith(_POINTERS)}
    newer, found = _by_directory(new), set[str]()
    for directory, older in _by_directory(old).items():
        complete = _complete_forms(newer.get(directory, []))
        for weights in older:
            is_searched = directory not in pointed or weights.name.endswith((".safetensors", ".bin"))
            if is_searched and _hides(weights, complete):
                found.add(weights.path)
    return found


def _by_directory(paths: Iterable[str]) -> dict[str, list[_Weights]]:
    found = defaultdict(list)
    for path in paths:
        if "model" in path and (match := _WEIGHTS.fullmatch(name_of(path))):
            shards = None if match["index"] else int(match["shards"] or 0)
            found[directory_of(path)].append(_Weights(path, match["stem"] + match["suffix"], shards))
    return found


def _complete_forms(files: list[_Weights]) -> dict[str, set[int]]:
    """Return the shard counts in which each name is wholly there. Half a series replaces nothing."""
    counts: dict[tuple[str, int], int] = defaultdict(int)
    for _, name, shards in files:
        if shards is not None:
            counts[name, shards] += 1
    complete = defaultdict(set)
    for (name, shards), count in counts.items():
        if count >= shards:
            complete[name].add(shards)
    return complete


def _hides(old: _Weights, new: dict[str, set[int]]) -> bool:
    if forms := new.get(old.name):
        # An index that did not change is not uploaded again, so it stays while there are shards.
        return forms == {0} if old.shards is None else old.shards not in forms
    order = next((names for names in _SEARCH_ORDERS if old.name in names), (old.name,))
    return any(name in new for name in order[order.index(old.name) + 1 :])
