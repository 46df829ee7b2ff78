"""Makes the checks that a pod would make, and gives the source's own files to a caller that copies them."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from initializer.core.manifest import Manifest, model_digest
from initializer.fs.diff import parent_of, with_parents
from initializer.fs.staging import StagedFile, WorkArea
from initializer.pipeline import steps
from initializer.pipeline.setup import Job, open_run
from initializer.sources.base import Context


class SourceFile(NamedTuple):
    """One file of a source, after unpacking and before decrypting or arranging."""

    # An absolute path, which may be valid only in this process. For a local source it is the source's own
    # file, which may have changed since it was hashed.
    location: str
    size: int
    sha256: str
    executable: bool


@dataclass(frozen=True)
class CheckedModel:
    """A source's files, which have passed every check."""

    # By their paths in the source.
    files: Mapping[str, SourceFile]
    # The directories that hold no file. A server may need them, as Triton does for an ensemble's version.
    directories: tuple[str, ...]
    # The digest of exactly these files.
    source_digest: str
    # What a download with the same options would write.
    manifest: Manifest
    # The run's own, with all its credentials.
    context: Context


@contextlib.contextmanager
def open_checked(job: Job) -> Iterator[CheckedModel]:
    """Check the job's only source. Local files are read in place, and others are kept in TMPDIR meanwhile."""
    with open_run(replace(job, wants_source_files=True), "scratch") as run:
        model = steps.prepare(run, run.targets[0])
        assert model.source_tree
        tree = model.source_tree
        yield CheckedModel(
            {path: _source_file(tree.files[path]) for path in sorted(tree.files)},
            tuple(sorted(tree.directories - with_parents(map(parent_of, tree.files)) - {""})),
            model_digest(tree.hashes()),
            model.manifest,
            run.context,
        )


def _source_file(file: StagedFile) -> SourceFile:
    location = file.location
    if isinstance(file.holder, WorkArea) and not location.startswith("/"):
        location = file.holder.location(location)
    return SourceFile(location, file.size, file.sha256, bool(os.stat(location).st_mode & stat.S_IXUSR))
