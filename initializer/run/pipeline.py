"""The order of a run's steps."""

from collections.abc import Callable
from functools import partial

from initializer.core.errors import (
    BadLayout,
    Corrupt,
    InitializerError,
    Mismatch,
    SourceChanged,
    UnsafeContent,
    UploadInProgress,
)
from initializer.core.layout import Layout
from initializer.layouts import Arrangement, examine
from initializer.run import assembly, fingerprints, needs, placement, settling, views
from initializer.run.assembly import Outcome
from initializer.run.rounds import open_rounds
from initializer.run.setup import Root, Run
from initializer.sources.base import Item

# For a command that only looks. Given the listed items, it returns a test for those that may be read
# where they are stored, or None if the model has to be fetched.
Peek = Callable[[list[Item]], Callable[[Item], bool] | None]


def prepare(run: Run, root: Root, peek: Peek | None = None) -> Outcome:
    """List, fetch, check and arrange one root's model. Nothing visible changes.

    With `peek`, a layout's errors are returned in the outcome. Otherwise they are raised.
    """
    for selection in root.selections:
        selection.list_first(run.waiter, None if peek else root.destination.old)
    if not peek and (manifest := fingerprints.current_manifest(run, root)):
        return Outcome(Arrangement(manifest.layout), manifest)
    for selection in root.selections:
        settling.settle(run, selection)
    if peek and (readable := peek(root.items)):
        return _examine_in_store(run, root, readable)
    with open_rounds(run, root) as rounds:
        fault: InitializerError | None
        while True:
            patience = run.settings.settle / 10
            try:
                outcome = assembly.assemble(run, root, rounds.fetch_until_steady())
                if peek or not (fault := outcome.refusal):
                    return outcome
                if any(finding.code == "missing-shard" for finding in outcome.arrangement.layout.findings):
                    patience = run.settings.settle
            except UploadInProgress:
                raise
            except (BadLayout, Mismatch, SourceChanged, Corrupt, UnsafeContent) as error:
                fault = error
            # A missing shard or a wrong digest is also what an unfinished upload looks like.
            rounds.wait_for_change(fault, patience)


def _examine_in_store(run: Run, root: Root, is_readable: Callable[[Item], bool]) -> Outcome:
    needs.follow_references(run, root, partial(views.open_in_store, run))
    needs.skip_unneeded(run, root)
    placement.refuse_clashes(root.items)
    if any(item.packed for item in root.items):
        return Outcome(Arrangement(Layout(kind="tree", path=".")))  # What an archive holds is not known.
    return Outcome(examine(views.in_store(run, root, filter(is_readable, root.items)), run.settings))
