"""Parses the XML listings of Azure Blob and Azure Files as they arrive, and turns properties into entries.

The SDK's parser takes seven times the CPU, and 40 MiB for a full page, which would break the memory
bound. A property test checks that the two agree.
"""

import base64
import codecs
from collections.abc import Iterable, Mapping
from email.utils import format_datetime
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from initializer.core.types import Checksum, Entry
from initializer.sources.dates import http_date
from initializer.sources.objectstore import Page

# Azure sends at most 5,000 items, five levels deep, and no value near that length.
_MAX_ITEMS = 50_000
_MAX_DEPTH = 16
_MAX_VALUE_CHARACTERS = 2**16
_PROPERTIES = ("Content-Length", "Etag", "Last-Modified", "Content-MD5", "Content-Encoding", "ResourceType")


class Garbled(Exception):
    """The document is not a listing."""


def read_page(chunks: Iterable[bytes], directory: str = "", inflate: bool = False) -> Page:
    """Parse one page, putting `directory` before each name. An entry with no ETag has no version."""
    builder = _ListingBuilder(directory, inflate)
    parser = ElementTree.XMLParser(target=builder)
    try:
        # Feed it text, so that a declared encoding is ignored, as the SDK ignores it.
        for text in codecs.iterdecode(chunks, "utf-8-sig"):
            parser.feed(text)
        parser.close()
    except (ElementTree.ParseError, UnicodeError):
        raise Garbled from None
    return Page(builder.entries, builder.directories, builder.marker)


def entry_from_properties(key: str, properties: Any, inflate: bool) -> Entry:
    """Return the entry for the SDK's BlobProperties or FileProperties."""
    settings, modified = properties.content_settings, properties.last_modified
    metadata = {name.lower(): value for name, value in (properties.metadata or {}).items()}
    fields = {
        "content-length": str(properties.size),
        "etag": properties.etag or "",
        "content-md5": base64.b64encode(settings.content_md5 or b"").decode(),
        "content-encoding": settings.content_encoding or "",
        "last-modified": format_datetime(modified) if modified else "",
        "hdi_isfolder": metadata.get("hdi_isfolder", ""),
    }
    return _entry(key, fields, inflate)


def _entry(key: str, fields: Mapping[str, str], inflate: bool) -> Entry:
    """Return the entry for an object's properties, which are named as in a listing, in lower case."""
    size = fields.get("content-length", "").strip()
    if not (size.isascii() and size.isdecimal() and len(size) < 19):
        raise Garbled
    etag = fields.get("etag", "").strip('"') or None
    # An account with a hierarchical namespace marks its directories so, and Hadoop and blobfuse do too.
    marked = fields.get("hdi_isfolder", "").lower() == "true"
    if not int(size) and (marked or fields.get("resourcetype") == "directory"):
        return Entry(key, key.rstrip("/") + "/", 0, etag)
    gzipped = inflate and int(size) > 0 and fields.get("content-encoding", "").lower() == "gzip"
    return Entry(
        key,
        key,
        int(size),
        etag,
        md5_property(fields.get("content-md5")),
        encoding="gzip" if gzipped else "plain",
        modified=http_date(fields.get("last-modified")),
    )


def md5_property(text: str | None) -> Checksum | None:
    """Read a Content-MD5 property. It is only a hint: Azure does not check what an uploader sets."""
    try:
        value = base64.b64decode(text or "", validate=True)
    except ValueError:
        return None
    return Checksum("md5", value, hint=True) if len(value) == 16 else None


class _ListingBuilder:
    """A target for XMLParser that keeps one item's fields at a time."""

    def __init__(self, directory: str, inflate: bool) -> None:
        self.entries: list[Entry] = []
        self.directories: list[str] = []
        self.marker = ""
        self._directory, self._inflate = directory, inflate
        self._path: list[str] = []
        self._text = ""
        self._encoded = False
        self._fields: dict[str, str] = {}

    def doctype(self, *_: object) -> None:
        raise Garbled  # Its entities could make a small document large.

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._path.append(tag.rpartition("}")[2])
        if len(self._path) > _MAX_DEPTH or self._path[0] != "EnumerationResults":
            raise Garbled
        self._text = ""
        self._encoded = attributes.get("Encoded", "").lower() == "true"

    def data(self, text: str) -> None:
        self._text += text
        if len(self._text) > _MAX_VALUE_CHARACTERS:
            raise Garbled

    def end(self, _: str) -> None:
        tag, text, self._text = self._path.pop(), self._text, ""
        match self._path:
            case [_, _, _, "Properties"] if tag in _PROPERTIES:
                self._fields[tag.lower()] = text
            case [_, _, _, "Metadata"] if tag.lower() == "hdi_isfolder":
                self._fields["hdi_isfolder"] = text
            case [_, _, _] if tag == "Name":
                # A name that XML cannot hold comes percent-encoded.
                self._fields["name"] = unquote(text) if self._encoded else text
            case [_, _]:
                self._add(tag)
            case [_] if tag == "NextMarker":
                self.marker = text

    def _add(self, tag: str) -> None:
        fields, self._fields = self._fields, {}
        if tag not in ("Blob", "File", "BlobPrefix", "Directory"):
            return
        if not fields.get("name") or len(self.entries) + len(self.directories) >= _MAX_ITEMS:
            raise Garbled
        key = self._directory + fields["name"]
        if tag in ("Blob", "File"):
            self.entries.append(_entry(key, fields, self._inflate))
        else:
            self.directories.append(f"{key}/" if tag == "Directory" else key)
