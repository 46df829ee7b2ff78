"""Lets several runs fill one DEST, under one manifest.

What one run delivers is a "part" of the model. `SharedDestination` joins this run's part with the others.
First it must decide which parts the run replaces, and two init containers that fill one volume look much
like one that was given a new model. The pod and the container tell them apart or, where those are
unknown, the names of the files.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from initializer.core import paths
from initializer.core.errors import Mismatch
from initializer.core.log import abbreviate_list, log
from initializer.core.manifest import FileRecord, Manifest, Part, SourceRecord, model_digest
from initializer.fs.staging import StagedFile, StagedTree
from initializer.layout.editor import Arrangement
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, is_number, name_of
from initializer.layout.weights import superseded
from initializer.pipeline import container
from initializer.pipeline.container import ContainerId
from initializer.pipeline.leftovers import VOCABULARY
from initializer.pipeline.setup import Run, Target

_WEIGHTS = re.compile(r"model\.(?!sig$).*|MLmodel|.*\.(?:pmml|pdmodel|pdiparams|nemo|ot|ggml|llamafile)")
_SUPPORTING = re.compile(
    r".*(?:config|token|label|class|template|settings|schema|requirements).*\.(?:json|txt|csv|ya?ml|pbtxt)"
    r"|.*\.(?:md|jinja|py|sig)|(?:readme|license|notice).*|\.git.*",
    re.IGNORECASE,
)
# A StatefulSet gives a new pod the host name of the old one.
_NUMBERED_POD = re.compile(r"(?![0-9a-f-]{36}$).*-\d+")
# A part records this many containers. Replicas that share a claim start together, and each pod must still be
# on record when its next init container runs.
_MAX_CONTAINERS = 256


@dataclass(frozen=True)
class Delivery:
    """What one run delivers or has delivered, as far as that decides which part replaces which."""

    # Each source's registry name or URI, with its destination.
    sources: frozenset[tuple[str, str]]
    filters: str | None
    paths: Collection[str]
    containers: Sequence[ContainerId]

    @cached_property
    def weights(self) -> list[str]:
        return [path for path in self.paths if _is_weights(name_of(path))]

    @cached_property
    def has_tokenizer(self) -> bool:
        return any(n == "tokenizer_config.json" or VOCABULARY.fullmatch(n) for n in map(name_of, self.paths))

    @cached_property
    def role(self) -> Literal["model", "adapter", "support"]:
        """What the files are for. Unknown files count as a model, so two such parts replace each other."""
        if self.weights:
            return "adapter" if all(name_of(p).startswith("adapter_") for p in self.weights) else "model"
        is_support = self.has_tokenizer or all(_SUPPORTING.fullmatch(name_of(p)) for p in self.paths)
        return "support" if is_support else "model"

    def is_sibling_of(self, old: "Delivery") -> bool:
        """Return whether another container of this pod has delivered `old`, or found it up to date."""
        return any(
            ours.name and ours not in old.containers and any(c.pod == ours.pod for c in old.containers)
            for ours in self.containers
        )


@dataclass(eq=False)
class _OtherPart:
    """Another run's part, which stays in DEST."""

    part: Part
    files: dict[str, FileRecord]
    # It was delivered after this run's part, so its container has yet to run in a pod that is starting.
    is_later: bool


class SharedDestination:
    """This run's files, together with the parts of other runs that stay in DEST."""

    def __init__(self, run: Run, target: Target, tree: StagedTree) -> None:
        self._run, self._target, self._tree, self._old = run, target, tree, target.destination.old
        self._container = container.identify(run.env)
        patterns = (run.settings.allow_patterns, run.settings.ignore_patterns)
        self._own = Part(
            filters=hashlib.sha256(ascii(patterns).encode()).hexdigest()[:16] if any(patterns) else None,
            signed=bool(run.policy.signers),
            pinned=bool(run.policy.signers or run.settings.lock or run.settings.expect_digest)
            or any(mapping.verification_digest for mapping in target.mappings),
        )
        sources = frozenset((m.located.name or m.uri, m.directory or ".") for m in target.mappings)
        self.delivery = Delivery(sources, self._own.filters, tree.files, [*filter(None, [self._container])])
        self._others: list[_OtherPart] = []
        # As of the last `union`: the paths that each other part keeps, the paths that it loses to this run,
        # and the paths that this run leaves to other parts.
        self._held: list[set[str]] = []
        self._lost: list[set[str]] = []
        self._yielded: set[str] = set()
        # The part that holds an earlier version of this run's files.
        self._previous = Part()
        parts = self._old.parts
        if len(parts) == 1 and (self._sources_of(parts[0]), parts[0].filters) == (sources, self._own.filters):
            self._previous = parts[0]  # An ordinary update, which needs no list of the old paths.
        elif parts:
            self._choose_others()

    def _choose_others(self) -> None:
        """Keep the parts that this run does not replace, without their damaged files."""
        old, new, parts = self._old, self.delivery, self._old.parts
        deliveries = [self._delivery_of(part) for part in parts]
        own, kept = _choose_parts(new, deliveries, live=self._run.live)
        replaced = (index for index in range(len(parts)) if index not in kept)
        position = next(replaced, len(parts))
        self._previous = Part() if own is None else parts[own]
        for index in kept:
            part, delivery = parts[index], deliveries[index]
            if self._own.signed and not (part.signed or self._previous.signed or new.is_sibling_of(delivery)):
                if index < position and delivery.role == "model":
                    raise Mismatch(
                        f"{self._target.path} holds the unsigned model {self._name_of(part)}",
                        "fetch that model with its signature too, or use an empty destination.",
                    )
                log.warning("leaving out the files of %s, which are not signed", self._name_of(part))
                continue
            files = {file.path: file for file in old.files_of(part)}
            if damaged := {path for path, file in files.items() if not old.is_intact(file)}:
                message = "%s must be fetched again, as these files are missing or changed: %s"
                log.warning(message, self._name_of(part), abbreviate_list(sorted(damaged)))
                old.disown(damaged)
                files = {path: file for path, file in files.items() if path not in damaged}
                part = replace(part, fingerprint=None)
            if files or not damaged:
                self._others.append(_OtherPart(part, files, is_later=index > position))

    def _sources_of(self, part: Part) -> frozenset[tuple[str, str]]:
        records = (self._old.sources[index] for index in part.sources)
        return frozenset((record.name or record.uri, record.destination) for record in records)

    def _delivery_of(self, part: Part) -> Delivery:
        return Delivery(
            self._sources_of(part),
            part.filters,
            {*(file.path for file in self._old.files_of(part)), *part.overridden},
            [ContainerId.parse(text) for text in part.containers],
        )

    def _name_of(self, part: Part) -> str:
        return abbreviate_list([self._old.sources[index].uri for index in part.sources])

    def drop_later_parts(self) -> bool:
        """Leave out the parts whose containers have yet to run in this pod. Return whether there were any."""
        earlier = [other for other in self._others if not other.is_later or self._run.live]
        later = [self._name_of(other.part) for other in self._others if other not in earlier]
        if later:
            log.warning(
                "the checks fail with the files of %s, so they are empty without", abbreviate_list(later)
            )
        self._others = earlier
        return bool(later)

    @property
    def directories(self) -> list[str]:
        """The destinations of the other runs' sources that lie below the top."""
        records = (self._old.sources[index] for other in self._others for index in other.part.sources)
        return [record.destination for record in records if record.destination != "."]

    @property
    def position(self) -> int:
        """The index of this run's part in the new manifest."""
        return sum(not other.is_later for other in self._others)

    def union(self) -> StagedTree:
        """Return the files of all parts. Where two have the same path, the later part's file wins."""
        self._held, self._lost, self._yielded = [], [], set()
        if not self._others:
            return self._tree
        own, files = self._tree.files, dict[str, StagedFile]()
        for other in self._others:
            differing = {p for p, file in other.files.items() if p in own and own[p].sha256 != file.sha256}
            # The files that this run leaves out, in favour of the other part's.
            yielded = set[str]()
            if other.is_later and (other.part.pinned or not self._own.pinned):
                yielded = differing | superseded(own, other.files)
                if not (self._run.live or other.part.pinned):
                    yielded &= set(self._previous.overridden)
            self._yielded |= yielded
            hidden = superseded(other.files.keys() - own.keys(), own.keys() - yielded)
            lost = (differing - yielded) | hidden
            self._refuse_to_change_pinned(other.part, lost)
            # An identical file is recorded for the earlier part, whose container runs first.
            same = (other.files.keys() & own.keys()) - differing if other.is_later else set()
            self._held.append(held := other.files.keys() - lost - same)
            self._lost.append(lost)
            files |= {path: self._old.in_place(other.files[path]) for path in held}
        files |= self._orphaned_overrides(files)
        offset = sum(len(other.part.sources) for other in self._others if not other.is_later)
        for path, file in own.items():
            if path not in files and path not in self._yielded:
                files[path] = file if file.source is None else replace(file, source=file.source + offset)
        for other, held in zip(self._others, self._held, strict=True):
            indexes = dict(zip(other.part.sources, self._indexes_of(other), strict=True))
            for path in held:
                files[path].source = None if (source := files[path].source) is None else indexes[source]
        paths.refuse_file_directory_clash(files)
        return StagedTree(files, self._tree.directories | self._empty_directories())

    def _refuse_to_change_pinned(self, part: Part, lost: Collection[str]) -> None:
        if lost and part.pinned and not self._own.pinned:
            raise Mismatch(
                f"this source would replace {abbreviate_list(sorted(lost))} of {self._name_of(part)}, "
                "which is held to a signature, a lock or a digest",
                "leave those files out with STORAGE_IGNORE_PATTERNS, or hold this source to one too.",
            )

    def _orphaned_overrides(self, files: Collection[str]) -> dict[str, StagedFile]:
        """Return the files that overrode another part's, and that this run no longer delivers.

        They stay until the other part's run brings its own files back, so that the model is never incomplete.
        """
        found: dict[str, StagedFile] = {}
        for other, held in zip(self._others, self._held, strict=True):
            gone = {p for p in other.part.overridden if p not in files and p not in self._tree.files}
            for file in self._old.files() if gone else ():
                if file.path in gone and file.path not in found and self._old.is_intact(file):
                    log.warning("%s stays until %s is fetched again", file.path, self._name_of(other.part))
                    other.part = replace(other.part, fingerprint=None)
                    record = replace(file, source=other.part.sources[0], key=None, version=None, member=None)
                    found[file.path] = self._old.in_place(record)
                    held.add(file.path)
        return found

    def _empty_directories(self) -> set[str]:
        """Return the empty directories that earlier layouts created beside the other parts' files."""
        above = {parent for held in self._held for path in held for parent in paths.parents(path)}
        return {empty for empty in self._old.created_directories() if empty.rpartition("/")[0] in above}

    def _indexes_of(self, other: _OtherPart) -> range:
        """Return the indexes of a part's sources in the new manifest."""
        before = self._others[: self._others.index(other)]
        start = sum(len(one.part.sources) for one in before) + other.is_later * len(self._target.mappings)
        return range(start, start + len(other.part.sources))

    def add_other_parts(self, alone: Manifest, tree: StagedTree, arrangement: Arrangement) -> Manifest:
        """Return the manifest of the arranged union, given one that names only this run's sources."""
        containers = self._previous.containers
        own = replace(
            self._own,
            sources=tuple(range(len(alone.sources))),
            fingerprint=alone.fingerprint,
            containers=containers if self._run.live else _with_container(containers, self._container),
        )
        if not self._others:
            return replace(alone, parts=() if own == alone.all_parts[0] else (own,))
        log.info(
            "keeping the files of %s", abbreviate_list([self._name_of(other.part) for other in self._others])
        )
        moves, drops = arrangement.moves, set(arrangement.drops)

        def arranged(found: Iterable[str]) -> set[str]:
            return {moves.get(path, path) for path in found if path not in drops}

        def generated(found: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(p for p in found if p in tree.files and tree.files[p].source is None))

        parts, sources, theirs = list[Part](), list[SourceRecord](), set[str]()
        for other, held, lost in zip(self._others, self._held, self._lost, strict=True):
            theirs |= (ours := arranged(held))
            # If the model has changed, a later part must run again: it checks the new union, and takes back
            # the paths that both parts have.
            is_stale = other.is_later and alone.digest != self._old.digest
            overridden = {*other.part.overridden, *(() if other.is_later else arranged(lost))}
            part = replace(
                other.part,
                sources=tuple(self._indexes_of(other)),
                digest=other.part.digest or self._old.digest,
                fingerprint=None if is_stale else other.part.fingerprint,
                generated=generated(ours),
                overridden=tuple(sorted(overridden - ours)),
            )
            parts.append(part)
        written = {path: tree.files[path].sha256 for path in arrangement.writes if path not in theirs}
        hashes = {moves.get(p, p): file.sha256 for p, file in self._tree.files.items() if p not in drops}
        offset = sum(len(part.sources) for part in parts[: self.position])
        own = replace(
            own,
            sources=tuple(offset + index for index in own.sources),
            digest=model_digest(hashes | written),
            generated=generated(tree.files.keys() - theirs),
            overridden=tuple(sorted(arranged(self._yielded))),
        )
        parts.insert(self.position, own)
        sources += (self._old.sources[index] for other in self._others for index in other.part.sources)
        sources[offset:offset] = alone.sources
        empty = self._empty_directories() - tree.directories
        tree.directories |= empty
        changes = (change for change in self._old.changes if change.path in theirs or change.path in empty)
        layout = replace(alone.layout, changes=tuple(dict.fromkeys((*changes, *alone.layout.changes))))
        roles = [self._delivery_of(other.part).role for other in self._others]
        roles.insert(self.position, self.delivery.role)
        main = parts[roles.index("model") if "model" in roles else 0]
        return replace(
            alone,
            source_digest=sources[main.sources[0]].source_digest,
            fingerprint=None,
            sources=tuple(sources),
            parts=tuple(parts),
            layout=layout,
        )


def with_this_container(run: Run, manifest: Manifest, own: Part) -> Manifest:
    """Return the manifest with this container recorded, so that the pod's next container keeps the part."""
    containers = _with_container(own.containers, None if run.live else container.identify(run.env))
    if containers == own.containers:
        return manifest
    parts = (replace(part, containers=containers) if part == own else part for part in manifest.all_parts)
    return replace(manifest, parts=tuple(parts))


def _with_container(containers: tuple[str, ...], new: ContainerId | None) -> tuple[str, ...]:
    return containers if not new or str(new) in containers else (*containers, str(new))[-_MAX_CONTAINERS:]


def _choose_parts(new: Delivery, parts: Sequence[Delivery], *, live: bool) -> tuple[int | None, list[int]]:
    """Return the index of the part that holds an earlier version of `new`, and those of the parts to keep."""
    # `watch` takes over from an init container, so it replaces that container's model.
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
            # The old part looked like a tokenizer, but was a model whose weights had yet to be uploaded.
            return own, [index for index in others if index in siblings or parts[index].role != "model"]
        return own, others
    stays = [index in siblings or _complements(new, part, live=live) for index, part in enumerate(parts)]
    replaced = [part for part, kept in zip(parts, stays, strict=True) if not kept]
    for index, part in enumerate(parts):
        if stays[index] and index not in siblings:
            stays[index] = _is_still_wanted(new, part, replaced, is_later=not all(stays[:index]))
    return None, [index for index, kept in enumerate(stays) if kept]


def _complements(new: Delivery, old: Delivery, *, live: bool) -> bool:
    """Return whether two parts can make up one model, as weights and a tokenizer do."""
    if new.role == old.role == "support":
        return not _conflicts(new, old)
    if new.role != old.role and (old.role, new.role) != ("adapter", "model"):
        return True
    pods = {c.pod for c in new.containers if not (c.name or live or _NUMBERED_POD.fullmatch(c.pod))}
    if pods.isdisjoint(container.pod for container in old.containers):
        return False
    # The pod is the same, and the container is unknown. Two models in one directory replace each other.
    return new.role != old.role or _model_directories(new).isdisjoint(_model_directories(old))


def _is_still_wanted(new: Delivery, old: Delivery, replaced: list[Delivery], *, is_later: bool) -> bool:
    """Return whether to keep a part that complements `new`, and that this pod has not delivered."""
    if new.role == "support" and old.role != "support" and any(p.role == "support" for p in replaced):
        return True  # Only the tokenizer has changed.
    pods = {container.pod for container in new.containers}
    if pods and old.containers and pods.isdisjoint(container.pod for container in old.containers):
        return False
    # A part that came after the old model will be delivered again, if it is still wanted.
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
