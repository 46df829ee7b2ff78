"""Collects the extracted members of a source's archives or layers into one tree of staged files."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from initializer.archives import layers
from initializer.archives.extract import ExtractedMember
from initializer.archives.limits import UnpackCounter
from initializer.archives.links import ArchiveLink, LinkResolver, bad_link
from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.core.log import log
from initializer.fs.directory import Directory
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.layout.names import directory_of
from initializer.layout.weights import superseded

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".safetensors.index.json", ".bin.index.json")
# Weights whose dates lie this far apart come from different saves. Copying one save can take many minutes.
_MIN_GAP_SECONDS = 6 * 3600
_MAX_SAVES = 16


class Collector:
    """Merges archives in order, so that a later member replaces an earlier one of the same path.

    Links become copies, so none reaches the disk. Paths are relative to the source's own destination.
    """

    def __init__(self) -> None:
        self._nodes: dict[str, StagedFile | ArchiveLink] = {}
        self._directories: set[str] = set()
        # The dates of the weight files. Layers are left out, as images are often built with no real dates.
        self._dates: dict[str, float] = {}

    def add(
        self, members: Sequence[ExtractedMember], archive: StagedFile, directory: str, *, layer: bool
    ) -> None:
        """Add one archive's members under `directory`. A layer first removes what it hides."""
        if layer:
            is_hidden = layers.hidden_by(((m.path, m.kind == "directory") for m in members), directory)
            self._nodes = {path: node for path, node in self._nodes.items() if not is_hidden(path, False)}
            self._directories = {path for path in self._directories if not is_hidden(path, True)}

        def placed(name: str) -> str:
            inside = layers.path_in_model(name) if layer else name
            return paths.join(directory, inside) if inside else ""

        for member in members:
            path = placed(member.path)
            if not path or paths.is_reserved(path) or (layer and layers.is_whiteout(path)):
                continue
            if layer:
                self._directories.update(paths.parents(path))
            elif path.endswith(_WEIGHT_SUFFIXES):
                self._dates[path] = member.modified
            if file := member.file:
                self._nodes[path] = replace(
                    archive, location=file.location, size=file.size, sha256=file.sha256, link=None
                )
            elif member.kind == "directory":
                self._directories.add(path)
            elif member.kind == "symlink":
                self._nodes[path] = _symlink(path, member.target, archive, layer=layer)
            elif member.kind == "hardlink":
                if not (original := self._nodes.get(placed(os.path.normpath(member.target).lstrip("/")))):
                    raise bad_link(path, archive.key, "points to no file in the model")
                self._nodes[path] = original
            else:
                log.warning("leaving out %s, which is a device or a pipe", path)

    def finish(self, directory: str, generated: GeneratedFiles, counter: UnpackCounter) -> StagedTree:
        """Resolve the links and return the tree, with `directory` before each path."""
        for path in {path.rpartition("/")[0]: path for path in self._nodes}.values():
            if any(parent in self._nodes for parent in paths.parents(path)):
                raise UnsafeContent(
                    f"{path} lies below a link or a file", "pack the archive again without it."
                )
        links = LinkResolver(self._nodes, self._directories)
        for path in self._nodes:
            counter.add(members=links.count(path) - 1)
        tree = StagedTree(directories={paths.join(directory, path) for path in self._directories})
        used: set[str] = set()
        with Directory.open(generated.directory) as work_directory:
            for name, file in (found for path in self._nodes for found in links.expand(path)):
                if (location := file.location) in used:
                    counter.add(size=file.size)
                    location = generated.link_or_copy(work_directory, os.path.basename(location))
                used.add(location)
                final = paths.join(directory, paths.clean_path(name, counter.settings.max_depth))
                tree.files[final] = replace(file, location=location, member=final)
        # A signature covers all of its files as one version, so none of them is stale.
        if not (counter.settings.signature_key or counter.settings.signature_ca):
            for path in sorted(_stale_weights(self._dates)):
                if tree.files.pop(paths.join(directory, path), None):
                    log.warning(
                        "leaving out %s, which would hide the newer weights in %s", path, counter.subject
                    )
        # `extract` checked each archive, but layers add up, and a link to a directory repeats it.
        counter.check_directories([*tree.files, *tree.directories])
        return tree


def _symlink(path: str, target: str, archive: StagedFile, *, layer: bool) -> ArchiveLink:
    """Return the link, if it is relative. A layer's absolute link into /models is made relative first."""
    top = f"/{layers.MODEL_DIRECTORY}"
    if layer and f"{target}/".startswith(f"{top}/"):
        target = "../" * path.count("/") + "." + target.removeprefix(top)
    if target.startswith("/"):
        raise bad_link(path, archive.key, "points outside the model")
    return ArchiveLink(target, archive.key)


def _stale_weights(dates: Mapping[str, float]) -> set[str]:
    """Return the weights that an earlier save left behind, and that would hide those of a later save.

    `dates` gives each member's time of modification. A date of 0 or less is a tool's placeholder.
    """
    by_directory = defaultdict(list)
    for path in sorted(dates, key=dates.__getitem__):
        if dates[path] > 0:
            by_directory[directory_of(path)].append(path)
    stale: set[str] = set()
    for by_date in by_directory.values():
        gaps = (dates[later] - dates[earlier] for earlier, later in pairwise(by_date))
        starts = [start for start, gap in enumerate(gaps, 1) if gap >= _MIN_GAP_SECONDS]
        for start in starts[-_MAX_SAVES:]:
            stale |= superseded(by_date[:start], by_date[start:])
    return stale
