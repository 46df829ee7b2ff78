"""`lock`: fetches a model into a temporary directory to learn its versions and SHA-256s."""

import os
from collections.abc import Sequence
from dataclasses import replace

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log, parse_user_url
from initializer.core.retry import Retry
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.core.types import Entry
from initializer.core.version import GENERATOR
from initializer.fs.files import reporting_volume_errors
from initializer.fs.staging import StagedFile
from initializer.pipeline import steps
from initializer.pipeline.publishing import describe_digests
from initializer.pipeline.setup import Job, open_run, scratch_path
from initializer.policy.lockfile import LockedFile, LockedSource, Lockfile
from initializer.sources import write_file
from initializer.sources.base import Context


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


def write_lock(text: str, output: str, settings: Settings, env: Environment) -> None:
    """Write a lock file to a path, or as one object in a store."""
    url = parse_user_url(output)
    # `remote:bucket/key` is an rclone remote, unless it is also a path in a directory that exists.
    is_remote = ":" in output.partition("/")[0] and not os.path.isdir(os.path.dirname(output) or ".")
    if not (url.scheme or is_remote):
        with reporting_volume_errors(output), open(output, "w") as file:
            file.write(text)
        return
    if str(url).endswith("/"):
        raise BadConfig(f"--output {url} is a directory", "add the lock file's name.")
    context = Context(env, settings, Retry(settings), scratch_path(env))
    try:
        write_file(url, text.encode(), context)
    finally:
        context.retry.cancel()
    log.info("wrote %s", url)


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
