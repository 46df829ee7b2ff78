"""Checksums that web servers, artifact repositories and signed store URLs put in their headers."""

import base64
import re
from collections.abc import Callable, Mapping
from typing import cast

from initializer.core.errors import BadConfig
from initializer.core.types import Algorithm, Checksum
from initializer.http.response import Response
from initializer.sources.s3.checksums import etag_checksum

_DIGEST_BYTES: dict[Algorithm, int] = {"sha256": 32, "crc32c": 4, "sha1": 20, "sha512": 64, "md5": 16}
_BASE64 = r"([A-Za-z0-9+/]+=*)"

# The algorithm, the header, the pattern of its value, and how to decode that.
_Rule = tuple[Algorithm, str, str, Callable[[str], bytes]]

# Cheapest first. Each describes the whole file, even in the response to a range.
_HEADERS: tuple[_Rule, ...] = (
    ("sha256", "repr-digest", f"sha-256=:{_BASE64}", base64.b64decode),
    ("sha256", "digest", f"sha-256={_BASE64}", base64.b64decode),
    ("sha256", "x-checksum-sha256", r"(\w+)", bytes.fromhex),
    ("crc32c", "x-goog-hash", f"crc32c={_BASE64}", base64.b64decode),
    ("sha1", "x-checksum-sha1", r"(\w+)", bytes.fromhex),
    ("sha512", "repr-digest", f"sha-512=:{_BASE64}", base64.b64decode),
    ("md5", "x-goog-hash", f"md5={_BASE64}", base64.b64decode),
    ("md5", "x-checksum-md5", r"(\w+)", bytes.fromhex),
    ("md5", "x-ms-blob-content-md5", _BASE64, base64.b64decode),
)
_CONTENT_DIGEST: _Rule = ("sha256", "content-digest", f"sha-256=:{_BASE64}", base64.b64decode)
_CONTENT_MD5: _Rule = ("md5", "content-md5", _BASE64, base64.b64decode)


def checksum_in(headers: Mapping[str, str], *, whole: bool) -> Checksum | None:
    """Return the cheapest checksum of the whole file. `whole` says that the response is not a range."""
    stored = headers.get("x-goog-stored-content-encoding")
    if stored and stored != headers.get("content-encoding", "identity"):
        return None  # GCS has inflated the object, and its hashes are of the stored bytes.
    rules = (_CONTENT_DIGEST, *_HEADERS, _CONTENT_MD5) if whole else _HEADERS
    return _first_in(headers, rules) or _in_etag(headers)


def digest_of_range(response: Response) -> bytes | None:
    """Return the SHA-256 of a response's range. Servers differ on what Content-MD5 covers there."""
    checksum = _first_in(response.headers, (_CONTENT_DIGEST,)) if response.status == 206 else None
    return checksum.value if checksum else None


def digest_in_fragment(fragment: str) -> Checksum | None:
    """Return the digest that an address pins with `#sha256=HEX`, as package indexes write it."""
    name, digits = (*re.split("[=:]", fragment.lower(), maxsplit=1), None)[:2]
    if digits is None or name not in ("sha256", "sha512", "sha1"):
        return None
    algorithm = cast(Algorithm, name)
    if not re.fullmatch(f"[0-9a-f]{{{2 * _DIGEST_BYTES[algorithm]}}}", digits):
        raise BadConfig(
            f"the address holds no whole {name} digest", f"write it as #{name}=HEX, or remove it."
        )
    return Checksum(algorithm, bytes.fromhex(digits))


def _first_in(headers: Mapping[str, str], rules: tuple[_Rule, ...]) -> Checksum | None:
    for algorithm, name, pattern, decode in rules:
        if name in headers and (match := re.search(pattern, headers[name], re.IGNORECASE)):
            try:
                if len(value := decode(match[1])) == _DIGEST_BYTES[algorithm]:
                    # Azure hands back whatever MD5 the uploader declared, without checking it.
                    declared = name == "x-ms-blob-content-md5" or (
                        name == "content-md5" and "x-ms-request-id" in headers
                    )
                    return Checksum(algorithm, value, hint=declared)
            except ValueError:
                continue
    return None


def _in_etag(headers: Mapping[str, str]) -> Checksum | None:
    # A CDN that compresses an S3 object weakens its ETag.
    if "x-amz-request-id" in headers and headers.get("etag", "").startswith('"'):
        offered = etag_checksum(headers)
        if offered and not offered.parts:
            return Checksum(offered.algorithm, offered.value, hint=offered.hint)
    return None
