"""Reads the JSON in which Cloud Storage describes and lists objects.

The SDK's reader can use our transport only through private parts, so a test holds this one to it.
"""

import base64
from typing import Annotated, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from initializer.core.types import Checksum, Entry
from initializer.sources.dates import iso_date
from initializer.sources.objectstore import Page
from initializer.sources.rest import ByteCount


class Object(TypedDict):
    name: Annotated[str, Field(min_length=1)]
    size: ByteCount
    generation: Annotated[int, Field(ge=0, lt=2**64)]
    crc32c: NotRequired[str | None]
    md5Hash: NotRequired[str | None]
    contentEncoding: NotRequired[str | None]
    # When this generation was written. `updated` also moves when only its storage class does.
    timeCreated: NotRequired[str | None]
    updated: NotRequired[str | None]


class Listing(TypedDict, total=False):
    items: list[Object]
    prefixes: list[str]
    nextPageToken: str | None


FIELDS = f"items({','.join(Object.__annotations__)}),prefixes,nextPageToken"


def page_of(listing: Listing, inflate: bool) -> Page:
    entries = [entry_of(item, inflate) for item in listing.get("items", ())]
    return Page(entries, listing.get("prefixes", []), listing.get("nextPageToken") or "")


def entry_of(item: Object, inflate: bool) -> Entry:
    name, size = item["name"], item["size"]
    gzipped = size > 0 and (item.get("contentEncoding") or "").lower() == "gzip"
    return Entry(
        name,
        name,
        size,
        str(item["generation"]),
        _best_checksum(item.get("crc32c"), item.get("md5Hash")),
        encoding="gzip" if inflate and gzipped else "plain",
        modified=iso_date(item.get("timeCreated") or item.get("updated")),
    )


def checksum_in(header: str) -> Checksum | None:
    """Read `x-goog-hash`, which describes the whole stored object even in the reply to a range."""
    hashes = dict(part.strip().partition("=")[::2] for part in header.split(","))
    return _best_checksum(hashes.get("crc32c"), hashes.get("md5"))


def _best_checksum(crc32c: str | None, md5: str | None) -> Checksum | None:
    """Prefer CRC32C: it is ten times cheaper than MD5, and composite objects have nothing else."""
    if len(value := _decoded(crc32c)) == 4:
        return Checksum("crc32c", value)
    return Checksum("md5", value) if len(value := _decoded(md5)) == 16 else None


def _decoded(text: str | None) -> bytes:
    try:
        return base64.b64decode(text or "")
    except ValueError:
        return b""
