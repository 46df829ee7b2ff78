"""Reads the lock file that `push` stores with a release.

It is an ordinary lock file. Every pod reads one, so this takes only the fields that a download needs, and
does not import pydantic. The release's digest vouches for the paths and the SHA-256s.
"""

import json
import re
from typing import Any, NamedTuple

from initializer.core import paths
from initializer.core.errors import BadConfig, Corrupt
from initializer.core.manifest import model_digest
from initializer.core.release import MAX_LOCK_BYTES

_SHA256 = re.compile("[0-9a-f]{64}")


class ReleasedFile(NamedTuple):
    path: str
    size: int
    sha256: str
    executable: bool


class ReleaseLock(NamedTuple):
    """What a release holds. That follows from its digest, wherever it is stored."""

    digest: str
    files: tuple[ReleasedFile, ...]
    # Those that hold no file.
    directories: tuple[str, ...]


def parse_release_lock(data: bytes, digest: str, name: str) -> ReleaseLock:
    """Read the lock file that messages call `name`. Raise Corrupt unless its files have this digest."""
    try:
        document = json.loads(data, object_hook=_compact) if len(data) <= MAX_LOCK_BYTES else None
        if (version := document["schema_version"]) > 1:  # type: ignore[index]
            raise BadConfig(
                f"cannot use {name}: its format is version {version}, and this release reads up to 1",
                "upgrade storage-initializer.",
            )
        return _checked(document, digest, name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _damaged(name, "it is not a lock file") from None


def _compact(item: dict[str, Any]) -> object:
    """Shrink each file's object as it is parsed, since there may be 100,000."""
    if "sha256" not in item:
        return item
    return ReleasedFile(item["path"], item["size"], item["sha256"], item.get("executable") is True)


def _checked(document: Any, digest: str, name: str) -> ReleaseLock:
    (source,) = document["sources"]
    files, directories = tuple(document["files"]), tuple(source.get("directories", ()))
    if not all(map(paths.is_plain, (*(file.path for file in files), *directories))):
        raise _damaged(name, "a path is not a plain relative one")
    if not all(type(f.size) is int and 0 <= f.size < 2**63 and _SHA256.fullmatch(f.sha256) for f in files):
        raise _damaged(name, "a file has no valid size or SHA-256")
    hashes = {file.path: file.sha256 for file in files}
    if not files or len(hashes) < len(files) or model_digest(hashes) != digest:
        raise _damaged(name, "its files do not have the digest in its name")
    return ReleaseLock(digest, files, directories)


def _damaged(name: str, reason: str) -> Corrupt:
    return Corrupt(f"{name} is damaged ({reason})", "push the model again.")
