"""Keeps both manifests true when the DEST of one run lies inside that of another.

The inner destination has the paths that its manifest names, and the outer manifest leaves them out.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import replace

from initializer.core import paths
from initializer.core.errors import InitializerError
from initializer.core.log import log
from initializer.core.manifest import FileRecord, Manifest, model_digest, read_manifest
from initializer.core.settings import Settings
from initializer.fs.diff import parent_of, with_parents
from initializer.fs.previous import PreviousModel
from initializer.fs.workspace import Workspace


def is_inner(root: str) -> bool:
    return any(os.path.isfile(f"{outer}/{paths.MANIFEST}") for outer in paths.parents(root))


def inner_files(workspace: Workspace, files: Collection[str]) -> set[str]:
    """Return those of `files` that a destination further in has published."""
    found = set[str]()
    for directory in with_parents(map(parent_of, files)):
        manifest = f"{directory}/{paths.MANIFEST}"
        if manifest not in files and workspace.dest.status(manifest):
            listed = (f"{directory}/{file.path}" for file in _files_in(f"{workspace.root}/{directory}"))
            found.update(path for path in listed if path in files)
    return found


def outer_files(root: str) -> Iterator[tuple[str, FileRecord]]:
    """Yield each outer destination with its files in `root`, whose paths then start from there."""
    for outer in paths.parents(root):
        start = f"{root[len(outer) + 1 :]}/"
        for file in _files_in(outer):
            if file.path.startswith(start):
                yield outer, replace(file, path=file.path[len(start) :])


def without(manifest: Manifest, taken: Collection[str]) -> Manifest:
    """Return the manifest with these paths recorded as overridden, in place of their files."""
    parts, lost = [], [file for file in manifest.files if file.path in taken]
    for part in manifest.all_parts:
        overridden = {*part.overridden, *(file.path for file in lost if manifest.is_of(part, file))}
        parts.append(
            replace(part, digest=part.digest or manifest.digest, overridden=tuple(sorted(overridden)))
        )
    files = tuple(file for file in manifest.files if file.path not in taken)
    digest = model_digest({file.path: file.sha256 for file in files})
    return replace(manifest, digest=digest, parts=tuple(parts), files=files)


def amend_outer(root: str, inner: Manifest, settings: Settings) -> None:
    """Take the inner destination's paths out of the outer manifests.

    The inner destination must have been released, as runs take destinations from the outside in.
    """
    if not (shared := list(outer_files(root))):
        return
    ours = {file.path for file in inner.files}
    for outer in {outer for outer, file in shared if file.path in ours}:
        taken = {f"{root[len(outer) + 1 :]}/{path}" for path in ours}
        try:
            with Workspace(outer) as workspace:
                old = PreviousModel(workspace, settings)
                if manifest := old.manifest:
                    old.rewrite(without(manifest, taken))
        except (OSError, InitializerError) as error:
            log.warning("the manifest in %s still names files that are now of %s: %s", outer, root, error)


def _files_in(dest: str) -> tuple[FileRecord, ...]:
    with contextlib.suppress(InitializerError):
        return read_manifest(dest).files
    return ()
