"""Computes each source's digest, and holds a model to the digests that the user expects.

The manifest's `digest` covers the files as they are published, so arranging changes it. A source digest
covers one source's files after unpacking and before decrypting or arranging, so it is the same everywhere.
"""

from collections.abc import Mapping

from initializer.core import paths
from initializer.core.errors import Mismatch
from initializer.core.manifest import Manifest, Part, model_digest
from initializer.core.release import LOCKS, RELEASES
from initializer.fs.staging import StagedFile
from initializer.pipeline.mapping import SourceMapping
from initializer.pipeline.releases import Release
from initializer.pipeline.setup import Run


def source_digest(
    mapping: SourceMapping, objects: Mapping[str, StagedFile], members: Mapping[str, StagedFile]
) -> str:
    """Return the digest of a mapping's `objects`, with its archives replaced by their `members`.

    A file that was skipped counts if a lock file gives its SHA-256, as a release's does for every file.
    """
    if isinstance(source := mapping.items[0].source, Release):
        return source.digest
    start = len(mapping.directory) + bool(mapping.directory)
    hashes = {path[start:]: file.sha256 for path, file in members.items()}
    for position, item in enumerate(mapping.items):
        file = objects.get(item.name) or (mapping.pin and mapping.pin.files[position])
        if file and not item.packed:
            # The item's own path depends on DEST and on --compat.
            hashes[paths.clean_path(item.entry.path, len(item.entry.path))] = file.sha256
    digest = model_digest(hashes)
    if mapping.release not in (None, digest):
        raise Mismatch(
            f"the files that were fetched from {mapping.uri} do not have the digest in its name",
            f"let the push finish. To filter a release, allow reading the {LOCKS}/ beside its {RELEASES}/.",
        )
    return digest


def is_expected(run: Run, manifest: Manifest, own: Part) -> bool:
    """Return whether --expect-digest is unset, or names the whole model or this run's part of it."""
    return run.settings.expect_digest in (None, manifest.digest, *manifest.digests_of(own))


def check_verification_digest(
    mapping: SourceMapping, objects: Mapping[str, StagedFile], members: Mapping[str, StagedFile]
) -> None:
    """Raise Mismatch unless KServe's VERIFICATION_DIGEST names the mapping's model.

    That is the SHA-256 of a sole object as it is stored, or of the sole file in it. KServe defines none for
    several files, so their source digest is taken.
    """
    if not (expected := mapping.verification_digest):
        return
    needed = mapping.needed
    sole = [objects[needed[0].name]] if len(needed) == 1 or mapping.snapshot.single else []
    sole += members.values() if len(members) == 1 and all(item.packed for item in needed) else ()
    if expected in (mapping.source_digest, *(f"sha256:{file.sha256}" for file in sole)):
        return
    if sole:
        cause = f"the SHA-256 of {mapping.uri} is sha256:{sole[0].sha256}"
    else:
        cause = f"{mapping.uri} holds several files, whose source digest is {mapping.source_digest}"
    raise Mismatch(
        f"{cause}, and VERIFICATION_DIGEST is {expected}",
        "restore the model, or update verification.digest in the service.",
    )
