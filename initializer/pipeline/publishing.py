"""Publishes the models that a run has built, and logs the result.

One run's DEST may lie inside another's. The inner manifest then owns the paths that it names, and the
outer manifest records them as overridden, so that both stay true.
"""

import contextlib
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from initializer.core import paths
from initializer.core.errors import InitializerError
from initializer.core.log import human_size, log
from initializer.core.manifest import FileRecord, Layout, Manifest, model_digest, read_manifest
from initializer.core.settings import Settings
from initializer.fs import publish
from initializer.fs.diff import parent_of, with_parents
from initializer.fs.previous import PreviousModel
from initializer.fs.staging import UNCHECKED, StagedFile, StagedTree
from initializer.fs.workspace import Workspace
from initializer.layout.editor import Arrangement
from initializer.pipeline.setup import Target

_MAX_LAYOUT_LINES = 50


@dataclass(frozen=True)
class BuiltModel:
    """A model that has passed every check. If DEST already holds it, only `header` is set."""

    # The manifest. It lacks its file records if there is a `tree` to make them from.
    header: Manifest
    # The files to publish.
    tree: StagedTree | None = None
    arrangement: Arrangement | None = None
    # The objects as they were stored, by item name.
    objects: Mapping[str, StagedFile] | None = None
    # Foreign files in DEST that a loader would open in place of the model's.
    hiding: Collection[str] = ()
    # The files after unpacking, and before any other step. It is kept only if the job wants it.
    source_tree: StagedTree | None = None

    @cached_property
    def manifest(self) -> Manifest:
        """The whole manifest. It is made on first use, so that it can reuse the memory of the listing."""
        if not self.tree:
            return self.header
        files = self.tree.files
        return replace(self.header, files=tuple(file_record(path, files[path]) for path in sorted(files)))


def file_record(path: str, file: StagedFile) -> FileRecord:
    return FileRecord(
        path=path,
        size=file.size,
        sha256=file.sha256,
        verified_by=file.verified_by,
        source=file.source,
        key=file.key,
        version=file.version,
        version_id=file.version_id,
        member=file.member,
        link=file.link,
        modified=file.modified,
    )


def publish_all(models: Sequence[tuple[Target, BuiltModel]]) -> None:
    """Put each model in its target. Every target is checked before the first one changes."""
    updates = []
    for target, model in models:
        workspace, old = target.destination.workspace, target.destination.old
        if model.tree:
            _take_over_outer_files(target, model.tree)
            updates.append(publish.prepare(workspace, model.tree, model.manifest, old, model.hiding))
        elif model.manifest.all_parts != old.parts:
            _record_container(target, model.manifest)
    publish.commit_all(updates)


def _record_container(target: Target, manifest: Manifest) -> None:
    """Add this container to the manifest. The model is up to date, so a full volume must not stop the pod."""
    try:
        target.destination.old.rewrite(manifest)
    except OSError as error:
        log.warning(
            "this container cannot be recorded in the manifest of %s: %s", target.path, error.strerror
        )


def _take_over_outer_files(target: Target, tree: StagedTree) -> None:
    """Replace the files that a run into an outer directory wrote, and keep no copy: they are not foreign."""
    for _, file in _outer_files(target.path):
        new = tree.files.get(file.path)
        if new and new.sha256 != file.sha256 and target.destination.old.holds(file.path, file.sha256):
            target.destination.workspace.leftovers.add(file.path)


def is_nested(dest: str) -> bool:
    """Return whether `dest` lies inside the destination of another run."""
    return any(os.path.isfile(f"{outer}/{paths.MANIFEST}") for outer in paths.parents(dest))


def nested_files(workspace: Workspace, files: Collection[str]) -> set[str]:
    """Return those of `files` that a destination inside this one has published."""
    found = set[str]()
    for directory in with_parents(map(parent_of, files)):
        manifest = f"{directory}/{paths.MANIFEST}"
        if manifest not in files and workspace.dest.status(manifest):
            listed = (f"{directory}/{file.path}" for file in _files_in(f"{workspace.path}/{directory}"))
            found.update(path for path in listed if path in files)
    return found


def mark_overridden(manifest: Manifest, taken: Collection[str]) -> Manifest:
    """Return the manifest without the files at these paths, which it then lists as overridden."""
    parts, lost = [], [file for file in manifest.files if file.path in taken]
    for part in manifest.all_parts:
        overridden = {*part.overridden, *(file.path for file in lost if manifest.is_of(part, file))}
        parts.append(
            replace(part, digest=part.digest or manifest.digest, overridden=tuple(sorted(overridden)))
        )
    files = tuple(file for file in manifest.files if file.path not in taken)
    digest = model_digest({file.path: file.sha256 for file in files})
    return replace(manifest, digest=digest, parts=tuple(parts), files=files)


def update_outer_manifests(dest: str, inner: Manifest, settings: Settings) -> None:
    """Mark the paths that `dest` has published as overridden in the manifests of the directories above it.

    Release the mutex of `dest` first. Runs take mutexes from the outside in, so holding it could deadlock.
    """
    if not (outer_files := list(_outer_files(dest))):
        return
    ours = {file.path for file in inner.files}
    for outer in {outer for outer, file in outer_files if file.path in ours}:
        taken = {f"{dest[len(outer) + 1 :]}/{path}" for path in ours}
        try:
            with Workspace(outer) as workspace:
                old = PreviousModel(workspace, settings)
                if manifest := old.manifest:
                    old.rewrite(mark_overridden(manifest, taken))
        except (OSError, InitializerError) as error:
            log.warning("the manifest in %s still names files that are now of %s: %s", outer, dest, error)


def _outer_files(dest: str) -> Iterator[tuple[str, FileRecord]]:
    """Yield each outer destination with each of its files inside `dest`. Paths are relative to `dest`."""
    for outer in paths.parents(dest):
        start = f"{dest[len(outer) + 1 :]}/"
        for file in _files_in(outer):
            if file.path.startswith(start):
                yield outer, replace(file, path=file.path[len(start) :])


def _files_in(dest: str) -> tuple[FileRecord, ...]:
    with contextlib.suppress(InitializerError):
        return read_manifest(dest).files
    return ()


def log_sources(target: Target) -> None:
    """Log what is about to be fetched, and where to."""
    for mapping in target.mappings:
        if mapping.located.name:
            log.info("%s is version %s", mapping.located.name, mapping.located.version)
        log.info("fetching %s to %s", mapping.uri, paths.join(target.path, mapping.directory))


def log_outcome(dest: str, manifest: Manifest, seconds: float, *, changed: bool) -> None:
    """Log the layout's changes and findings, and then one line that sums up the model."""
    log_layout(manifest.layout, with_changes=changed)
    files = manifest.files
    size = sum(file.size for file in files)
    unchecked = sum(file.verified_by in UNCHECKED for file in files)
    log.info(
        "%s %s: %d file%s, %s, %s, %s (%.2f s)",
        dest,
        "is ready" if changed else "is up to date",
        len(files),
        "s" * (len(files) != 1),
        human_size(size),
        f"{unchecked} with no checksum from the source" if unchecked else "verified",
        describe_digests(manifest),
        seconds,
        extra={
            "digest": manifest.digest,
            "source_digest": manifest.source_digest,
            "files": len(files),
            "bytes": size,
        },
    )


def describe_digests(manifest: Manifest) -> str:
    """Return the model's digest, and its sole source's where that is another."""
    if len(manifest.sources) > 1 or manifest.source_digest in (None, manifest.digest):
        return manifest.digest
    return f"{manifest.digest}, source digest {manifest.source_digest}"


def log_layout(layout: Layout, *, with_changes: bool) -> None:
    """Log a layout's findings that are no errors and, if asked, its changes."""
    for change in layout.changes[:_MAX_LAYOUT_LINES] if with_changes else ():
        origin = f"{change.moved_from} to " if change.moved_from else ""
        log.info("%s %s%s: %s", change.action, origin, change.path, change.reason)
    if max(len(layout.changes), len(layout.findings)) > _MAX_LAYOUT_LINES:
        log.info("the manifest has the rest of the layout's changes and findings")
    for finding in layout.findings[:_MAX_LAYOUT_LINES]:
        if finding.severity != "error":
            level = logging.WARNING if finding.severity == "warning" else logging.INFO
            fix = f". Fix: {finding.fix}" if finding.fix else ""
            log.log(level, "%s%s", finding.message.rstrip("."), fix, extra={"code": finding.code})
