"""Sets up a run, in the same way for every command: its roots, their sources, and what they share."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from initializer import layouts
from initializer.core import paths
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.run.requirements import Requirements
from initializer.run.selection import Selection
from initializer.run.waiting import Waiter
from initializer.sources.base import Context, Item
from initializer.volume import publish
from initializer.volume.files import remove_tree, volume_error
from initializer.volume.mounts import roots_of
from initializer.volume.published import Published
from initializer.volume.staged import MadeFiles
from initializer.volume.workspace import Workspace

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache

Pairs = Sequence[tuple[str, str]]


class Destination:
    """A root's directory, which this run has to itself."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.made = MadeFiles(workspace.made)
        self.old = Published(workspace.root)
        self.foreign = publish.foreign_names(workspace.root, self.old)


@dataclass
class Root:
    """A destination and those inside it, which are published together as one model."""

    path: str
    selections: list[Selection]
    _stack: contextlib.ExitStack

    @cached_property
    def destination(self) -> Destination:
        """Created and locked on first use, so that a command that only looks writes nothing."""
        return Destination(self._stack.enter_context(Workspace(self.path)))

    @property
    def items(self) -> list[Item]:
        return [item for selection in self.selections for item in selection.items]


@dataclass
class Run:
    settings: Settings
    env: Environment
    retry: Retry
    waiter: Waiter
    requirements: Requirements
    roots: list[Root]
    cache: "NodeCache | None" = None


@contextlib.contextmanager
def open_run(pairs: Pairs, settings: Settings, env: Environment, *, lasting: bool = True) -> Iterator[Run]:
    """Unless `lasting`, the destinations come from `scratch_path`, and are removed afterwards."""
    grouped = roots_of(pairs)
    if len(grouped) > 1 and settings.expect_digest:
        raise BadConfig("one digest cannot describe several destinations", "use --lock, or one run for each.")
    layouts.check_settings(settings)
    first, retry = next(iter(grouped)), Retry(settings)
    context = Context(
        env, settings, retry, f"{first}/{paths.WORK}/scratch", tuple(grouped) if lasting else ()
    )
    waiter = Waiter(context)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_naming_the_volume(list(grouped), lasting))
        stack.callback(retry.cancel)
        roots = [Root(path, [], stack) for path in grouped]
        by_position: dict[int, Selection] = {}
        for root in roots:
            if not lasting:
                stack.callback(remove_tree, root.path)
            for index, pair in enumerate(grouped[root.path]):
                own = replace(context, scratch=f"{context.scratch}/{pair.position}")
                by_position[pair.position] = Selection(index, Url.typed(pair.uri), pair.folder, own)
                root.selections.append(by_position[pair.position])
                stack.callback(root.selections[-1].source.close)
        for root in roots if lasting else ():
            _ = root.destination  # In the order of their paths, so that two runs cannot deadlock.
        run = Run(settings, env, retry, waiter, Requirements.load(context, waiter), roots)
        if lock := run.requirements.lock_for(len(pairs)):
            for position, selection in by_position.items():
                selection.hold_to(lock, position)
        if settings.cache:
            from initializer.transfer.cache.node_cache import open_cache

            run.cache = stack.enter_context(open_cache(settings, retry, context.destinations))
        yield run


def scratch_path(env: Environment) -> str:
    return os.path.join(env.get("TMPDIR", "/tmp"), f"storage-initializer-{os.urandom(12).hex()}")


@contextlib.contextmanager
def _naming_the_volume(roots: list[str], lasting: bool) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        root = max((path for path in roots if str(error.filename).startswith(path)), default=roots[0])
        fault = volume_error(error, root if lasting else os.path.dirname(root))
        fault.fix += "" if lasting else " Or set TMPDIR to another directory."
        raise fault from None
