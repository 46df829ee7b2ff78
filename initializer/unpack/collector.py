"""Builds a tree from archive members, within limits. Links become copies, so none reaches the disk."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.core.log import log
from initializer.core.settings import Settings
from initializer.core.text import human_size
from initializer.unpack.members import Member
from initializer.volume.files import require_space
from initializer.volume.staged import MadeFiles, StagedFile, StagedTree

_MODELCAR = "models"
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MOST_LINK_STEPS = 40
_SMALLEST_SPACE_CHECK = 2**20


class _Link(NamedTuple):
    target: str
    archive: StagedFile


class Collector:
    """Paths are relative to the source's own destination. A later member replaces an earlier one."""

    def __init__(self, made: MadeFiles, settings: Settings) -> None:
        self._made = made
        self._settings = settings
        self._nodes: dict[str, StagedFile | _Link] = {}
        self._folders: set[str] = set()
        self._members = 0
        self._size = 0
        # False while the archive's own space is being freed as it is read.
        self.checks_space = True

    def admit(self, members: int, size: int, subject: str | None) -> None:
        """Raise if this much more would pass a limit."""
        if self._members + members > self._settings.max_files:
            raise paths.too_many_files(subject or "the archive", self._settings.max_files)
        if self._size + size > self._settings.max_unpacked_size:
            raise UnsafeContent(
                f"{subject} unpacks to over {human_size(self._settings.max_unpacked_size)}",
                "raise STORAGE_MAX_UNPACKED_SIZE.",
            )
        if size >= _SMALLEST_SPACE_CHECK and self.checks_space:
            require_space(self._made.folder, size, f"unpacking {subject}")

    def _count_member(self, subject: str | None) -> None:
        self.admit(1, 0, subject)
        self._members += 1

    def counted(self, chunks: Iterable[bytes], subject: str | None) -> Iterator[bytes]:
        for chunk in chunks:
            self.admit(0, len(chunk), subject)
            self._size += len(chunk)
            yield chunk

    def add_file(
        self, path: str, chunks: Iterable[bytes], archive: StagedFile, executable: bool = False
    ) -> None:
        written = self._made.write(self.counted(chunks, archive.key), executable=executable)
        self._nodes[path] = replace(
            archive, location=written.location, size=written.size, sha256=written.sha256, link=None
        )

    def add_archive(
        self, members: Iterable[Member], archive: StagedFile, folder: str, *, layer: bool
    ) -> None:
        lower = set(self._nodes) if layer else set()
        for member in members:
            self._count_member(archive.key)
            path = self._path(member.name, folder, archive, layer)
            if path is None:
                if layer and posixpath.normpath(member.name).lstrip("/") in (_WHITEOUT + _MODELCAR, _OPAQUE):
                    self._remove("", lower)
                continue
            parent, _, name = path.rpartition("/")
            if layer and name.startswith(_WHITEOUT):
                self._remove(parent if name == _OPAQUE else paths.join(parent, name[len(_WHITEOUT) :]), lower)
            elif path and not paths.is_reserved(path):
                if layer:
                    self._uncover(path, member, lower)
                self._add(member, path, archive, folder, layer)

    def _path(self, name: str, folder: str, archive: StagedFile, layer: bool) -> str | None:
        """None for the parts of an image that are not the model."""
        if name.startswith("/") and not layer:
            raise UnsafeContent(
                f"{archive.key} holds the absolute name {name[:200]}", "pack it again with relative names."
            )
        path = paths.clean_path(name, self._settings.max_depth)
        if layer:
            top, _, path = path.partition("/")
            if top != _MODELCAR:
                return None
        return paths.join(folder, path)

    def _add(self, member: Member, path: str, archive: StagedFile, folder: str, layer: bool) -> None:
        if member.kind == "file":
            self.admit(0, member.size, archive.key)
            self.add_file(path, member.chunks, archive, member.executable)
        elif member.kind == "folder":
            self._folders.add(path)
        elif member.kind == "symlink":
            target = member.target
            if layer and f"{target}/".startswith(f"/{_MODELCAR}/"):
                target = "../" * path.count("/") + "." + target.removeprefix(f"/{_MODELCAR}")
            if target.startswith("/"):
                raise _bad_link(path, archive, "points outside the model")
            self._nodes[path] = _Link(target, archive)
        elif member.kind == "hardlink":
            original = self._nodes.get(self._path(member.target, folder, archive, layer) or "")
            if original is None:
                raise _bad_link(path, archive, "points to no file in the model")
            self._nodes[path] = original
        else:
            log.warning("leaving out %s, which is a device or a pipe", path)

    def _uncover(self, path: str, member: Member, lower: set[str]) -> None:
        """In a layer, a file replaces a lower folder of its name, and a folder a lower file."""
        for covered in lower.intersection((path, *paths.parents(path))):
            del self._nodes[covered]
            lower.discard(covered)
        if member.kind != "folder" and path in self._folders:
            self._remove(path, lower)
        self._folders.update(paths.parents(path))

    def _remove(self, path: str, lower: set[str]) -> None:
        def is_below(name: str) -> bool:
            return not path or f"{name}/".startswith(f"{path}/")

        for name in list(filter(is_below, lower)):
            del self._nodes[name]
            lower.remove(name)
        self._folders = {name for name in self._folders if not is_below(name)}

    def finish(self, folder: str) -> StagedTree:
        """The tree, with `folder` before each path."""
        tree = StagedTree(folders={paths.join(folder, path) for path in self._folders})
        used: set[str] = set()
        for path in self._nodes:
            if any(parent in self._nodes for parent in paths.parents(path)):
                raise UnsafeContent(
                    f"{path} lies below a link or a file", "pack the archive again without it."
                )
            for name, file in self._expand(path, path, ()):
                location = file.location
                if location in used:
                    self._count_member(file.key)
                    self.admit(0, file.size, file.key)
                    self._size += file.size
                    location = self._made.second_name(location)
                used.add(location)
                final = paths.join(folder, paths.clean_path(name, self._settings.max_depth))
                tree.files[final] = replace(file, location=location, member=final)
        return tree

    def _expand(self, name: str, path: str, through: tuple[str, ...]) -> Iterator[tuple[str, StagedFile]]:
        """The files that `path` stands for, under `name`."""
        node = self._nodes[path]
        if isinstance(node, StagedFile):
            yield name, node
            return
        target = self._resolve(path, node)
        # Links to folders of links multiply, even where no file lies at the end.
        self._count_member(node.archive.key)
        if (
            path in through
            or len(through) > _MOST_LINK_STEPS
            or not target
            or f"{path}/".startswith(f"{target}/")
        ):
            raise _bad_link(path, node.archive, "is part of a loop")
        below = [target] if target in self._nodes else [p for p in self._nodes if p.startswith(f"{target}/")]
        if not below and target not in self._folders:
            raise _bad_link(path, node.archive, "points to no file in the model")
        for inner in below:
            yield from self._expand(name + inner[len(target) :], inner, (*through, path))

    def _resolve(self, path: str, link: _Link) -> str:
        """As the kernel would, one name at a time, so that `a/..` through a link cannot mislead."""
        here, pending, steps = posixpath.dirname(path), link.target.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if part == "..":
                if not here:
                    raise _bad_link(path, link.archive, "points outside the model")
                here = posixpath.dirname(here)
            elif part not in ("", "."):
                node = self._nodes.get(paths.join(here, part))
                if not isinstance(node, _Link):
                    here = paths.join(here, part)
                elif (steps := steps + 1) > _MOST_LINK_STEPS:
                    raise _bad_link(path, link.archive, "is part of a loop")
                else:
                    pending += node.target.split("/")[::-1]
        return here


def _bad_link(path: str, archive: StagedFile, problem: str) -> UnsafeContent:
    return UnsafeContent(
        f"the link {path} in {archive.key} {problem}", "pack the files themselves (tar --dereference)."
    )
