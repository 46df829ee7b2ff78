"""`hdfs://path` and `webhdfs://path`: a file or a folder, over WebHDFS."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from initializer.core.errors import BadConfig, NotFound, Transient, UnsafeContent
from initializer.core.paths import join
from initializer.core.redaction import redact_url
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.net.response import changed
from initializer.sources import replies
from initializer.sources.base import Body, Context, Source
from initializer.sources.hdfs.client import Unsupported, WebHdfs
from initializer.sources.hdfs.config import HdfsConfig
from initializer.sources.objectstore import ObjectStore

# The client that KServe uses reads this as the newest entry of a folder, N levels down.
_LATEST = re.compile(r"#LATEST(?:\{(\d{1,2})\})?")
_ENDPOINT_FIX = "check that HDFS_NAMENODE is the name node's HTTP address, not its RPC one."

Status = dict[str, Any]


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    return HdfsSource(context, uri)


class HdfsSource(ObjectStore):
    """Keys are absolute paths without their first slash."""

    def __init__(self, context: Context, uri: str) -> None:
        super().__init__(context, "")
        self.uri = uri
        self._typed = uri.partition(":")[2].removeprefix("//")
        if not self._typed:
            raise BadConfig(f"{uri} names no path", "write it as hdfs://path/to/model.")
        self._config = HdfsConfig(context.env)
        self.origin = redact_url(";".join(sorted(self._config.namenodes)))
        self._client = WebHdfs(context, self._config)
        self._has_pages = True

    def snapshot(self) -> Snapshot:
        with replies.understood(f"the listing of {self.uri}", _ENDPOINT_FIX):
            self.path = self._absolute_key()
            return super().snapshot()

    def _absolute_key(self) -> str:
        path = posixpath.join(self._config.root or "/", self._typed)
        if not path.startswith("/"):
            home = self.context.retry(partial(self._client.document, "GETHOMEDIRECTORY", "/"))["Path"]
            path = posixpath.join(home, path)
        key = ""
        for part in posixpath.normpath(path).split("/"):
            if latest := _LATEST.fullmatch(part):
                for _ in range(int(latest[1] or 1)):
                    key = join(key, self._newest(key))
            else:
                key = join(key, part)
        return key

    def _newest(self, key: str) -> str:
        ranked = ((-status["modificationTime"], status["pathSuffix"]) for status in self._statuses(key))
        if not (newest := min(ranked, default=None)):
            raise NotFound(f"/{key} holds nothing for #LATEST to name", "check the path.")
        return replies.string(newest[1])

    def stat(self, key: str) -> Entry | None:
        try:
            status = self._client.document("GETFILESTATUS", f"/{key}")["FileStatus"]
        except NotFound:
            return None
        return None if status["type"] == "DIRECTORY" else _entry(key, status)

    def walk(self, prefix: str) -> Iterator[Entry]:
        pending = [prefix.rstrip("/")]
        while pending:
            folder = pending.pop()
            for status in self._statuses(folder):
                key = join(folder, status["pathSuffix"])
                if status["type"] == "DIRECTORY":
                    pending.append(key)
                    yield Entry("", f"{key}/", 0, None)
                else:
                    yield _entry(key, status)

    def children(self, prefix: str) -> Iterator[str]:
        return (prefix + status["pathSuffix"] for status in self._statuses(prefix.rstrip("/")))

    def _statuses(self, folder: str) -> Iterator[Status]:
        after, more = "", True
        while more:
            try:
                page, more = self.context.retry(partial(self._page, f"/{folder}", after))
            except NotFound:
                return
            # A file lists as itself, with no name.
            yield from (status for status in page if status["pathSuffix"])
            more = more and bool(page) and page[-1]["pathSuffix"] != after
            after = page[-1]["pathSuffix"] if more else ""

    def _page(self, path: str, after: str) -> tuple[list[Status], bool]:
        if self._has_pages:
            try:
                document = self._client.document(
                    "LISTSTATUS_BATCH", path, **({"startAfter": after} if after else {})
                )
            except Unsupported:
                if after:
                    raise
                self._has_pages = False  # Before Hadoop 2.8.
            else:
                listing = document["DirectoryListing"]
                return listing["partialListing"]["FileStatuses"]["FileStatus"], listing[
                    "remainingEntries"
                ] > 0
        return self._client.document("LISTSTATUS", path)["FileStatuses"]["FileStatus"], False

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        length = (entry.size if end is None else end) or 0
        span = {"offset": start, "length": length - start} if length > start else {}
        try:
            response = self._client.request("OPEN", f"/{entry.key}", **span)
        except NotFound:
            raise changed(entry.key) from None
        except Transient:
            # An offset past the end of a shorter file is reported as a mere IOException.
            self._confirm_version(entry)
            raise
        try:
            # WebHDFS has no conditional read. The blocks are chosen by now, so looking after
            # opening, and not before, leaves no gap for an overwrite.
            self._confirm_version(entry)
        except BaseException:
            response.close()
            raise
        return response

    def _confirm_version(self, entry: Entry) -> None:
        with replies.understood(f"the status of {entry.key}", _ENDPOINT_FIX):
            current = self.stat(entry.key)
        if not current or current.version != entry.version:
            raise changed(entry.key)

    def close(self) -> None:
        self._config.close()


def _entry(key: str, status: Status) -> Entry:
    if status["type"] != "FILE":
        raise UnsafeContent(f"/{key} is a link, which WebHDFS does not follow", "put the file itself there.")
    size = replies.byte_count(status["length"])
    # An overwrite makes a new inode, and an append changes the length.
    return Entry("", key, size, f"{status.get('fileId', 0)}-{status['modificationTime']}-{size}")
