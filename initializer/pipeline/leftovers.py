"""Deals with the files that another program has left in DEST.

KServe's initializer deletes nothing, so a claim that it filled holds parts of every earlier version.
A leftover with the store's checksum is adopted, as the claim may have no space for a second copy. One
that a loader would open in place of our model "hides" it, and publishing moves it aside.
"""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from initializer.core import paths
from initializer.core.manifest import Layout, Manifest
from initializer.core.types import Entry
from initializer.fs.directory import Directory
from initializer.fs.files import read_descriptor
from initializer.fs.mounts import mount_points
from initializer.fs.previous import ChecksumLookup, PreviousModel
from initializer.fs.staging import StagedFile
from initializer.layout.names import SAVED_MODEL, TRITON_FILES, directory_of, is_number, name_of
from initializer.layout.weights import superseded
from initializer.pipeline import container
from initializer.servers import registry
from initializer.transfer.checksums import Digests, worth_checking

# Fetching a smaller file costs no more than asking for its checksum.
_MIN_ADOPTED_BYTES = 2**20
VOCABULARY = re.compile(
    r"tokenizer\.(?:json|model.*)|vocab\.(?:json|txt)|merges\.txt|tekken\.json"
    r"|(?:spiece|spm|sentencepiece.*)\.model|.*\.tiktoken"
)
# transformers builds a tokenizer from tokenizer.json, whatever else is there, and adds the other two to it.
_TOKENIZER_OVERRIDES = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")
_VERSION_CONTENTS = {*SAVED_MODEL, *TRITON_FILES, "model.tflite"}


def hiding_files(dest: str | os.PathLike[str], manifest: Manifest) -> list[str]:
    """Return the leftovers that hide the model in `manifest`. An empty directory's path ends in "/"."""
    with Directory.open(os.fspath(dest)) as directory:
        return sorted(find(directory, {file.path for file in manifest.files}, manifest.layout))


def find(dest: Directory, delivered: Collection[str], layout: Layout) -> set[str]:
    """Return the leftovers in `dest` that would hide the `delivered` paths."""
    # By directory, the names of those delivered files that another file could hide.
    names: dict[str, set[str]] = defaultdict(set)
    for path in delivered:
        name = name_of(path)
        if "model" in name or "token" in name or name.endswith("config.json") or VOCABULARY.fullmatch(name):
            names[directory_of(path)].add(name)
    found = set(_higher_versions(dest, names, layout))
    for directory in {"", *names}:
        ours = [paths.join(directory, name) for name in names.get(directory, ())]
        others = (paths.join(directory, name) for name, is_dir in _scan(dest, directory) if not is_dir)
        if extra := [path for path in others if path not in delivered and not paths.is_reserved(path)]:
            pointer = paths.join(directory, "MLmodel")
            found |= superseded(extra, [*ours, pointer] if pointer in delivered else ours)
            found.update(registry.load(layout.server).competing_files(extra, ours, layout))
            config = paths.join(directory_of(directory), "config.pbtxt")
            is_configured = config in delivered or bool(dest.status(config))
            found.update(_preferred_graphs(directory, extra, ours, is_configured=is_configured))
            overrides = set(_overrides(extra, set(map(name_of, ours))))
            # In an emptyDir they are intended: another container of this pod has just added them.
            if overrides and not container.is_empty_dir(dest):
                found |= overrides
    if found:
        # What is mounted there was put there on purpose, and cannot be moved.
        start = f"{container.location_of(dest)}/"
        mounted = tuple(f"{point[len(start) :]}/" for point in mount_points() if point.startswith(start))
        return {path for path in found if not f"{path}/".startswith(mounted)}
    return found


def _preferred_graphs(
    directory: str, extra: list[str], ours: list[str], *, is_configured: bool
) -> Iterator[str]:
    """Yield the files in a version directory that its server tries before ours."""
    if is_number(name_of(directory)):
        for order in (SAVED_MODEL,) if is_configured else (SAVED_MODEL, tuple(TRITON_FILES)):
            tried = [paths.join(directory, name) for name in order]
            if first := next((path for path in tried if path in ours), None):
                yield from (path for path in tried[: tried.index(first)] if path in extra)


def _overrides(extra: Iterable[str], ours: set[str]) -> Iterator[str]:
    """Yield the files that transformers applies over a model or a tokenizer that is whole without them."""
    has_weights = any(name.startswith(("model", "pytorch_model")) for name in ours)
    is_model = has_weights and "config.json" in ours and "adapter_config.json" not in ours
    has_vocabulary = any(map(VOCABULARY.fullmatch, ours))
    for path in extra:
        name = name_of(path)
        if (is_model and name == "adapter_config.json") or (has_vocabulary and name in _TOKENIZER_OVERRIDES):
            yield path


def _higher_versions(dest: Directory, names: dict[str, set[str]], layout: Layout) -> Iterator[str]:
    """Yield what is in version directories above ours, as servers load the highest version by default."""
    highest: dict[str, int] = {}
    for directory in (directory for directory, ours in names.items() if ours & _VERSION_CONTENTS):
        version = directory.removesuffix("/model.savedmodel")
        if is_number(name_of(version)):
            highest[directory_of(version)] = max(int(name_of(version)), highest.get(directory_of(version), 0))
    for model in layout.models:
        base = "" if model.path == "." else model.path
        if not (model.version_policy or "").startswith("latest"):
            highest.pop(base, None)
        elif model.versions_present:
            highest[base] = max(model.versions_present)
    # With no model in the layout, a named server has a configuration file that chooses the versions.
    for base, ours in highest.items() if layout.models or not layout.server else ():
        for name, is_dir in _scan(dest, base):
            directory = paths.join(base, name)
            # A directory with a manifest is the destination of another run.
            is_higher = is_dir and is_number(name) and int(name) > ours
            if is_higher and (paths.MANIFEST, False) not in _scan(dest, directory):
                yield from _everything_in(dest, directory)


def _everything_in(dest: Directory, top: str) -> Iterator[str]:
    """Yield every file and empty directory below `top`."""
    pending = [top]
    while pending:
        if not (found := _scan(dest, directory := pending.pop())):
            yield f"{directory}/"
        pending += (f"{directory}/{name}" for name, is_dir in found if is_dir)
        yield from (f"{directory}/{name}" for name, is_dir in found if not is_dir)


def _scan(dest: Directory, directory: str) -> list[tuple[str, bool]]:
    with contextlib.suppress(OSError):
        return list(dest.scan(directory))
    return []


class AdoptingPreviousModel(PreviousModel):
    """The model in DEST, where a leftover also replaces a download if it has the store's checksum."""

    def copy_of(self, origin: str, entry: Entry, offered: ChecksumLookup) -> StagedFile | None:
        if file := super().copy_of(origin, entry, offered):
            return file
        is_plain = entry.encoding == "plain" and not entry.link_to and paths.is_plain(entry.path)
        if is_plain and (entry.size or 0) >= _MIN_ADOPTED_BYTES and entry.path not in self._large_files:
            with contextlib.suppress(OSError, ValueError):
                return self._adopt(entry, offered)
        return None

    @cached_property
    def _large_files(self) -> set[str]:
        """The paths of our own large files. The manifest already shows that they are of another version."""
        return {file.path for file in self.files() if file.size >= _MIN_ADOPTED_BYTES and file.key}

    def _adopt(self, entry: Entry, offered: ChecksumLookup) -> StagedFile | None:
        status = self._dest.status(entry.path)
        if not (status and stat.S_ISREG(status.st_mode) and status.st_size == entry.size):
            return None
        if entry.executable and not status.st_mode & stat.S_IXUSR:
            return None
        if not (checksums := worth_checking([offered()], md5=self._settings.md5)):
            return None
        digests = Digests(checksums[0], entry.size)
        for chunk in read_descriptor(self._dest.open_file(entry.path)):
            digests.update(chunk)
        sha256 = digests.sha256.hexdigest()
        self._hashed[entry.path] = (status.st_ctime_ns, sha256)
        if not digests.match():
            return None
        return StagedFile(
            entry.path,
            status.st_size,
            sha256,
            checksums[0].label,
            key=entry.key,
            version=entry.version,
            version_id=entry.version_id,
            modified=entry.modified,
            holder=self._dest,
        )
