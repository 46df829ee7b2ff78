"""Hashes of all that decides a run's result, by which a rerun sees that it has nothing to do."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from initializer.core.manifest import Manifest, SourceRecord
from initializer.core.settings import values_affecting
from initializer.core.version import __version__
from initializer.layout.superseded import superseded
from initializer.pipeline import leftovers, mapping, sharing
from initializer.pipeline.mapping import SourceMapping
from initializer.pipeline.setup import Run, Target
from initializer.sources.base import Item


def source_record(run: Run, selection: SourceMapping) -> SourceRecord:
    """Equal fingerprints mean the same files. Stored manifests hold them, so the recipe must stay."""
    key = run.requirements.encrypted and run.env.get("CONFIDENTIAL_RESOURCE_ID", True)
    options = (run.requirements.fingerprint, key, values_affecting("selection", run.settings))
    objects = _hash((_identity(i), i.path, i.archive_name, i.entry.link_to) for i in selection.items)
    versioned = all(item.entry.version for item in selection.items)
    return SourceRecord(
        uri=selection.uri,
        revision=selection.snapshot.revision,
        destination=selection.directory or ".",
        origin=selection.source.origin,
        fingerprint=_hash((options, objects, *selection.directories())) if versioned else None,
        name=selection.located.name,
        version=selection.located.version,
        companions=selection.companions,
        skipped=tuple(sorted(selection.skipped)),
    )


def of_sources(run: Run, root: Target) -> str | None:
    """Return None if an object has no version, so that a change to it would go unseen."""
    # What is skipped follows from the rest, and is not known yet when a rerun asks.
    records = [replace(source_record(run, selection), skipped=()) for selection in root.selections]
    dates = (item.entry.modified for selection in root.selections for item in selection.items if item.packed)
    return _hash((*records, *dates)) if all(record.fingerprint for record in records) else None


def of_model(run: Run, root: Target, foreign: Sequence[str]) -> str | None:
    """`foreign` are the other people's names at the top of DEST, which a server's checks look at."""
    if not (sources := of_sources(run, root)):
        return None
    job, foreign = run.job, list(foreign) if run.settings.server else ()
    policy = (job.gate.rules[0].pickles, job.gate.rules[0].pickle_imports)
    position = len(job.sources) > 1 and (os.path.basename(root.mount), root is run.roots[0])
    settings = values_affecting("result", run.settings)
    return _hash((__version__, sources, settings, policy, job.discovered, foreign, position))


def current_manifest(run: Run, root: Target) -> Manifest | None:
    """Return the published manifest if a fresh run would give the same model."""
    destination, old = root.destination, root.destination.old
    fingerprint = of_model(run, root, destination.foreign) if old.exists else None
    if not (old.is_current(fingerprint) and (manifest := old.manifest)):
        return None
    own = next(part for part in manifest.all_parts if part.fingerprint == fingerprint)
    # With another digest, a file that had no checksum may have been damaged on its way.
    if run.settings.expect_digest not in (None, manifest.digest, own.digest):
        return None
    dest, delivered = destination.workspace.dest, {file.path for file in manifest.files}
    absent = {path for path in own.overridden if not dest.status(path)}
    if (absent and absent - superseded(absent, delivered)) or leftovers.find(
        dest, delivered, manifest.layout
    ):
        return None
    return sharing.confirmed(run, manifest, own)


def _identity(item: Item) -> str:
    """An archive's date is compared with each member's, as older manifests hold a fingerprint without it."""
    return mapping.name_of(item.index, item.source, item.entry, None) if item.packed else item.name


def _hash(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode() + b"\n")
    return digest.hexdigest()[:32]
