"""Decides which of the parts in DEST a run replaces, and which it joins.

Two init containers that fill one volume look much like one that is given a new model. The pod and the
container tell them apart. Where those are unknown, the names of the files have to.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, is_number, name_of
from initializer.pipeline.container import Container
from initializer.pipeline.leftovers import VOCABULARY

_WEIGHTS = re.compile(r"model\.(?!sig$).*|MLmodel|.*\.(?:pmml|pdmodel|pdiparams|nemo|ot|ggml|llamafile)")
_SUPPORTING = re.compile(
    r".*(?:config|token|label|class|template|settings|schema|requirements).*\.(?:json|txt|csv|ya?ml|pbtxt)"
    r"|.*\.(?:md|jinja|py|sig)|(?:readme|license|notice).*|\.git.*",
    re.IGNORECASE,
)
# A StatefulSet gives a new pod the host name of the old one.
_NUMBERED_POD = re.compile(r"(?![0-9a-f-]{36}$).*-\d+")


@dataclass(frozen=True)
class Delivery:
    """What one run delivers, or has delivered."""

    # Each source's registry name or URI, with its destination.
    sources: frozenset[tuple[str, str]]
    filters: str | None
    paths: Collection[str]
    containers: Sequence[Container]

    @cached_property
    def weights(self) -> list[str]:
        return [path for path in self.paths if _is_weights(name_of(path))]

    @cached_property
    def has_tokenizer(self) -> bool:
        return any(n == "tokenizer_config.json" or VOCABULARY.fullmatch(n) for n in map(name_of, self.paths))

    @cached_property
    def role(self) -> Literal["model", "adapter", "support"]:
        """Files that we cannot place count as a model, so that two of those replace each other."""
        if self.weights:
            return "adapter" if all(name_of(p).startswith("adapter_") for p in self.weights) else "model"
        is_support = self.has_tokenizer or all(_SUPPORTING.fullmatch(name_of(p)) for p in self.paths)
        return "support" if is_support else "model"

    def is_sibling_of(self, old: "Delivery") -> bool:
        """Whether another container of this pod has delivered `old`, or found it up to date."""
        return any(
            ours.name and ours not in old.containers and any(c.pod == ours.pod for c in old.containers)
            for ours in self.containers
        )


def divide(new: Delivery, parts: Sequence[Delivery], *, live: bool) -> tuple[int | None, list[int]]:
    """Return the index of the part that holds an earlier version of `new`, and those of the parts to keep."""
    # `watch` takes over from an init container, so that one's model is no sibling of its own.
    siblings = {i for i, p in enumerate(parts) if new.is_sibling_of(p) and not (live and p.role == "model")}
    same = [
        index
        for index, part in enumerate(parts)
        if part.sources & new.sources and (part.filters == new.filters or index not in siblings)
    ]
    if same:
        names = {container.name for container in new.containers}
        own = max(
            same,
            key=lambda i: (
                parts[i].filters == new.filters,
                any(c.name in names for c in parts[i].containers),
            ),
        )
        others = [index for index in range(len(parts)) if index != own]
        if others and parts[own].role == "support" and new.role == "model":
            # It was no tokenizer after all, but a model whose weights had yet to be uploaded.
            return own, [index for index in others if index in siblings or parts[index].role != "model"]
        return own, others
    stays = [index in siblings or _complements(new, part, live=live) for index, part in enumerate(parts)]
    replaced = [part for part, kept in zip(parts, stays, strict=True) if not kept]
    for index, part in enumerate(parts):
        if stays[index] and index not in siblings:
            stays[index] = _outlasts(new, part, replaced, is_later=not all(stays[:index]))
    return None, [index for index, kept in enumerate(stays) if kept]


def _complements(new: Delivery, old: Delivery, *, live: bool) -> bool:
    if new.role == old.role == "support":
        return not _conflicts(new, old)
    if new.role != old.role and (old.role, new.role) != ("adapter", "model"):
        return True
    pods = {c.pod for c in new.containers if not (c.name or live or _NUMBERED_POD.fullmatch(c.pod))}
    if pods.isdisjoint(container.pod for container in old.containers):
        return False
    # The pod is the same, and the container may be. Two models in one place are not meant to be together.
    return new.role != old.role or _model_directories(new).isdisjoint(_model_directories(old))


def _outlasts(new: Delivery, old: Delivery, replaced: list[Delivery], *, is_later: bool) -> bool:
    """Whether a part that could go with `new` is still wanted, with no sign that this pod delivered it."""
    if new.role == "support" and old.role != "support" and any(p.role == "support" for p in replaced):
        return True  # Only the tokenizer has changed.
    pods = {container.pod for container in new.containers}
    if pods and old.containers and pods.isdisjoint(container.pod for container in old.containers):
        return False
    # A part that came after the old model comes again after the new one, if it is still wanted.
    replaces_model = any(part.role == "model" for part in replaced)
    return not (replaces_model and (is_later or _conflicts(new, old)))


def _conflicts(new: Delivery, old: Delivery) -> bool:
    return (new.has_tokenizer and old.has_tokenizer) or any(path in new.paths for path in old.paths)


def _model_directories(delivery: Delivery) -> set[str]:
    directories = map(directory_of, delivery.weights or delivery.paths)
    return {"" if is_number(top := directory.partition("/")[0]) else top for directory in directories}


def _is_weights(name: str) -> bool:
    if VOCABULARY.fullmatch(name) or (name.endswith(".model") and "token" in name):
        return False
    return name.endswith(WEIGHT_SUFFIXES) or bool(_WEIGHTS.fullmatch(name))
