"""A whole run: lock every root, stage them all, then publish each."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from initializer import layouts
from initializer.core import paths
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.text import human_size
from initializer.run import assembly
from initializer.run.requirements import Requirements
from initializer.run.selection import Selection
from initializer.run.staging import Staged, Staging
from initializer.run.waiting import Waiter
from initializer.sources.base import Context
from initializer.volume import journal, publish
from initializer.volume.files import volume_error
from initializer.volume.mounts import Pair, roots_of
from initializer.volume.staged import UNCHECKED
from initializer.volume.workspace import Workspace

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache

Pairs = Sequence[tuple[str, str]]


def deliver(pairs: Pairs, settings: Settings, env: Environment) -> list[Manifest]:
    """One manifest for each root, in the order of their paths."""
    started = time.monotonic()
    with staged(pairs, settings, env) as results:
        updates = []
        for staging, result in results:
            if result.tree:
                workspace, made = staging.workspace, staging.made
                steps = publish.prepare(workspace, made, result.tree, result.manifest, staging.old)
                updates.append((workspace.root, steps))
        for root, steps in updates:
            journal.commit(root, steps)
    for staging, result in results:
        assembly.log_layout(result.manifest.layout, with_changes=bool(result.tree))
        _log_outcome(staging.workspace.root, result, time.monotonic() - started)
    return [result.manifest for _, result in results]


@contextlib.contextmanager
def staged(pairs: Pairs, settings: Settings, env: Environment) -> Iterator[list[tuple[Staging, Staged]]]:
    """Each root's model, fetched and checked, while the roots are locked."""
    roots = roots_of(pairs)
    if len(roots) > 1 and settings.expect_digest:
        raise BadConfig("one digest cannot describe several destinations", "use --lock, or one run for each.")
    layouts.check_settings(settings)
    root = next(iter(roots))
    try:
        with contextlib.ExitStack() as stack:
            context = Context(env, settings, Retry(settings), f"{root}/{paths.WORK}/scratch", tuple(roots))
            stack.callback(context.retry.cancel)
            waiter = Waiter(context)
            selections = {path: select(placements, context, stack) for path, placements in roots.items()}
            workspaces = [stack.enter_context(Workspace(path)) for path in roots]
            requirements = Requirements.load(context, waiter)
            hold_to_lock(requirements, roots, selections)
            cache = _open_cache(context, stack)
            results = []
            for workspace in workspaces:
                root = workspace.root
                for selection in selections[root]:
                    log.info("fetching %s to %s", selection.source.uri, paths.join(root, selection.folder))
                staging = Staging(workspace, selections[root], requirements, waiter)
                results.append((staging, staging.run(cache)))
            yield results
    except OSError as error:
        raise volume_error(error, root) from None


def select(placements: list[Pair], context: Context, stack: contextlib.ExitStack) -> list[Selection]:
    selections = []
    for index, placement in enumerate(placements):
        own = replace(context, scratch=os.path.join(context.scratch, str(placement.position)))
        selections.append(Selection(index, placement.uri, placement.folder, own))
        stack.callback(selections[-1].source.close)
    return selections


def hold_to_lock(
    requirements: Requirements, roots: dict[str, list[Pair]], selections: dict[str, list[Selection]]
) -> None:
    if (lock := requirements.lock) is None:
        return
    given = sum(map(len, roots.values()))
    if len(lock.sources) != given:
        raise BadConfig(
            f"the lock is for {len(lock.sources)} sources, and the run has {given}",
            "give `storage-initializer lock` the same sources in the same order.",
        )
    for root, placements in roots.items():
        for placement, selection in zip(placements, selections[root], strict=True):
            selection.hold_to(lock, placement.position)


def _open_cache(context: Context, stack: contextlib.ExitStack) -> "NodeCache | None":
    if not context.settings.cache:
        return None
    from initializer.transfer.cache.node_cache import open_cache

    return stack.enter_context(open_cache(context.settings, context.retry, context.destinations))


def _log_outcome(root: str, result: Staged, seconds: float) -> None:
    files = result.manifest.files
    size = sum(file.size for file in files)
    unchecked = sum(file.verified_by in UNCHECKED for file in files)
    log.info(
        "%s %s: %d file%s, %s, %s, %s (%.2f s)",
        root,
        "is ready" if result.tree else "is up to date",
        len(files),
        "s" * (len(files) != 1),
        human_size(size),
        f"{unchecked} with no checksum from the source" if unchecked else "verified",
        result.manifest.digest,
        seconds,
        extra={"digest": result.manifest.digest, "files": len(files), "bytes": size},
    )
