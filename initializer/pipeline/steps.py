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
from initializer.layout import Arrangement, examine
from initializer.pipeline import assembly, fingerprints, mapping, policy, settling, views
from initializer.pipeline.assembly import Outcome
from initializer.pipeline.fetch import open_fetcher
from initializer.pipeline.setup import Run, Target
from initializer.sources.base import Item

# For a command that only looks. Given the listed items, it returns a test for those that may be read
# where they are stored, or None if the model has to be fetched.
Peek = Callable[[list[Item]], Callable[[Item], bool] | None]


def prepare(run: Run, root: Target, peek: Peek | None = None) -> Outcome:
    """List, fetch, check and arrange one root's model. Nothing visible changes.

    With `peek`, a layout's errors are returned in the outcome. Otherwise they are raised.
    """
    for selection in root.selections:
        selection.list_first(run.waiter, None if peek else root.destination.old)
    if not peek and (manifest := fingerprints.current_manifest(run, root)):
        return Outcome(Arrangement(manifest.layout), manifest)
    for selection in root.selections:
        settling.settle(run, selection)
        if not selection.pin:
            mapping.name_unmatched_patterns(selection.snapshot, selection.source, run.settings)
    if peek and not _needs_every_byte(run, root) and (readable := peek(root.items)):
        return _examine_in_store(run, root, readable)
    with open_fetcher(run, root) as rounds:
        fault: InitializerError | None
        while True:
            patience = run.settings.settle / 10
            try:
                fetched = rounds.fetch_until_steady()
                policy.check(root.items, fetched.objects)
                outcome = assembly.assemble(run, root, fetched)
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


def _needs_every_byte(run: Run, root: Target) -> bool:
    """Whether a download would make a check that headers cannot answer."""
    settings, items = run.settings, root.items
    if (
        run.requirements.lock
        or run.requirements.signers
        or settings.expect_digest
        or settings.require_checksum
    ):
        return True
    if run.job.gate.checks_pickles and (run.requirements.encrypted or not all(map(views.is_plain, items))):
        return True
    return any(item.source.written_at(item.entry) for item in policy.lists_among(items))


def _examine_in_store(run: Run, root: Target, is_readable: Callable[[Item], bool]) -> Outcome:
    views.follow_references(run, root, partial(views.open_in_store, run))
    views.skip_unneeded(run, root)
    mapping.refuse_clashes(root.items)
    if any(item.packed for item in root.items):
        return Outcome(Arrangement(Layout(kind="tree", path=".")))  # What an archive holds is not known.
    if not run.requirements.encrypted:
        from initializer.pipeline.decryption import refuse_ciphertext

        refuse_ciphertext((item.path for item in root.items), run.settings)
    arrangement = examine(views.in_store(run, root, filter(is_readable, root.items)), run.settings)
    if run.job.gate.checks_pickles and not assembly.refusal_of(arrangement.layout):
        stored, drops = views.in_store(run, root, root.items), set(arrangement.drops)
        run.job.gate.check_stored_pickles(
            {p: s for p, s in stored.files.items() if p not in drops}, stored.open
        )
    return Outcome(arrangement)
