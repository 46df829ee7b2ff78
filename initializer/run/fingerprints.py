"""Hashes of all that decides a run's result, by which a rerun sees that it has nothing to do."""

import hashlib
from collections.abc import Iterable

from initializer.core.manifest import Manifest, SourceRecord
from initializer.core.redaction import scrub
from initializer.core.settings import values_affecting
from initializer.core.version import __version__
from initializer.run.selection import Selection
from initializer.run.setup import Root, Run


def source_record(run: Run, selection: Selection) -> SourceRecord:
    """Equal fingerprints mean the same files. Stored manifests hold them, so the recipe must stay."""
    key = run.requirements.encrypted and run.env.get("CONFIDENTIAL_RESOURCE_ID", True)
    options = (run.requirements.fingerprint, key, values_affecting("selection", run.settings))
    objects = _hash((item.name, item.path, item.archive_name, item.entry.link_to) for item in selection.items)
    versioned = all(item.entry.version for item in selection.items)
    return SourceRecord(
        uri=scrub(selection.source.uri),
        revision=selection.snapshot.revision,
        destination=selection.folder or ".",
        origin=selection.source.origin,
        fingerprint=_hash((options, objects, *selection.folders())) if versioned else None,
    )


def of_model(run: Run, root: Root, records: list[SourceRecord]) -> str | None:
    if not all(record.fingerprint for record in records):
        return None
    foreign = root.destination.foreign if run.settings.server else ()
    return _hash((__version__, values_affecting("result", run.settings), foreign, *records))


def current_manifest(run: Run, root: Root) -> Manifest | None:
    """Return the published manifest if a fresh run would give the same model."""
    old = root.destination.old
    if old.manifest is None:
        return None
    records = [source_record(run, selection) for selection in root.selections]
    return old.manifest if old.is_current(of_model(run, root, records)) else None


def _hash(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode() + b"\n")
    return digest.hexdigest()[:32]
