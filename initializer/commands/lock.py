"""`lock`: fetches a model into a temporary folder to learn its versions and SHA-256s."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

from initializer.core.environment import Environment
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.core.redaction import scrub
from initializer.core.settings import Settings
from initializer.core.version import GENERATOR
from initializer.run import pipeline
from initializer.trust.lockfile import LockedFile, LockedSource, Lockfile


def make_lock(uris: Sequence[str], settings: Settings, env: Environment) -> Lockfile:
    # A cache knows no version ids, and a lock that is being replaced must not hold this run.
    settings = replace(settings, cache=None, lock=None)
    sources, files = [], []
    with scratch_folder() as folder:
        for position, uri in enumerate(uris):
            with pipeline.staged([(uri, f"{folder}/{position}")], settings, env) as [(staging, result)]:
                (selection,) = staging.selections
                sources.append(
                    LockedSource(
                        uri=scrub(selection.source.uri),
                        revision=selection.snapshot.revision,
                        single=selection.snapshot.single,
                        archive_name=selection.snapshot.archive_name,
                        digest=result.manifest.digest,
                    )
                )
                for item in selection.items:
                    entry, fetched = item.entry, staging.objects[item.name]
                    files.append(
                        LockedFile(
                            source=position,
                            path=entry.path,
                            size=entry.size,
                            sha256=fetched.sha256,
                            key=entry.key,
                            version=entry.version,
                            version_id=fetched.version_id,
                            encoding=entry.encoding,
                        )
                    )
            log.info("locked %s at %s", selection.source.uri, result.manifest.digest)
    return Lockfile(schema_version=1, generator=GENERATOR, sources=tuple(sources), files=tuple(files))


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="storage-initializer-")
    except OSError:
        raise BadDestination("there is no temporary folder to work in", "set TMPDIR to one.") from None
