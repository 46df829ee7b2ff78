"""The checksums that S3 states, in its response headers and in an object's attributes."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from initializer.core.types import Algorithm

# Cheapest first. SHA-256 is computed anyway, and MD5 costs several times what any other does.
_DIGEST_SIZES: dict[Algorithm, int] = {
    "sha256": 32,
    "crc32": 4,
    "crc64nvme": 8,
    "crc32c": 4,
    "sha1": 20,
    "sha512": 64,
    "md5": 16,
}
_ETAG = re.compile(r"([0-9a-fA-F]{32})(?:-([1-9][0-9]{0,4}))?")
_PART_COUNT = re.compile(r".*-([1-9][0-9]{0,4})")


class Offered(NamedTuple):
    algorithm: Algorithm
    value: bytes
    # 0 if it covers the bytes themselves, and not the checksums of an upload's parts.
    parts: int
    # It is an ETag, which no store promises to be a checksum.
    hint: bool = False


def bare_etag(text: str) -> str:
    return text.strip().removeprefix("W/").strip('"')


def readings(headers: Mapping[str, str]) -> list[Offered]:
    """The ways to read the cheapest checksum in a reply to HEAD or to a whole GET, the likeliest first.

    Garage does not mark a composite checksum as one, and MinIO marks only some.
    """
    for algorithm, value, stated_parts in _stated(headers):
        kind = headers.get("x-amz-checksum-type")
        parts = stated_parts or _part_count(bare_etag(headers.get("etag", "")))
        counts = (parts, 0) if stated_parts or kind == "COMPOSITE" else (0, parts)
        return [Offered(algorithm, value, count) for count in dict.fromkeys(counts)]
    return [offered] if (offered := etag_checksum(headers)) else []


def etag_checksum(headers: Mapping[str, str]) -> Offered | None:
    """Under a KMS or customer key, and in a directory bucket, an ETag looks like an MD5 and is none."""
    encryption = headers.get("x-amz-server-side-encryption", "AES256")
    if encryption != "AES256" or "x-amz-server-side-encryption-customer-algorithm" in headers:
        return None
    if headers.get("x-amz-storage-class") == "EXPRESS_ONEZONE":
        return None
    match = _ETAG.fullmatch(bare_etag(headers.get("etag", "")))
    return Offered("md5", bytes.fromhex(match[1]), int(match[2] or 0), hint=True) if match else None


def _stated(headers: Mapping[str, str]) -> Iterator[tuple[Algorithm, bytes, int]]:
    for algorithm, size in _DIGEST_SIZES.items():
        if text := headers.get(f"x-amz-checksum-{algorithm}"):
            try:
                value = base64.b64decode(text.partition("-")[0], validate=True)
            except ValueError:
                continue
            if len(value) == size:
                yield algorithm, value, _part_count(text)


def _part_count(text: str) -> int:
    return int(match[1]) if (match := _PART_COUNT.fullmatch(text)) else 0
