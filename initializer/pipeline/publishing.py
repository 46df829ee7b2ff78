"""Publishes the models that a run has prepared."""

import logging
from collections.abc import Sequence

from initializer.core import paths
from initializer.core.layout import Layout
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.core.text import human_size
from initializer.fs import publish
from initializer.fs.staging import UNCHECKED, StagedTree
from initializer.pipeline import nesting
from initializer.pipeline.assembly import Outcome
from initializer.pipeline.setup import Target

# MERGED: Logs what a run has done.

_LINES_LOGGED = 50


def log_sources(root: Target) -> None:
    for selection in root.selections:
        if selection.located.name:
            log.info("%s is version %s", selection.located.name, selection.located.version)
        log.info("fetching %s to %s", selection.uri, paths.join(root.mount, selection.directory))


def log_outcome(root: str, manifest: Manifest, seconds: float, *, changed: bool) -> None:
    _log_layout(manifest.layout, with_changes=changed)
    files = manifest.files
    size = sum(file.size for file in files)
    unchecked = sum(file.verified_by in UNCHECKED for file in files)
    log.info(
        "%s %s: %d file%s, %s, %s, %s (%.2f s)",
        root,
        "is ready" if changed else "is up to date",
        len(files),
        "s" * (len(files) != 1),
        human_size(size),
        f"{unchecked} with no checksum from the source" if unchecked else "verified",
        manifest.digest,
        seconds,
        extra={"digest": manifest.digest, "files": len(files), "bytes": size},
    )


def _log_layout(layout: Layout, *, with_changes: bool) -> None:
    for change in layout.changes[:_LINES_LOGGED] if with_changes else ():
        origin = f"{change.moved_from} to " if change.moved_from else ""
        log.info("%s %s%s: %s", change.action, origin, change.path, change.reason)
    if max(len(layout.changes), len(layout.findings)) > _LINES_LOGGED:
        log.info("the manifest has the rest of the layout's changes and findings")
    for finding in layout.findings[:_LINES_LOGGED]:
        if finding.severity != "error":
            level = logging.WARNING if finding.severity == "warning" else logging.INFO
            fix = f". Fix: {finding.fix}" if finding.fix else ""
            log.log(level, "%s%s", finding.message.rstrip("."), fix, extra={"code": finding.code})


def publish_all(prepared: Sequence[tuple[Target, Outcome]]) -> None:
    """Whatever can still be refused is refused for every root before the first one changes."""
    updates = []
    for root, outcome in prepared:
        place = root.destination
        if outcome.tree and outcome.manifest:
            _take_over_outer_files(root, outcome.tree)
            update = publish.prepare(
                place.workspace, outcome.tree, outcome.manifest, place.old, outcome.hiding
            )
            updates.append(update)
        elif outcome.manifest and outcome.manifest.all_parts != place.old.parts:
            _note_container(root, outcome.manifest)
    publish.commit_all(updates)


def _take_over_outer_files(root: Target, tree: StagedTree) -> None:
    """A file that a run into an outer directory wrote is ours too, and needs no copy when it is replaced."""
    place = root.destination
    for _, file in nesting.outer_files(root.mount):
        new = tree.files.get(file.path)
        if new and new.sha256 != file.sha256 and place.old.holds(file.path, file.sha256):
            place.workspace.leftovers.add(file.path)


def _note_container(root: Target, manifest: Manifest) -> None:
    """The model is up to date, so a full volume must not stop the pod."""
    try:
        root.destination.old.rewrite(manifest)
    except OSError as error:
        log.warning("this container cannot be noted in the manifest of %s: %s", root.mount, error.strerror)
