"""`lock`: fetches a model into a temporary directory to learn its versions and SHA-256s."""

from collections.abc import Sequence
from dataclasses import replace

from initializer.core.environment import Environment
from initializer.core.log import log
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.core.types import Entry
from initializer.core.version import GENERATOR
from initializer.fs.staging import StagedFile
from initializer.pipeline import steps
from initializer.pipeline.job import Job
from initializer.pipeline.setup import open_run
from initializer.policy.lockfile import LockedFile, LockedSource, Lockfile


def make_lock(uris: Sequence[str], settings: Settings, env: Environment) -> Lockfile:
    # A lock that is being replaced must not hold this run.
    settings = replace(settings, lock=None)
    sources: list[LockedSource] = []
    files: list[LockedFile] = []
    for position, uri in enumerate(uris):
        with open_run(Job.of([(uri, DEFAULT_DESTINATION)], settings, env), "scratch") as run:
            outcome = steps.prepare(run, run.roots[0])
        assert outcome.manifest and outcome.objects
        (selection,), (record,) = run.roots[0].selections, outcome.manifest.sources
        location = selection.located.url
        sources.append(
            LockedSource(
                uri=record.uri,
                revision=record.revision,
                single=selection.snapshot.single,
                archive_name=selection.snapshot.archive_name,
                digest=outcome.manifest.digest,
                name=record.name,
                version=record.version,
                location=str(location) if record.name and not location.secrets else None,
                skipped=record.skipped,
            )
        )
        files += (_locked(position, item.entry, outcome.objects[item.name]) for item in selection.needed)
        log.info("locked %s at %s", record.uri, outcome.manifest.digest)
    return Lockfile(schema_version=1, generator=GENERATOR, sources=tuple(sources), files=tuple(files))


def _locked(position: int, entry: Entry, fetched: StagedFile) -> LockedFile:
    return LockedFile(
        source=position,
        path=entry.path,
        size=entry.size,
        sha256=fetched.sha256,
        key=entry.key,
        version=entry.version,
        version_id=fetched.version_id,
        encoding=entry.encoding,
    )
