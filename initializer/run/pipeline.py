"""The order of a run's steps."""

from collections.abc import Callable, Sequence

from initializer.core.errors import BadLayout, Corrupt, InitializerError, Mismatch, SourceChanged
from initializer.layouts import Arrangement
from initializer.run import assembly, fingerprints, placement, views
from initializer.run.assembly import Outcome
from initializer.run.rounds import open_rounds
from initializer.run.setup import Root, Run
from initializer.sources.base import Item
from initializer.volume import journal, publish

# For a command that only looks: which of the listed items may be read where they are. With None, the
# model has to be fetched.
Peek = Callable[[list[Item]], list[Item] | None]


def prepare(run: Run, root: Root, peek: Peek | None = None) -> Outcome:
    """List, fetch, check and arrange one root's model. Nothing visible changes.

    With `peek`, a layout's errors are returned in the outcome. Otherwise they are raised.
    """
    for selection in root.selections:
        selection.list_first(run.waiter, None if peek else root.destination.old)
    if peek and (readable := peek(root.items)) is not None:
        placement.refuse_clashes(root.items)
        return Outcome(views.examine_in_store(run, root, readable))
    if manifest := fingerprints.current_manifest(run, root):
        run.requirements.check_digest(manifest, None)
        return Outcome(Arrangement(manifest.layout), manifest)
    with open_rounds(run, root) as rounds:
        fault: InitializerError | None
        while True:
            try:
                outcome = assembly.assemble(run, root, rounds.fetch_until_steady())
                if peek or not (fault := outcome.refusal):
                    return outcome
            except (BadLayout, Mismatch, SourceChanged, Corrupt) as error:
                fault = error
            # A missing shard or a wrong digest is also what an unfinished upload looks like.
            rounds.wait_for_change(fault)


def publish_all(prepared: Sequence[tuple[Root, Outcome]]) -> None:
    """Whatever can still be refused is refused for every root before the first one changes."""
    updates = []
    for root, outcome in prepared:
        if outcome.tree and outcome.manifest:
            place = root.destination
            steps = publish.prepare(place.workspace, place.made, outcome.tree, outcome.manifest, place.old)
            updates.append((root.path, steps))
    for path, steps in updates:
        journal.commit(path, steps)
