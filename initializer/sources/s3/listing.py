"""Parses a page of an S3 listing.

The SDK's parser takes ten times as long, which shows on a model of many small files. A property test
checks that the two agree.
"""

import functools
import re
from urllib.parse import unquote_plus, urlencode
from xml.etree import ElementTree

from initializer.core.types import Entry
from initializer.sources.dates import http_date, iso_date
from initializer.sources.objectstore import Page
from initializer.sources.s3.checksums import bare_etag

_SIZE = re.compile(r"\s*\+?(\d{1,18})\s*", re.ASCII)
_NOT_XML = re.compile(rb"\s*(<!doctype html|<html|[\w{\[])", re.I)
_LISTING_FIELDS = {"Contents", "CommonPrefixes", "IsTruncated", "KeyCount", "Name"}


class NotAListing(ValueError):
    """The document is a web page, or the response to another kind of request."""


def parse_page(document: bytes) -> Page:
    """Return the page, whose token is the query for the next one. Raise ValueError if it is damaged."""
    if _NOT_XML.match(document):
        raise NotAListing
    if b"<!DOCTYPE" in document:
        raise ValueError("it declares entities")
    try:
        # Like the SDK, read it as UTF-8 whatever encoding it declares.
        root = ElementTree.fromstring(document, ElementTree.XMLParser(encoding="utf-8"))
    except ElementTree.ParseError:
        raise ValueError("it is not well-formed XML") from None
    fields = _fields_of(root)
    if _tag_of(root) == "Error":
        raise ValueError("it is an error")
    if _tag_of(root) != "ListBucketResult" and not _LISTING_FIELDS & fields.keys():
        raise NotAListing
    decode = unquote_plus if fields.get("EncodingType") == "url" else str
    entries, directories = [], []
    for element in root:
        if (name := _tag_of(element)) == "Contents":
            item = _fields_of(element)
            size = _SIZE.fullmatch(item.get("Size", ""))
            key, version = decode(item.get("Key", "")), bare_etag(item.get("ETag", "")) or None
            modified = seconds_of(item.get("LastModified", ""))
            entries.append(Entry("", key, int(size[1]) if size else None, version, modified=modified))
        elif name == "CommonPrefixes":
            directories.append(decode(_fields_of(element).get("Prefix", "")))
    if fields.get("IsTruncated", "").strip().lower() != "true":
        return Page(entries, directories, "")
    if token := fields.get("NextContinuationToken"):
        return Page(entries, directories, urlencode({"continuation-token": token}))
    # With no token, continue after the last key: ListObjects takes a marker, and ListObjectsV2 start-after.
    last = decode(fields.get("NextMarker", "")) or (entries[-1].key if entries else "")
    return Page(entries, directories, urlencode({"marker": last, "start-after": last}))


def seconds_of(date: str) -> float | None:
    """Parse a date to whole seconds, so that a listing's date equals the Last-Modified header's."""
    seconds = iso_date(date) or http_date(date)
    return seconds and _interned(seconds // 1)


@functools.lru_cache(maxsize=1024)
def _interned(seconds: float) -> float:
    """Return one float object for equal dates, which saves memory in a long listing."""
    return seconds


def _tag_of(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _fields_of(element: ElementTree.Element) -> dict[str, str]:
    return {child.tag.rpartition("}")[2]: child.text or "" for child in element}
