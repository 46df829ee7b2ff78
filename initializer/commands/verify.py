"""Compares a destination with its manifest."""

import os
import stat
from dataclasses import dataclass

from initializer.core.errors import BadDestination
from initializer.core.manifest import FileRecord, read_manifest
from initializer.volume.files import sha256_of


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found. Files that the manifest does not name are not looked at."""

    ok: bool
    digest: str
    files: int
    missing: tuple[str, ...]
    changed: tuple[str, ...]


def verify(dest: str | os.PathLike[str]) -> Verification:
    """Hash every file that the manifest in `dest` names. A difference is reported, not raised."""
    manifest = read_manifest(dest)
    missing, changed = [], []
    for file in manifest.files:
        location = os.path.join(dest, file.path)
        try:
            if not _same(location, file):
                changed.append(file.path)
        except (FileNotFoundError, NotADirectoryError):
            missing.append(file.path)
        except OSError as error:
            raise BadDestination(
                f"cannot read {location}: {error.strerror}", "check its permissions."
            ) from None
    return Verification(
        ok=not (missing or changed),
        digest=manifest.digest,
        files=len(manifest.files),
        missing=tuple(missing),
        changed=tuple(changed),
    )


def _same(location: str, file: FileRecord) -> bool:
    status = os.stat(location)
    return stat.S_ISREG(status.st_mode) and status.st_size == file.size and sha256_of(location) == file.sha256
