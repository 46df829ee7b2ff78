"""Sets up a run, in the same way for every command.

A `Job` is what the user asked for. `open_run` turns it into a `Run`, which holds the open sources and
destinations, grouped into `Target`s.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, NoSpace
from initializer.core.log import log, parse_user_url, printable
from initializer.core.manifest import Discovered
from initializer.core.retry import Retry
from initializer.core.settings import DEFAULT_DESTINATION, Settings, parse_option
from initializer.core.urls import Url
from initializer.fs import publish
from initializer.fs.files import remove_tree, volume_error
from initializer.fs.mounts import group_by_target
from initializer.fs.previous import PreviousModel
from initializer.fs.workspace import Workspace
from initializer.pipeline.leftovers import AdoptingPreviousModel
from initializer.pipeline.mapping import Located, SourceMapping
from initializer.pipeline.policy import Policy
from initializer.pipeline.releases import LastSeen
from initializer.pipeline.wait import Waiter
from initializer.servers.check import check_settings
from initializer.sources import is_model_name, registries
from initializer.sources.base import Context, Item
from initializer.sources.registry import standard_form

if TYPE_CHECKING:
    from initializer.policy.lockfile import LockedSource
    from initializer.transfer.cache.node_cache import NodeCache

# Where a run works: in DEST; in DEST while a server is reading it; or in TMPDIR, for one source.
Place = Literal["destination", "live", "scratch"]


@dataclass(frozen=True)
class Job:
    """What a command was asked for, parsed and checked before any source or destination is opened."""

    sources: tuple[Url, ...]
    destinations: tuple[str, ...]
    # With the values that discovery has filled in.
    settings: Settings
    env: Environment
    discovered: Discovered | None
    # False for a caller that polls, which gets UploadInProgress at once.
    waits_for_uploads: bool = True
    # KServe's VERIFICATION_DIGEST, which the server's own model must have.
    verification_digest: str | None = None
    # For a caller that publishes nothing: local files are read in place, and the unarranged tree is kept.
    wants_source_files: bool = False
    # For a caller that polls one source: what its runs have learnt about it.
    last_seen: LastSeen | None = None

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]], settings: Settings, env: Environment) -> "Job":
        """Check the SRC DEST pairs and the settings, and discover the server if they ask for that."""
        given, discovered = list(pairs), None
        for source, dest in given:
            if (url := parse_user_url(dest)).scheme:
                raise BadConfig(
                    f"the destination {url} is a URI", "give a local directory, such as /mnt/models."
                )
            if "\0" in source + dest:
                raise BadConfig("a source or a destination holds a NUL", "remove it.")
        if settings.server_image:
            env = Environment({**env, "STORAGE_SERVER_IMAGE": settings.server_image})
        if settings.server == "auto" or "STORAGE_SERVER_IMAGE" in env:
            from initializer.discovery import discover

            settings, discovered = discover(settings, env, given)
        check_settings(settings)
        if settings.only_needed and not settings.server:
            log.warning("--only-needed has no --server (STORAGE_SERVER) to go by, so nothing is skipped")
        sources, destinations = zip(*given, strict=True)
        urls = tuple(standard_form(parse_user_url(source), env) for source in sources)
        digest = parse_option("expect_digest", env.get("VERIFICATION_DIGEST"), "VERIFICATION_DIGEST")
        return cls(urls, destinations, settings, env, discovered, verification_digest=digest)

    def without_cache(self, error: NoSpace) -> "Job":
        """Return the job for a second attempt, after the volume filled and the cache was emptied."""
        log.warning("%s; trying again without the cache", error.cause)
        return replace(self, settings=replace(self.settings, cache=None))


class OpenDestination:
    """A target's directory while this run holds its mutex, and what the run found there."""

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.workspace = workspace
        self.old: PreviousModel = AdoptingPreviousModel(workspace, settings)
        # The names at the top of the directory that we did not write.
        self.foreign = publish.foreign_names(workspace, self.old)


@dataclass
class Target:
    """A DEST with the destinations inside it. They are published together, as one model."""

    # The directory as the server sees it. A run in TMPDIR works somewhere else.
    path: str
    _workspace: Workspace
    _settings: Settings
    _stack: contextlib.ExitStack
    mappings: list[SourceMapping] = field(default_factory=list)

    @cached_property
    def destination(self) -> OpenDestination:
        """Opened on first use, so that a command that only lists writes nothing."""
        if self._workspace.path != self.path:
            os.makedirs(self._workspace.path, 0o700, exist_ok=True)  # Private, as TMPDIR is shared.
        return OpenDestination(self._stack.enter_context(self._workspace), self._settings)

    @property
    def items(self) -> list[Item]:
        """The objects to fetch, of all mappings."""
        return [item for mapping in self.mappings for item in mapping.needed]

    @property
    def skipped(self) -> set[str]:
        """The paths that were listed and are not fetched, of all mappings."""
        return {path for mapping in self.mappings for path in mapping.skipped}


@dataclass
class Run:
    """One attempt at a job, with what all its steps share."""

    job: Job
    settings: Settings
    env: Environment
    context: Context
    retry: Retry
    waiter: Waiter
    policy: Policy
    # The one with the server's own model comes first.
    targets: list[Target]
    cache: "NodeCache | None" = None
    # A server is already running, and reads DEST.
    live: bool = False
    fetched_bytes: int = 0


@contextlib.contextmanager
def open_run(job: Job, place: Place = "destination") -> Iterator[Run]:
    """Take the destinations' mutexes, load the policy, and open the sources and the cache."""
    settings, env, retry = job.settings, job.env, Retry(job.settings)
    policy = Policy(settings, env)
    grouped = group_by_target([("", dest) for dest in job.destinations])
    if len(grouped) > 1 and settings.expect_digest:
        raise BadConfig("one digest cannot describe several destinations", "use --lock, or one run for each.")
    scratch = scratch_path(env) if place == "scratch" else None
    workspaces = {path: Workspace(scratch or path, live=place == "live") for path in grouped}
    written = () if scratch else tuple(grouped)
    context = Context(env, settings, retry, next(iter(workspaces.values())).scratch, written)
    waiter = Waiter(context, waits_for_uploads=job.waits_for_uploads)
    with (
        _reporting_volume_errors(written or (os.path.dirname(scratch or ""),), in_tmpdir=bool(scratch)),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(retry.cancel)
        for source in job.sources:
            policy.check_source(source)
        targets = [Target(path, workspace, settings, stack) for path, workspace in workspaces.items()]
        if scratch:
            stack.callback(remove_tree, scratch)
        else:
            for target in targets:
                _ = target.destination  # Take the mutexes in the order of their paths, against deadlocks.
        policy.load(context, waiter)
        lock = policy.lock_for(len(job.sources))
        for target in targets:
            for index, pair in enumerate(grouped[target.path]):
                own = replace(
                    context,
                    scratch=f"{context.scratch}-{pair.position}",
                    admit=policy.check_source,
                    in_place=job.wants_source_files,
                )
                locked = lock.sources[pair.position] if lock else None
                located = _locate(job.sources[pair.position], locked, own, waiter)
                policy.check_source(located.url)
                mapping = SourceMapping(index, located, pair.directory, own, job.last_seen or LastSeen())
                stack.callback(mapping.close)
                target.mappings.append(mapping)
                if lock:
                    mapping.apply_lock(lock, pair.position)
        targets.sort(key=lambda one: (one.path != DEFAULT_DESTINATION, grouped[one.path][0].position))
        targets[0].mappings[0].verification_digest = job.verification_digest
        run = Run(job, settings, env, context, retry, waiter, policy, targets, live=place == "live")
        if settings.cache and not scratch:
            from initializer.transfer.cache.node_cache import open_cache

            run.cache = stack.enter_context(open_cache(settings, retry, written))
        yield run


def scratch_path(env: Environment) -> str:
    """Return an unused path in TMPDIR."""
    return os.path.join(
        os.path.realpath(env.get("TMPDIR", "/tmp")), f"storage-initializer-{os.urandom(12).hex()}"
    )


@contextlib.contextmanager
def _reporting_volume_errors(directories: tuple[str, ...], *, in_tmpdir: bool) -> Iterator[None]:
    """Turn an OSError into one of our errors, which names the directory in which it happened."""
    try:
        yield
    except OSError as error:
        directory = max(
            (path for path in directories if str(error.filename).startswith(path)), default=directories[0]
        )
        reported = volume_error(error, directory)
        if in_tmpdir:
            reported.fix += " Or set TMPDIR to another directory."
        raise reported from None


def _locate(url: Url, locked: "LockedSource | None", context: Context, waiter: Waiter) -> Located:
    """Resolve a registry's name for a model to its location. Any other address is its own location.

    A lock file for the same name takes precedence, so it survives a moved alias and needs no registry.
    `context` is this source's own, and is left with only the credentials that the location may be sent.
    """
    if not is_model_name(url, context):
        return Located(url)
    name = printable(str(url))
    if locked and locked.name == name and locked.location:
        resolved = registries.from_lock_file(url, name, parse_user_url(locked.location))
        version = locked.version
    else:
        resolved = waiter.until_found(lambda: registries.resolve(url, context))
        version = resolved.version
    allowed = _host_is_allowed(resolved.location, context.settings.allow_sources)
    location, confined = registries.confine(resolved, context, host_allowed=allowed)
    context.env, context.from_registry = confined.env, confined.from_registry
    return Located(location, name, version)


def _host_is_allowed(location: Url, prefixes: Sequence[str]) -> bool:
    """Return whether --allow-sources names the location's host. A bare scheme names no host."""
    if not prefixes:
        return False
    from initializer.policy.allowlist import is_under

    named = [Url.typed(prefix) for prefix in prefixes if not prefix.rstrip("/ ").endswith(":")]
    # An `@` after a password can be parsed in two ways that give two hosts, so both must be allowed.
    return any(is_under(location, prefix) and is_under(Url(str(location)), prefix) for prefix in named)
