"""Builds a tree from extracted members. Links become copies, so none reaches the disk."""

import os
from collections.abc import Sequence
from dataclasses import replace

from initializer.archives import layers, stale
from initializer.archives.links import Link, Links, bad_link
from initializer.archives.members import Extracted
from initializer.archives.tally import Tally
from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.core.log import log
from initializer.fs.directory import Folder
from initializer.fs.staging import MadeFiles, StagedFile, StagedTree


class Collector:
    """Paths are relative to the source's own destination. A later member replaces an earlier one."""

    def __init__(self) -> None:
        self._nodes: dict[str, StagedFile | Link] = {}
        self._folders: set[str] = set()
        # Of the weights among the members. An image's layers are often built with no real dates.
        self._dates: dict[str, float] = {}

    def add(self, members: Sequence[Extracted], archive: StagedFile, folder: str, *, layer: bool) -> None:
        if layer:
            is_hidden = layers.hidden_by(members, folder)
            self._nodes = {path: node for path, node in self._nodes.items() if not is_hidden(path, False)}
            self._folders = {path for path in self._folders if not is_hidden(path, True)}

        def placed(name: str) -> str:
            inside = layers.in_model(name) if layer else name
            return paths.join(folder, inside) if inside else ""

        for member in members:
            path = placed(member.path)
            if not path or paths.is_reserved(path) or (layer and layers.is_whiteout(path)):
                continue
            if layer:
                self._folders.update(paths.parents(path))
            elif path.endswith(stale.WEIGHTS):
                self._dates[path] = member.modified
            if file := member.file:
                self._nodes[path] = replace(
                    archive, location=file.location, size=file.size, sha256=file.sha256, link=None
                )
            elif member.kind == "folder":
                self._folders.add(path)
            elif member.kind == "symlink":
                self._nodes[path] = _link(path, member.target, archive, layer=layer)
            elif member.kind == "hardlink":
                if not (original := self._nodes.get(placed(os.path.normpath(member.target).lstrip("/")))):
                    raise bad_link(path, archive.key, "points to no file in the model")
                self._nodes[path] = original
            else:
                log.warning("leaving out %s, which is a device or a pipe", path)

    def finish(self, folder: str, made: MadeFiles, tally: Tally) -> StagedTree:
        """The tree, with `folder` before each path."""
        for path in {path.rpartition("/")[0]: path for path in self._nodes}.values():
            if any(parent in self._nodes for parent in paths.parents(path)):
                raise UnsafeContent(
                    f"{path} lies below a link or a file", "pack the archive again without it."
                )
        links = Links(self._nodes, self._folders)
        for path in self._nodes:
            tally.add(links.count(path) - 1, 0)
        tree = StagedTree(folders={paths.join(folder, path) for path in self._folders})
        used: set[str] = set()
        with Folder.open(made.folder) as holder:
            for name, file in (found for path in self._nodes for found in links.expand(path)):
                if (location := file.location) in used:
                    tally.add(0, file.size)
                    location = made.second_name(holder, os.path.basename(location))
                used.add(location)
                final = paths.join(folder, paths.clean_path(name, tally.settings.max_depth))
                tree.files[final] = replace(file, location=location, member=final)
        # A signature vouches for all of its files as one version.
        if not (tally.settings.signature_key or tally.settings.signature_ca):
            for path in sorted(stale.stale_weights(self._dates)):
                if tree.files.pop(paths.join(folder, path), None):
                    log.warning(
                        "leaving out %s, which would hide the newer weights in %s", path, tally.subject
                    )
        # Links to directories repeat them, and layers add up.
        tally.admit_directories([*tree.files, *tree.folders])
        return tree


def _link(path: str, target: str, archive: StagedFile, *, layer: bool) -> Link:
    top = f"/{layers.MODELCAR}"
    if layer and f"{target}/".startswith(f"{top}/"):
        target = "../" * path.count("/") + "." + target.removeprefix(top)
    if target.startswith("/"):
        raise bad_link(path, archive.key, "points outside the model")
    return Link(target, archive.key)
