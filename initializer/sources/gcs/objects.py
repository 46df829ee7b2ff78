"""Reads the JSON in which Cloud Storage describes and lists objects.

The SDK's reader can use our transport only through private parts, so a test holds this one to it.
"""

import base64
from typing import Annotated, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from initializer.core.types import Checksum, Encoding, Entry

_Number = Annotated[int, Field(ge=0, lt=2**63)]


class Object(TypedDict):
    name: Annotated[str, Field(min_length=1)]
    size: _Number
    generation: _Number
    crc32c: NotRequired[str | None]
    md5Hash: NotRequired[str | None]
    contentEncoding: NotRequired[str | None]


class Listing(TypedDict, total=False):
    items: list[Object]
    prefixes: list[str]
    nextPageToken: str | None


FIELDS = f"items({','.join(Object.__annotations__)}),prefixes,nextPageToken"


def entry_of(item: Object, inflate: bool) -> Entry:
    name, size = item["name"], item["size"]
    gzipped = size > 0 and (item.get("contentEncoding") or "").lower() == "gzip"
    encoding: Encoding = "gzip" if inflate and gzipped else "plain"
    checksum = best_checksum(item.get("crc32c"), item.get("md5Hash"))
    return Entry(name, name, size, str(item["generation"]), checksum, encoding=encoding)


def best_checksum(crc32c: str | None, md5: str | None) -> Checksum | None:
    """Prefer CRC32C: it is ten times cheaper than MD5, and composite objects have nothing else."""
    if len(value := _decoded(crc32c)) == 4:
        return Checksum("crc32c", value)
    return Checksum("md5", value) if len(value := _decoded(md5)) == 16 else None


def _decoded(text: str | None) -> bytes:
    try:
        return base64.b64decode(text or "")
    except ValueError:
        return b""
