"""`plan` and `inspect`, which say what a download would do and publish nothing.

Both read the model where it is stored, with ranged requests. They download it into TMPDIR only for a check
that needs all of its bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from initializer.core.manifest import Layout, SourceRecord
from initializer.layout.editor import Arrangement
from initializer.pipeline import fingerprints, steps, views
from initializer.pipeline.mapping import refuse_clashes
from initializer.pipeline.policy import checksum_lists
from initializer.pipeline.setup import Job, Run, Target, open_run
from initializer.servers.check import examine
from initializer.sources.base import Item


@dataclass(frozen=True, kw_only=True)
class PlannedFile:
    """One object that a download would fetch."""

    # Relative to the destination. For an archive, the object's own name.
    path: str
    size: int | None
    source: int
    key: str
    version: str | None
    unpack: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The result of `plan`, with the fields that --json prints."""

    destination: str
    sources: tuple[SourceRecord, ...]
    files: tuple[PlannedFile, ...]
    # None if it depends on what an archive holds.
    layout: Layout | None


def inspect(job: Job) -> Layout:
    """Say what a model is and whether the server could load it, from the headers of all its files."""
    with open_run(job, "scratch") as run:
        target = _list(run)
        if _checks_need_download(run, target) or not _is_readable_in_store(run, target):
            return _examine_download(run, target).layout
        return _examine_in_store(run, target, may_read=lambda _: True).layout


def plan(job: Job) -> Plan:
    """Say what would land where. Only the configuration files that decide a server's moves are read."""
    reads_configs = bool(job.settings.server or job.settings.version_policy)
    with open_run(job, "scratch") as run:
        target = _list(run)
        if _checks_need_download(run, target):
            arrangement = _examine_download(run, target)
        else:
            arrangement = _examine_in_store(run, target, lambda i: reads_configs and views.is_config(i))
        sources = tuple(fingerprints.source_record(run, mapping) for mapping in target.mappings)
    packed = any(item.packed for item in target.items)
    moves, drops = ({}, set()) if packed else (arrangement.moves, set(arrangement.drops))
    files = tuple(
        PlannedFile(
            path=moves.get(item.path, item.path),
            size=item.entry.size,
            source=item.index,
            key=item.entry.key,
            version=item.entry.version,
            unpack=item.packed,
        )
        for item in target.items
        if item.path not in drops
    )
    layout = None if packed else arrangement.layout
    return Plan(destination=job.destinations[0], sources=sources, files=files, layout=layout)


def _list(run: Run) -> Target:
    """List the run's only source, wait for any upload to it, and return its target."""
    (target,) = run.targets
    target.mappings[0].list_first(run.waiter, None)
    steps.settle(run, target)
    return target


def _is_readable_in_store(run: Run, target: Target) -> bool:
    """Return whether ranged requests can read every file, with nothing to unpack, inflate or decrypt."""
    return not run.policy.decrypts and all(
        item.entry.encoding == "plain" and item.entry.size is not None and not item.packed
        for item in target.items
    )


def _checks_need_download(run: Run, target: Target) -> bool:
    """Return whether a download would make a check that ranged requests cannot."""
    if run.policy.needs_hashes or run.job.verification_digest:
        return True
    if run.policy.checks_pickles and not _is_readable_in_store(run, target):
        return True
    return any(item.source.written_at(item.entry) for item in checksum_lists(target.items))


def _examine_download(run: Run, target: Target) -> Arrangement:
    """Build the model in TMPDIR, and return the result of its layout check, with or without errors."""
    try:
        arrangement = steps.build_when_complete(run, target, waits_if_unloadable=False).arrangement
    except steps.Unloadable as unloadable:
        return unloadable.arrangement
    assert arrangement
    return arrangement


def _examine_in_store(run: Run, target: Target, may_read: Callable[[Item], bool]) -> Arrangement:
    """Make a download's checks on the stored objects. The layout check opens only what it `may_read`."""
    views.follow_references(run, target, partial(views.open_in_store, run))
    views.skip_unneeded(run, target)
    refuse_clashes(target.items)
    if any(item.packed for item in target.items):
        return Arrangement(Layout(kind="tree", path="."))  # What an archive holds is not known.
    if not run.policy.decrypts:
        run.policy.refuse_ciphertext(item.path for item in target.items)
    arrangement = examine(views.in_store(run, target, filter(may_read, target.items)), run.settings)
    if run.policy.checks_pickles and not steps.layout_error(arrangement.layout):
        stored, drops = views.in_store(run, target, target.items), set(arrangement.drops)
        run.policy.check_pickles({p: size for p, size in stored.files.items() if p not in drops}, stored.open)
    return arrangement
