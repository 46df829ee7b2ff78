"""Finds an object's checksum in S3's response headers, and decides whether an ETag is an MD5."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from initializer.core.types import Algorithm, Checksum

# Cheapest first. SHA-256 is computed anyway, and MD5 costs several times what any other does.
_DIGEST_BYTES: dict[Algorithm, int] = {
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
# MinIO's x-amz-request-id and x-amz-id-2, which identify it even if an ingress replaces the Server header.
_MINIO_IDS = re.compile(r"[0-9A-F]{16} [0-9a-f]{64}")


class ChecksumCandidate(NamedTuple):
    """One interpretation of a checksum that the store sent, before the sizes of its parts are known."""

    algorithm: Algorithm
    value: bytes
    # The number of parts if it is a checksum of their checksums, or 0 if it covers the bytes directly.
    parts: int
    # As in `Checksum`.
    hint: bool = False
    may_be_random: bool = False


def bare_etag(text: str) -> str:
    """Strip an ETag's quotes, and the prefix that marks it as weak."""
    return text.strip().removeprefix("W/").strip('"')


def readings(headers: Mapping[str, str], *, on_amazon: bool = False) -> list[ChecksumCandidate]:
    """Return the interpretations of the cheapest checksum in these headers, the likeliest first.

    The headers are those of a HEAD or of a whole GET. A checksum may cover the bytes or the parts, and
    both must be tried: Garage does not mark a composite checksum as one, and MinIO marks only some.
    """
    for algorithm, value, stated_parts in _checksum_headers(headers):
        kind = headers.get("x-amz-checksum-type")
        parts = stated_parts or _part_count(bare_etag(headers.get("etag", "")))
        counts = (parts, 0) if stated_parts or kind == "COMPOSITE" else (0, parts)
        return [ChecksumCandidate(algorithm, value, count) for count in dict.fromkeys(counts)]
    return [candidate] if (candidate := etag_checksum(headers, on_amazon=on_amazon)) else []


def etag_checksum(headers: Mapping[str, str], *, on_amazon: bool = False) -> ChecksumCandidate | None:
    """Return the ETag as an MD5. Amazon and MinIO guarantee that it is one, so elsewhere it is only a hint.

    Under a KMS or customer key, and in a directory bucket, an ETag looks like an MD5 and is not one.
    """
    encryption = headers.get("x-amz-server-side-encryption", "AES256")
    if encryption != "AES256" or "x-amz-server-side-encryption-customer-algorithm" in headers:
        return None
    if headers.get("x-amz-storage-class") == "EXPRESS_ONEZONE":
        return None
    etag = headers.get("etag", "")
    if not is_hash(bare_etag(etag)):
        return None
    value, parts = bytes.fromhex(bare_etag(etag)[:32]), _part_count(bare_etag(etag))
    if is_minio(headers):
        # With --no-compat, an ETag is a random UUID, or the MD5 of the parts' UUIDs.
        may_be_random = bool(parts) or _is_uuid(value)
        is_guaranteed = not may_be_random
    else:
        # Stores that are built on older releases of MinIO end a random ETag in -1.
        may_be_random = parts == 1
        is_amazon = on_amazon or headers.get("server") == "AmazonS3"
        is_guaranteed = is_amazon and headers.get("x-amz-storage-class") not in ("OUTPOSTS", "SNOW")
    if is_guaranteed and not etag.startswith("W/"):
        return ChecksumCandidate("md5", value, parts)
    return ChecksumCandidate("md5", value, parts, hint=True, may_be_random=may_be_random)


def is_hash(etag: str | None) -> bool:
    """Whether an ETag looks like one that changes with the content. Some gateways give every file zeros."""
    return bool((match := _ETAG.fullmatch(etag or "")) and int(match[1], 16))


def is_minio(headers: Mapping[str, str]) -> bool:
    ids = f"{headers.get('x-amz-request-id')} {headers.get('x-amz-id-2')}"
    return headers.get("server", "").lower().startswith("minio") or bool(_MINIO_IDS.fullmatch(ids))


def are_md5s(etags: Iterable[str]) -> bool | None:
    """Whether these ETags of MinIO's show that it computes MD5s. None if all are of multipart uploads."""
    matches = filter(None, map(_ETAG.fullmatch, etags))
    uuids = [_is_uuid(bytes.fromhex(match[1])) for match in matches if not match[2]]
    # One MD5 in 64 looks like a UUID.
    return 4 * sum(uuids) <= len(uuids) if uuids else None


def uploaders_md5(headers: Mapping[str, str]) -> Checksum | None:
    """Return the MD5 that rclone stores in an object's metadata where the ETag will not be one."""
    try:
        value = base64.b64decode(headers.get("x-amz-meta-md5chksum", ""), validate=True)
    except ValueError:
        return None
    return Checksum("md5", value, hint=True) if len(value) == _DIGEST_BYTES["md5"] else None


def _is_uuid(value: bytes) -> bool:
    """Whether it has the version and variant bits of a random UUID."""
    return value[6] >> 4 == 4 and value[8] >> 6 == 2


def _checksum_headers(headers: Mapping[str, str]) -> Iterator[tuple[Algorithm, bytes, int]]:
    """Yield each valid x-amz-checksum-* header's algorithm, digest and part count, the cheapest first."""
    for algorithm, size in _DIGEST_BYTES.items():
        if text := headers.get(f"x-amz-checksum-{algorithm}"):
            try:
                value = base64.b64decode(text.partition("-")[0], validate=True)
            except ValueError:
                continue
            if len(value) == size:
                yield algorithm, value, _part_count(text)


def _part_count(text: str) -> int:
    return int(match[1]) if (match := _PART_COUNT.fullmatch(text)) else 0
