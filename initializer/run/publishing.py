"""Publishes the models that a run has prepared."""

from collections.abc import Sequence

from initializer.run.assembly import Outcome
from initializer.run.setup import Root
from initializer.volume import publish


def publish_all(prepared: Sequence[tuple[Root, Outcome]]) -> None:
    """Whatever can still be refused is refused for every root before the first one changes."""
    updates = []
    for root, outcome in prepared:
        if outcome.tree and outcome.manifest:
            place = root.destination
            updates.append(publish.prepare(place.workspace, outcome.tree, outcome.manifest, place.old))
    publish.commit_all(updates)
