"""Sets up a run, in the same way for every command: its roots, their sources, and what they share."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.retry import Retry
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.fs import publish
from initializer.fs.files import remove_tree, volume_error
from initializer.fs.mounts import group_by_target
from initializer.fs.previous import PreviousModel
from initializer.fs.workspace import Workspace
from initializer.pipeline.adoption import Adopting
from initializer.pipeline.job import Job
from initializer.pipeline.locating import locate
from initializer.pipeline.mapping import SourceMapping
from initializer.pipeline.requirements import Requirements
from initializer.pipeline.wait import Waiter
from initializer.sources.base import Context, Item

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache

# Where a run works: in DEST; in DEST while a server is reading it; or in TMPDIR, for one source.
Place = Literal["destination", "live", "scratch"]


class Destination:
    """A root's directory, which this run has to itself."""

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.workspace = workspace
        self.made = workspace.generated_files
        self.old: PreviousModel = Adopting(workspace, settings)
        self.foreign = publish.foreign_names(workspace, self.old)


@dataclass
class Target:
    """A destination and those inside it, which are published together as one model."""

    # As the server sees it. A run in TMPDIR works somewhere else.
    mount: str
    _workspace: Workspace
    _settings: Settings
    _stack: contextlib.ExitStack
    selections: list[SourceMapping] = field(default_factory=list)

    @cached_property
    def destination(self) -> Destination:
        """Created on first use, so that a command that only looks writes nothing."""
        if self._workspace.root != self.mount:
            os.makedirs(self._workspace.root, 0o700, exist_ok=True)  # Others use TMPDIR too.
        return Destination(self._stack.enter_context(self._workspace), self._settings)

    @property
    def items(self) -> list[Item]:
        return [item for selection in self.selections for item in selection.needed]


@dataclass
class Run:
    job: Job
    settings: Settings
    env: Environment
    retry: Retry
    waiter: Waiter
    requirements: Requirements
    # The server's own model comes first.
    roots: list[Target]
    cache: "NodeCache | None" = None
    # A server is already running, and reads DEST.
    live: bool = False
    fetched_bytes: int = 0


@contextlib.contextmanager
def open_run(job: Job, place: Place = "destination") -> Iterator[Run]:
    settings, env, retry = job.settings, job.env, Retry(job.settings)
    grouped = group_by_target([("", dest) for dest in job.destinations])
    if len(grouped) > 1 and settings.expect_digest:
        raise BadConfig("one digest cannot describe several destinations", "use --lock, or one run for each.")
    scratch = scratch_path(env) if place == "scratch" else None
    workspaces = {mount: Workspace(scratch or mount, live=place == "live") for mount in grouped}
    written = () if scratch else tuple(grouped)
    context = Context(env, settings, retry, next(iter(workspaces.values())).scratch, written)
    waiter = Waiter(context, waits_for_uploads=job.waits_for_uploads)
    with (
        _naming_the_volume(written or (os.path.dirname(scratch or ""),), bool(scratch)),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(retry.cancel)
        for source in job.sources:
            job.gate.check_source(source)
        roots = [Target(mount, workspace, settings, stack) for mount, workspace in workspaces.items()]
        if scratch:
            stack.callback(remove_tree, scratch)
        for root in () if scratch else roots:
            _ = root.destination  # In the order of their paths, so that two runs cannot deadlock.
        requirements = Requirements.load(context, waiter)
        lock = requirements.lock_for(len(job.sources))
        for root in roots:
            for index, pair in enumerate(grouped[root.mount]):
                own = replace(context, scratch=f"{context.scratch}-{pair.position}")
                located = locate(
                    job.sources[pair.position], lock.sources[pair.position] if lock else None, own, waiter
                )
                job.gate.check_source(located.url)
                selection = SourceMapping(index, located, pair.directory, own, job.gate.check_source)
                stack.callback(selection.close)
                root.selections.append(selection)
                if lock:
                    selection.hold_to(lock, pair.position)
        roots.sort(key=lambda root: (root.mount != DEFAULT_DESTINATION, grouped[root.mount][0].position))
        run = Run(job, settings, env, retry, waiter, requirements, roots, live=place == "live")
        if settings.cache and not scratch:
            from initializer.transfer.cache.node_cache import open_cache

            run.cache = stack.enter_context(open_cache(settings, retry, written))
        yield run


def scratch_path(env: Environment) -> str:
    return os.path.join(
        os.path.realpath(env.get("TMPDIR", "/tmp")), f"storage-initializer-{os.urandom(12).hex()}"
    )


@contextlib.contextmanager
def _naming_the_volume(directories: tuple[str, ...], is_temporary: bool) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        directory = max(
            (path for path in directories if str(error.filename).startswith(path)), default=directories[0]
        )
        fault = volume_error(error, directory)
        fault.fix += " Or set TMPDIR to another directory." * is_temporary
        raise fault from None
