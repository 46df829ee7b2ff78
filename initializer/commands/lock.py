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
from initializer.pipeline.publishing import describe_digests
from initializer.pipeline.setup import Job, open_run
from initializer.policy.lockfile import LockedFile, LockedSource, Lockfile


def make_lock(uris: Sequence[str], settings: Settings, env: Environment) -> Lockfile:
    """Fetch each source with a run of its own, and return one lock file for them all."""
    # STORAGE_LOCK may name the lock file that is being replaced, which must not pin this run.
    settings = replace(settings, lock=None)
    sources: list[LockedSource] = []
    files: list[LockedFile] = []
    for position, uri in enumerate(uris):
        job = replace(Job.of([(uri, DEFAULT_DESTINATION)], settings, env), wants_source_files=True)
        with open_run(job, "scratch") as run:
            model = steps.prepare(run, run.targets[0])
        assert model.objects
        (mapping,), (record,) = run.targets[0].mappings, model.manifest.sources
        location = mapping.located.url
        sources.append(
            LockedSource(
                uri=record.uri,
                revision=record.revision,
                single=mapping.snapshot.single,
                archive_name=mapping.snapshot.archive_name,
                digest=model.manifest.digest,
                source_digest=record.source_digest,
                name=record.name,
                version=record.version,
                location=str(location) if record.name and not location.secrets else None,
                skipped=record.skipped,
            )
        )
        files += (_locked_file(position, item.entry, model.objects[item.name]) for item in mapping.needed)
        log.info("locked %s at %s", record.uri, describe_digests(model.manifest))
    return Lockfile(schema_version=1, generator=GENERATOR, sources=tuple(sources), files=tuple(files))


def _locked_file(position: int, entry: Entry, fetched: StagedFile) -> LockedFile:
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
