"""Compares a destination with its manifest."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.core.manifest import FileRecord, Manifest, read_manifest
from initializer.fs.files import reporting_volume_errors, sha256_of
from initializer.pipeline.leftovers import hiding_files


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found. Files that the manifest does not name are `extra`."""

    ok: bool
    digest: str
    files: int
    missing: tuple[str, ...]
    changed: tuple[str, ...]
    extra: tuple[str, ...] = ()
    # Those of them that a server would open in place of the model.
    hiding: tuple[str, ...] = ()


def verify(dest: str | os.PathLike[str]) -> Verification:
    """Hash every file that the manifest in `dest` names. A difference is reported, not raised."""
    return compare(dest, read_manifest(dest))


def compare(dest: str | os.PathLike[str], manifest: Manifest) -> Verification:
    present = set(_paths_in(os.fspath(dest)))
    missing, changed = [], []
    for file in manifest.files:
        location = os.path.join(dest, file.path)
        try:
            if not _same(location, file, reached=file.path in present):
                changed.append(file.path)
        except (FileNotFoundError, NotADirectoryError):
            missing.append(file.path)
        except OSError as error:
            raise BadDestination(
                f"cannot read {location}: {error.strerror}", "check its permissions."
            ) from None
    with reporting_volume_errors(os.fspath(dest)):
        hiding = hiding_files(dest, manifest)
    return Verification(
        ok=not (missing or changed or hiding),
        hiding=tuple(hiding),
        digest=manifest.digest,
        files=len(manifest.files),
        missing=tuple(missing),
        changed=tuple(changed),
        extra=tuple(sorted(present - {file.path for file in manifest.files})),
    )


def _same(location: str, file: FileRecord, *, reached: bool) -> bool:
    """A file behind a link that the manifest does not record is changed, whatever it holds."""
    status = os.stat(location) if file.link else os.lstat(location)
    if not reached or (file.link and not (os.path.islink(location) and os.readlink(location) == file.link)):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size == file.size and sha256_of(location) == file.sha256


def _paths_in(dest: str) -> Iterator[str]:
    """Yield all but directories and our own bookkeeping. No link is followed."""
    directories = [""]
    while directories:
        directory = directories.pop()
        # A directory that cannot be read is reported with the first of the manifest's files in it.
        with contextlib.suppress(OSError), os.scandir(os.path.join(dest, directory)) as found:
            for item in found:
                if paths.is_reserved(path := paths.join(directory, item.name)):
                    continue
                if item.is_dir(follow_symlinks=False):
                    directories.append(path)
                else:
                    yield path
