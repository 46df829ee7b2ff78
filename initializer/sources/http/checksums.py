"""Checksums that web servers, artifact repositories and signed store URLs put in their headers."""

import base64
import re
from collections.abc import Callable, Mapping

from initializer.core.types import Algorithm, Checksum
from initializer.sources.s3.checksums import etag_checksum

_SIZES: dict[Algorithm, int] = {"sha256": 32, "crc32c": 4, "sha1": 20, "sha512": 64, "md5": 16}
_BASE64 = r"([A-Za-z0-9+/]+=*)"

# Cheapest first. Each describes the whole file, even in the reply to a range.
_HEADERS: tuple[tuple[Algorithm, str, str, Callable[[str], bytes]], ...] = (
    ("sha256", "repr-digest", f"sha-256=:{_BASE64}", base64.b64decode),
    ("sha256", "digest", f"sha-256={_BASE64}", base64.b64decode),
    ("sha256", "x-checksum-sha256", r"(\w+)", bytes.fromhex),
    ("crc32c", "x-goog-hash", f"crc32c={_BASE64}", base64.b64decode),
    ("sha1", "x-checksum-sha1", r"(\w+)", bytes.fromhex),
    ("sha512", "repr-digest", f"sha-512=:{_BASE64}", base64.b64decode),
    ("md5", "x-ms-blob-content-md5", _BASE64, base64.b64decode),
    ("md5", "x-checksum-md5", r"(\w+)", bytes.fromhex),
)
_WHOLE_REPLY_ONLY: tuple[tuple[Algorithm, str, str, Callable[[str], bytes]], ...] = (
    ("sha256", "content-digest", f"sha-256=:{_BASE64}", base64.b64decode),
    ("md5", "content-md5", _BASE64, base64.b64decode),
)


def checksum_in(headers: Mapping[str, str], *, whole: bool) -> Checksum | None:
    stored = headers.get("x-goog-stored-content-encoding")
    if stored and stored != headers.get("content-encoding", "identity"):
        return None  # GCS has inflated the object, and its hashes are of the stored bytes.
    for algorithm, name, pattern, decode in _HEADERS + (_WHOLE_REPLY_ONLY if whole else ()):
        if name in headers and (match := re.search(pattern, headers[name], re.IGNORECASE)):
            try:
                if len(value := decode(match[1])) == _SIZES[algorithm]:
                    return Checksum(algorithm, value)
            except ValueError:
                continue
    # A CDN that compresses an S3 object weakens its ETag.
    if "x-amz-request-id" in headers and headers.get("etag", "").startswith('"'):
        offered = etag_checksum(headers)
        if offered and not offered.parts:
            return Checksum(offered.algorithm, offered.value)
    return None
