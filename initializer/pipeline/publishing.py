"""Publishes the models that a run has prepared."""

from collections.abc import Sequence

from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.fs import publish
from initializer.fs.staging import StagedTree
from initializer.pipeline import nesting
from initializer.pipeline.assembly import Outcome
from initializer.pipeline.setup import Root


def publish_all(prepared: Sequence[tuple[Root, Outcome]]) -> None:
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


def _take_over_outer_files(root: Root, tree: StagedTree) -> None:
    """A file that a run into an outer directory wrote is ours too, and needs no copy when it is replaced."""
    place = root.destination
    for _, file in nesting.outer_files(root.mount):
        new = tree.files.get(file.path)
        if new and new.sha256 != file.sha256 and place.old.holds(file.path, file.sha256):
            place.workspace.leftovers.add(file.path)


def _note_container(root: Root, manifest: Manifest) -> None:
    """The model is up to date, so a full volume must not stop the pod."""
    try:
        root.destination.old.rewrite(manifest)
    except OSError as error:
        log.warning("this container cannot be noted in the manifest of %s: %s", root.mount, error.strerror)
