"""Sets up a run, in the same way for every command: its roots, their sources, and what they share."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import parse_user_url, printable
from initializer.core.retry import Retry
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.core.urls import Url
from initializer.fs import publish
from initializer.fs.files import remove_tree, volume_error
from initializer.fs.mounts import group_by_target
from initializer.fs.previous import PreviousModel
from initializer.fs.workspace import Workspace
from initializer.pipeline.job import Job
from initializer.pipeline.leftovers import Adopting
from initializer.pipeline.mapping import Located, SourceMapping
from initializer.pipeline.policy import Gate, Requirements
from initializer.pipeline.wait import Waiter
from initializer.sources import is_model_name, registries
from initializer.sources.base import Context, Item

# MERGED: Turns a registry's name for a model into its location, once for each run.

if TYPE_CHECKING:
    from initializer.policy.lockfile import LockedSource


def locate(url: Url, locked: "LockedSource | None", context: Context, waiter: Waiter) -> Located:
    """A lock for the same name decides, so that it outlives a moved alias and needs no registry.

    `context` is this source's own, and is set up here for opening the location.
    """
    context.admit = Gate(context.settings, context.env).check_source
    if not is_model_name(url, context):
        return Located(url)
    name = printable(str(url))
    if locked and locked.name == name and locked.location:
        by_mlflow = url.scheme != "model-registry"
        resolved = registries.Resolved(name, "", parse_user_url(locked.location), by_mlflow=by_mlflow)
        version = locked.version
    else:
        resolved = waiter.until_found(lambda: registries.resolve(url, context))
        version = resolved.version
    allowed = _host_is_allowed(resolved.location, context.settings.allow_sources)
    location, confined = registries.confine(resolved, context, host_allowed=allowed)
    context.env, context.from_registry = confined.env, confined.from_registry
    return Located(location, name, version)


def _host_is_allowed(location: Url, prefixes: Sequence[str]) -> bool:
    """Whether --allow-sources names the location's host. A bare scheme names none."""
    if not prefixes:
        return False
    from initializer.policy.allowlist import is_under

    named = [Url.typed(prefix) for prefix in prefixes if not prefix.rstrip("/ ").endswith(":")]
    # An `@` after a password can be read in two ways, and so can name two hosts.
    return any(is_under(location, prefix) and is_under(Url(str(location)), prefix) for prefix in named)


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
