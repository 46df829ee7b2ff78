"""`plan`: what a run would put where, without fetching the model."""

from dataclasses import dataclass

from initializer.core.layout import Layout
from initializer.core.manifest import SourceRecord
from initializer.pipeline import fingerprints, steps, views
from initializer.pipeline.job import Job
from initializer.pipeline.setup import open_run
from initializer.sources.base import Item


@dataclass(frozen=True, kw_only=True)
class PlannedFile:
    # Relative to the destination. For an archive, the object's own name.
    path: str
    size: int | None
    source: int
    key: str
    version: str | None
    unpack: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    destination: str
    sources: tuple[SourceRecord, ...]
    files: tuple[PlannedFile, ...]
    # None where it depends on what an archive holds.
    layout: Layout | None


def plan(job: Job) -> Plan:
    def is_readable(item: Item) -> bool:
        """For a named server, the files that decide the moves."""
        return bool(job.settings.server or job.settings.version_policy) and views.is_config(item)

    with open_run(job, "scratch") as run:
        (root,) = run.roots
        arrangement = steps.prepare(run, root, lambda _: is_readable).arrangement
        sources = tuple(fingerprints.source_record(run, selection) for selection in root.selections)
    packed = any(item.packed for item in root.items)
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
        for item in root.items
        if item.path not in drops
    )
    return Plan(
        destination=job.destinations[0],
        sources=sources,
        files=files,
        layout=None if packed else arrangement.layout,
    )
