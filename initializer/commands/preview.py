"""`plan` and `inspect`: what a run would do, without a destination."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from initializer import layouts
from initializer.commands.lock import scratch_folder
from initializer.core.environment import Environment
from initializer.core.layout import Layout
from initializer.core.manifest import SourceRecord
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.layouts.api import Arrangement, Tree
from initializer.run import assembly, pipeline, placement
from initializer.run.requirements import Requirements
from initializer.run.selection import Selection
from initializer.run.waiting import Waiter
from initializer.sources.base import Context, Item
from initializer.transfer.remote_file import open_remote
from initializer.volume.files import remove_tree, reporting_volume_errors
from initializer.volume.mounts import roots_of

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
class Preview:
    destination: str
    sources: tuple[SourceRecord, ...]
    files: tuple[PlannedFile, ...]
    # None where it depends on what an archive holds.
    layout: Layout | None


def preview(uri: str, dest: str, settings: Settings, env: Environment) -> Preview:
    with _listed(uri, settings, env) as (selection, context):
        items = selection.items

        def is_config(item: Item) -> bool:
            small = item.entry.size is not None and item.entry.size <= _LARGEST_CONFIG
            return (
                bool(settings.server or settings.version_policy)
                and small
                and item.path.endswith(_CONFIG_SUFFIXES)
            )

        arrangement = None
        if not any(item.packed for item in items):
            arrangement = _examine(selection, context, readable=list(filter(is_config, items)))
        moves, drops = (arrangement.moves, set(arrangement.drops)) if arrangement else ({}, set())
        files = tuple(
            PlannedFile(
                path=moves.get(item.path, item.path),
                size=item.entry.size,
                source=item.index,
                key=item.entry.key,
                version=item.entry.version,
                unpack=item.packed,
            )
            for item in items
            if item.path not in drops
        )
        layout = arrangement.layout if arrangement else None
        return Preview(destination=dest, sources=(selection.record(None),), files=files, layout=layout)


def inspect(uri: str, settings: Settings, env: Environment) -> Layout:
    """Reads file headers in place. Only what must be unpacked or decoded is fetched whole."""
    with _listed(uri, settings, env) as (selection, context):
        plain = all(i.entry.encoding == "plain" and i.entry.size is not None for i in selection.items)
        if (
            plain
            and not any(item.packed for item in selection.items)
            and not env.flag("CONFIDENTIAL_ENABLED")
        ):
            return _examine(selection, context, readable=selection.items).layout
    try:
        with scratch_folder() as folder, pipeline.staged([(uri, folder)], settings, env) as [(_, staged)]:
            return staged.manifest.layout
    except assembly.Refused as refusal:
        return refusal.layout


@contextlib.contextmanager
def _listed(uri: str, settings: Settings, env: Environment) -> Iterator[tuple[Selection, Context]]:
    layouts.check_settings(settings)
    # Most sources never make this folder, so a read-only root does no harm.
    scratch = os.path.join(env.get("TMPDIR", "/tmp"), f"storage-initializer-{os.urandom(12).hex()}")
    context = Context(env, settings, Retry(settings), scratch)
    with contextlib.ExitStack() as stack:
        stack.enter_context(reporting_volume_errors(os.path.dirname(scratch)))
        stack.callback(remove_tree, scratch)
        stack.callback(context.retry.cancel)
        ((root, placements),) = (roots := roots_of([(uri, scratch)])).items()
        (selection,) = pipeline.select(placements, context, stack)
        waiter = Waiter(context)
        pipeline.hold_to_lock(Requirements.load(context, waiter), roots, {root: [selection]})
        selection.list_first(waiter)
        placement.refuse_clashes(selection.items)
        yield selection, context


def _examine(selection: Selection, context: Context, readable: list[Item]) -> Arrangement:
    entries = {item.path: item.entry for item in readable if item.entry.encoding == "plain"}

    def open_file(path: str) -> BinaryIO:
        if path not in entries:
            raise OSError(f"{path} is not fetched for a plan")
        return open_remote(selection.source, entries[path], context.retry)

    tree = Tree(
        files={item.path: item.entry.size or 0 for item in selection.items},
        open=open_file,
        folders=set(selection.folders()),
        name_hint=assembly.name_hint(selection),
    )
    return layouts.examine(tree, context.settings)
