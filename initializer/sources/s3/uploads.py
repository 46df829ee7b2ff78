"""Finds the multipart uploads that have begun below a directory and have not ended."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from initializer.core.errors import InitializerError
from initializer.core.log import log
from initializer.core.retry import Cancelled
from initializer.sources.dates import iso_date
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.errors import S3ErrorResponse
from initializer.sources.s3.listing import fields_of, tag_of

T = TypeVar("T")
R = TypeVar("R")

_MAX_KEYS = 8
_MAX_UPLOADS = 16
# An upload has at most 10,000 parts, and a page holds 1,000.
_MAX_PAGES = 10
_MAX_DOCUMENT_BYTES = 2**21
_TIMEOUT_SECONDS = 5.0


class _Upload(NamedTuple):
    started: float
    key: str
    id: str


class Uploads:
    """Best effort: whatever the store refuses, or does not answer in time, is left out in silence."""

    def __init__(self, client: S3Client) -> None:
        self._client = client
        # Each refusal is a line in the bucket's audit log, so a refused question is not repeated.
        self._refused: set[str] = set()

    def below(self, prefix: str, keys: Sequence[str]) -> list[tuple[str, float]]:
        """Each upload's key, and the date of its newest part or else of its start."""
        prefixes, on_amazon = [prefix], self._client.is_on_amazon
        if not on_amazon:
            # MinIO takes a prefix for an exact key. With none, it lists the uploads that this node began.
            prefixes += ["", *keys[:_MAX_KEYS]]
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        prefixes = [one for one in dict.fromkeys(prefixes) if one not in self._refused]
        listed = _results(self._list, prefixes, deadline)
        by_id = {one.id: one for page in listed.values() for one in page if one.key.startswith(prefix)}
        uploads = sorted(by_id.values(), reverse=True)
        # With no prefix MinIO also lists other buckets' uploads, so those count only if ListParts answers.
        certain = {one.id for asked, page in listed.items() if asked or on_amazon for one in page}
        dates: dict[_Upload, float | None] = {one: one.started for one in uploads if one.id in certain}
        dates |= _results(self._last_activity, uploads[:_MAX_UPLOADS], deadline)
        return [(one.key, date) for one, date in dates.items() if date is not None]

    def _list(self, prefix: str) -> list[_Upload]:
        query = {"uploads": "", "encoding-type": "url"} | ({"prefix": prefix} if prefix else {})
        response = self._client.request("GET", None, query, {})
        if isinstance(response, S3ErrorResponse):
            if response.status in (400, 403, 405, 501):
                self._refused.add(prefix)
            return []
        fields, items = _parse(response.read(_MAX_DOCUMENT_BYTES), "Upload")
        decode = unquote_plus if fields.get("EncodingType") == "url" else str
        return [
            _Upload(started, decode(item.get("Key", "")), item["UploadId"])
            for item in items
            if (started := iso_date(item.get("Initiated"))) and item.get("UploadId")
        ]

    def _last_activity(self, upload: _Upload) -> float | None:
        """None if the bucket has no such upload, as when it has ended since it was listed."""
        latest, query = upload.started, {"uploadId": upload.id}
        for _ in range(_MAX_PAGES):
            response = self._client.request("GET", upload.key, query, {})
            if isinstance(response, S3ErrorResponse):
                if response.status == 404:
                    return None
                raise self._client.error(response, upload.key)
            fields, parts = _parse(response.read(_MAX_DOCUMENT_BYTES), "Part")
            latest = max([latest, *(iso_date(part.get("LastModified")) or 0 for part in parts)])
            if fields.get("IsTruncated") != "true":
                break
            query["part-number-marker"] = fields.get("NextPartNumberMarker", "")
        return latest


def _parse(document: bytes, tag: str) -> tuple[dict[str, str], list[dict[str, str]]]:
    """The root's fields, and those of each child with this tag."""
    if b"<!DOCTYPE" in document:
        return {}, []
    try:
        root = ElementTree.fromstring(document, ElementTree.XMLParser(encoding="utf-8"))
    except ElementTree.ParseError:
        return {}, []
    return fields_of(root), [fields_of(child) for child in root if tag_of(child) == tag]


def _results(function: Callable[[T], R], items: Sequence[T], deadline: float) -> dict[T, R]:
    """Call `function` on all items at once, and return the results that arrive by the deadline.

    The threads are daemons, so that a store that never answers does not hold up the exit.
    """
    results: dict[T, R] = {}
    finished = queue.SimpleQueue[T]()

    def call(item: T) -> None:
        try:
            results[item] = function(item)
        except (InitializerError, Cancelled) as error:
            log.debug("cannot list unfinished uploads: %s", error)
        finally:
            finished.put(item)

    started = 0
    with contextlib.suppress(RuntimeError):  # The process may start no more threads.
        for item in items:
            threading.Thread(target=call, args=(item,), daemon=True).start()
            started += 1
    with contextlib.suppress(queue.Empty):
        for _ in range(started):
            finished.get(timeout=max(0, deadline - time.monotonic()))
    return results.copy()
