"""`plan`: what a run would put where, without fetching the model."""

from dataclasses import dataclass, replace

from initializer.core.environment import Environment
from initializer.core.layout import Layout
from initializer.core.manifest import SourceRecord
from initializer.core.settings import Settings
from initializer.run import fingerprints, pipeline
from initializer.run.setup import open_run, scratch_path
from initializer.sources.base import Item

# For a named server, `plan` reads the small text files that decide the moves, and never weights.
_CONFIG_SUFFIXES = (".pbtxt", ".json", ".py", ".properties", ".yaml", ".yml", "MLmodel", "requirements.txt")
_LARGEST_CONFIG = 2**20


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


def plan(uri: str, dest: str, settings: Settings, env: Environment) -> Plan:
    def configuration(items: list[Item]) -> list[Item]:
        return list(filter(_is_config, items)) if settings.server or settings.version_policy else []

    with open_run([(uri, scratch_path(env))], replace(settings, cache=None), env, lasting=False) as run:
        (root,) = run.roots
        arrangement = pipeline.prepare(run, root, configuration).arrangement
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
    return Plan(destination=dest, sources=sources, files=files, layout=None if packed else arrangement.layout)


def _is_config(item: Item) -> bool:
    small = item.entry.size is not None and item.entry.size <= _LARGEST_CONFIG
    return small and not item.packed and item.path.endswith(_CONFIG_SUFFIXES)
