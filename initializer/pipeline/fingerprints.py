"""Hashes all that decides a run's result, so that a rerun can see that it has nothing to do.

Manifests store these hashes, so their recipes must not change. They include the order of the fields of
`Settings`, and the repr of `SourceRecord` and of `Discovered`. tests/pipeline/test_fingerprints.py pins them.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from initializer.core.manifest import Manifest, SourceRecord
from initializer.core.settings import values_affecting
from initializer.core.version import __version__
from initializer.layout.weights import superseded
from initializer.pipeline import digests, leftovers, sharing
from initializer.pipeline.mapping import SourceMapping, staged_name
from initializer.pipeline.setup import Run, Target
from initializer.sources.base import Item


def source_record(run: Run, mapping: SourceMapping) -> SourceRecord:
    """Return the manifest's record of a source. Equal fingerprints in two records mean the same files."""
    key = run.policy.decrypts and run.env.get("CONFIDENTIAL_RESOURCE_ID", True)
    options: tuple[object, ...] = (run.policy.fingerprint, key, values_affecting("selection", run.settings))
    if mapping.verification_digest:
        options += (mapping.verification_digest,)
    objects = _hash((_version_name(i), i.path, i.archive_name, i.entry.link_to) for i in mapping.items)
    versioned = all(item.entry.version for item in mapping.items)
    return SourceRecord(
        uri=mapping.uri,
        revision=mapping.snapshot.revision,
        destination=mapping.directory or ".",
        origin=mapping.source.origin,
        fingerprint=_hash((options, objects, *mapping.directories())) if versioned else None,
        name=mapping.located.name,
        version=mapping.located.version,
        companions=mapping.companions,
        skipped=tuple(sorted(mapping.skipped)),
        source_digest=mapping.source_digest or mapping.release,
    )


def of_sources(run: Run, target: Target) -> str | None:
    """Hash a target's listings. Return None if an object has no version, as a change would go unseen."""
    # What is skipped follows from the rest, and is not yet known when a rerun compares fingerprints.
    records = [replace(source_record(run, mapping), skipped=()) for mapping in target.mappings]
    dates = (item.entry.modified for mapping in target.mappings for item in mapping.items if item.packed)
    return _hash((*records, *dates)) if all(record.fingerprint for record in records) else None


def of_model(run: Run, target: Target, foreign: Sequence[str]) -> str | None:
    """Hash the listings, the options and the release.

    `foreign` has the names at the top of DEST that are not ours. A server's layout check depends on them.
    """
    if not (sources := of_sources(run, target)):
        return None
    job, foreign = run.job, list(foreign) if run.settings.server else ()
    gate = (run.policy.gate.pickles, run.policy.gate.pickle_imports)
    position = len(job.sources) > 1 and (os.path.basename(target.path), target is run.targets[0])
    settings = values_affecting("result", run.settings)
    return _hash((__version__, sources, settings, gate, job.discovered, foreign, position))


def current_manifest(run: Run, target: Target) -> Manifest | None:
    """Return the published manifest if a fresh run would give the same model."""
    destination, old = target.destination, target.destination.old
    fingerprint = of_model(run, target, destination.foreign) if old.exists else None
    if not (old.is_current(fingerprint) and (manifest := old.manifest)):
        return None
    own = next(part for part in manifest.all_parts if part.fingerprint == fingerprint)
    # A file with no checksum may have been damaged in transit, so a new download could match the digest.
    if not digests.is_expected(run, manifest, own):
        return None
    dest, delivered = destination.workspace.dest, {file.path for file in manifest.files}
    # A file of ours that another run replaced must come back once the replacement is gone.
    absent = {path for path in own.overridden if not dest.status(path)}
    if absent and absent - superseded(absent, delivered):
        return None
    if leftovers.find(dest, delivered, manifest.layout):
        return None
    return sharing.with_this_container(run, manifest, own)


def _version_name(item: Item) -> str:
    """Return the staged name, but for an archive without its date, which stored fingerprints lack.

    That date is compared with the one in each member's record instead.
    """
    return staged_name(item.index, item.source, item.entry, None) if item.packed else item.name


def _hash(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode() + b"\n")
    return digest.hexdigest()[:32]
