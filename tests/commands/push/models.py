"""Versions of a model that differ in every file but one, so that any mixture of two shows."""

from collections.abc import Mapping

from initializer.core.manifest import model_digest
from tests.support.samples import KIB, MIB, digests, noise

# Sent in two parts.
LARGE_BYTES = 8 * MIB + 1000


def version(number: int, *, large: bool = False) -> dict[str, bytes]:
    return {
        "weights.bin": noise(LARGE_BYTES if large else 20 * KIB, number),
        "sub/a b+é.txt": b"version %d" % number,
        "vocabulary.bin": noise(200 * KIB, "shared"),
    }


def digest_of(files: Mapping[str, bytes]) -> str:
    return model_digest(digests(files))


def release_of(files: Mapping[str, bytes]) -> str:
    """The release's directory, below the name."""
    return f"releases/{digest_of(files).removeprefix('sha256:')}"


def lock_of(files: Mapping[str, bytes]) -> str:
    return f"locks/{digest_of(files).removeprefix('sha256:')}.json"


def as_released(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {f"{release_of(files)}/{path}": content for path, content in files.items()}
