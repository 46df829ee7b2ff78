"""The names under which `push` keeps releases, and the pointer to the current one. This is a stored format.

    PREFIX/.model-release        the pointer
    PREFIX/releases/HEX/...      one release's files, and nothing else
    PREFIX/locks/HEX.json        its lock file, which is written after the last of them

HEX is the release's source digest. The lock file is not beside the directory, because KServe's initializer
lists a prefix with no trailing slash, and would fetch it too.
"""

import json
import re
from dataclasses import dataclass
from typing import Literal

from initializer.core.errors import BadConfig, Corrupt

POINTER = ".model-release"
RELEASES = "releases"
LOCKS = "locks"
MAX_POINTER_BYTES = 2**16
# A lock file takes about 250 bytes for each file.
MAX_LOCK_BYTES = 256 * 2**20

_HEX = "[0-9a-f]{64}"
_RELEASE_DIRECTORY = re.compile(rf"(?:(.*)/)?{RELEASES}/({_HEX})/*", re.DOTALL)
_RELEASE_FILE = re.compile(rf"{RELEASES}/({_HEX})/(.+)", re.DOTALL)
_LOCK = re.compile(rf"{LOCKS}/({_HEX})\.json")


@dataclass(frozen=True, kw_only=True)
class Pointer:
    """Names the current release. It holds only a digest, so it cannot lead out of its prefix."""

    schema_version: Literal[1]
    # The release's source digest, as 64 hexadecimal digits.
    release: str
    generator: str = ""
    # Random IDs of the pushes that moved the pointer last, the latest first. A push whose response was lost
    # looks for its own here.
    pushes: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return digest_of(self.release)


def parse_pointer(data: bytes, name: str) -> Pointer:
    """Read the pointer that messages call `name`. Every pod does, so this does not import pydantic."""
    try:
        document = json.loads(data) if len(data) <= MAX_POINTER_BYTES else None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise _damaged(name, "it is not a JSON object")
    version, release = document.get("schema_version"), document.get("release")
    generator, pushes = document.get("generator", ""), document.get("pushes", [])
    if type(version) is not int or version < 1:
        raise _damaged(name, "it has no schema_version")
    if version > 1:
        raise BadConfig(
            f"cannot use {name}: its format is version {version}, and this release reads up to 1",
            "upgrade storage-initializer.",
        )
    if not (isinstance(release, str) and re.fullmatch(_HEX, release)):
        raise _damaged(name, "its release is not a digest")
    if not (isinstance(pushes, list) and all(isinstance(text, str) for text in (generator, *pushes))):
        raise _damaged(name, "its generator or its pushes are not text")
    return Pointer(schema_version=1, release=release, generator=generator, pushes=tuple(pushes))


def _damaged(name: str, reason: str) -> Corrupt:
    return Corrupt(f"{name} is damaged ({reason})", "push the model, or one of its releases, again.")


def digest_of(hex_digits: str) -> str:
    return f"sha256:{hex_digits}"


def hex_of(digest: str) -> str:
    return digest.removeprefix("sha256:")


def release_path(digest: str) -> str:
    """Return the directory of a release's files, relative to the prefix."""
    return f"{RELEASES}/{hex_of(digest)}"


def lock_path(digest: str) -> str:
    """Return the path of a release's lock file, relative to the prefix."""
    return f"{LOCKS}/{hex_of(digest)}.json"


def split_release_directory(key: str) -> tuple[str, str] | None:
    """Return the prefix and the digest, if a directory's key or path has the form of a release's."""
    match = _RELEASE_DIRECTORY.fullmatch(key)
    if not match:
        return None
    return match[1] or ("/" if key.startswith("/") else ""), digest_of(match[2])


def split_release_file(path: str) -> tuple[str, str] | None:
    """Return the digest and the path in the model, if a path below the prefix is in a release."""
    match = _RELEASE_FILE.fullmatch(path)
    return (digest_of(match[1]), match[2]) if match else None


def digest_of_lock(path: str) -> str | None:
    """Return the digest, if a path below the prefix is that of a release's lock file."""
    match = _LOCK.fullmatch(path)
    return digest_of(match[1]) if match else None
