"""The checksums in S3's response headers."""

import base64
import re
from collections.abc import Mapping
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
_ETAG = re.compile(r"([0-9a-fA-F]{32})(?:-([1-9]\d{0,4}))?")


class Offered(NamedTuple):
    algorithm: Algorithm
    value: bytes
    # 0 if it covers the bytes themselves, and not the checksums of an upload's parts.
    parts: int


def bare_etag(text: str) -> str:
    return text.strip().removeprefix("W/").strip('"')


def offered_checksum(headers: Mapping[str, str]) -> Offered | None:
    """The cheapest for the whole object, from a reply to HEAD or to a GET with no range."""
    for algorithm, size in _DIGEST_SIZES.items():
        if text := headers.get(f"x-amz-checksum-{algorithm}"):
            encoded, _, parts = text.partition("-")
            if not parts and headers.get("x-amz-checksum-type") == "COMPOSITE":
                parts = bare_etag(headers.get("etag", "")).partition("-")[2]
            try:
                if len(value := base64.b64decode(encoded, validate=True)) == size:
                    return Offered(algorithm, value, int(parts or 0))
            except ValueError:
                continue
    return etag_checksum(headers)


def etag_checksum(headers: Mapping[str, str]) -> Offered | None:
    """Under a KMS or customer key, an ETag looks like an MD5 and is none."""
    encryption = headers.get("x-amz-server-side-encryption", "AES256")
    if encryption != "AES256" or "x-amz-server-side-encryption-customer-algorithm" in headers:
        return None
    match = _ETAG.fullmatch(bare_etag(headers.get("etag", "")))
    return Offered("md5", bytes.fromhex(match[1]), int(match[2] or 0)) if match else None
