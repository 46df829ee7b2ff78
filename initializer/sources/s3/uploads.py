"""Finds the unfinished multipart uploads below a directory, which show that it is still being written."""

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import unquote_plus

from initializer.core.errors import Unavailable
from initializer.core.log import log
from initializer.core.threads import ThreadPool
from initializer.sources.s3.client import S3Client

T = TypeVar("T")
R = TypeVar("R")

_MAX_KEYS = 8
_MAX_UPLOADS = 16
# An upload has at most 10,000 parts, and a page holds 1,000.
_MAX_PAGES = 10
_TIMEOUT_SECONDS = 5.0


class _Upload(NamedTuple):
    started: float
    key: str
    id: str


class UploadFinder:
    """Lists unfinished uploads. Whatever the store denies, or does not send in time, is silently left out."""

    def __init__(self, client: S3Client) -> None:
        self._client = client
        # Each denied request is a line in the bucket's audit log, so it is not repeated.
        self._denied_prefixes: set[str] = set()

    def below(self, prefix: str, keys: Sequence[str]) -> list[tuple[str, float]]:
        """Return each upload's key, with the date of its newest part or else of its start."""
        prefixes, on_amazon = [prefix], self._client.is_on_amazon
        if not on_amazon:
            # MinIO takes a prefix for an exact key. With none, it lists the uploads that this node began.
            prefixes += ["", *keys[:_MAX_KEYS]]
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        prefixes = [one for one in dict.fromkeys(prefixes) if one not in self._denied_prefixes]
        listed = _results_by_deadline(self._list, prefixes, deadline)
        by_id = {one.id: one for page in listed.values() for one in page if one.key.startswith(prefix)}
        uploads = sorted(by_id.values(), reverse=True)
        # With no prefix MinIO also lists other buckets' uploads, so those count only if ListParts finds them.
        certain = {one.id for asked, page in listed.items() if asked or on_amazon for one in page}
        dates: dict[_Upload, float | None] = {one: one.started for one in uploads if one.id in certain}
        dates |= _results_by_deadline(self._last_activity, uploads[:_MAX_UPLOADS], deadline)
        return [(one.key, date) for one, date in dates.items() if date is not None]

    def _list(self, prefix: str) -> list[_Upload]:
        parameters = {"Prefix": prefix} if prefix else {}
        status, page = self._client.call_botocore("list_multipart_uploads", EncodingType="url", **parameters)
        if status in (400, 403, 405, 501):
            self._denied_prefixes.add(prefix)
        decode = unquote_plus if page.get("EncodingType") == "url" else str
        return [
            _Upload(item["Initiated"].timestamp(), decode(item.get("Key", "")), item["UploadId"])
            for item in page.get("Uploads", ())
            if item.get("Initiated") and item.get("UploadId")
        ]

    def _last_activity(self, upload: _Upload) -> float | None:
        """Return the date of the newest part, or None if the bucket has no such upload any more."""
        latest, position = upload.started, dict[str, int]()
        for _ in range(_MAX_PAGES):
            status, page = self._client.call_botocore(
                "list_parts", Key=upload.key, UploadId=upload.id, **position
            )
            if status == 404:
                return None
            if status != 200:
                raise Unavailable(f"the parts of {upload.key} cannot be listed (HTTP {status})")
            dates = (part["LastModified"] for part in page.get("Parts", ()) if "LastModified" in part)
            latest = max([latest, *(date.timestamp() for date in dates)])
            if not page.get("IsTruncated"):
                break
            position = {"PartNumberMarker": page.get("NextPartNumberMarker", 0)}
        return latest


def _results_by_deadline(function: Callable[[T], R], items: Sequence[T], deadline: float) -> dict[T, R]:
    """Call `function` on all items in parallel, and return the results of the calls that succeed in time."""
    pool = ThreadPool(max(1, len(items)))
    futures = {future: item for item in items if (future := pool.try_submit(function, item))}
    finished, unfinished = concurrent.futures.wait(futures, max(0, deadline - time.monotonic()))
    pool.close(wait=not unfinished)  # A store that never responds must not hold up the run.
    results = {}
    for future in filter(finished.__contains__, futures):
        if error := future.exception():
            log.debug("cannot list unfinished uploads: %s", error)
        else:
            results[futures[future]] = future.result()
    return results
