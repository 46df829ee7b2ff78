"""`hdfs://path` and `webhdfs://path`: a file or a directory, over WebHDFS."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from functools import partial

from pydantic import AliasChoices, AliasPath, Field

from initializer.core.errors import BadConfig, NotFound, Transient, UnsafeContent, changed
from initializer.core.paths import clean_path, join, too_many_files
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources import rest
from initializer.sources.base import Body, Context, Source
from initializer.sources.hdfs.client import HdfsConfig, UnsupportedOperation, WebHdfsClient
from initializer.sources.objectstore import ObjectStore, Page, pages

# The client that KServe uses reads this as the newest entry of a directory, N levels down.
_LATEST = re.compile(r"#LATEST(?:\{(\d{1,2})\})?")


class _FileStatus(rest.Document):
    type: str
    name: str = Field("", alias="pathSuffix")
    length: rest.ByteCount
    milliseconds: rest.ByteCount = Field(alias="modificationTime")
    inode: int = Field(0, alias="fileId")


class _Stat(rest.Document):
    status: _FileStatus = Field(alias="FileStatus")


class _DirectoryListing(rest.Document):
    statuses: list[_FileStatus] = Field(
        validation_alias=AliasChoices(
            AliasPath("DirectoryListing", "partialListing", "FileStatuses", "FileStatus"),
            AliasPath("FileStatuses", "FileStatus"),
        )
    )
    remaining: int = Field(0, validation_alias=AliasPath("DirectoryListing", "remainingEntries"))


class _Home(rest.Document):
    path: str = Field(alias="Path")


def create(url: Url, context: Context) -> Source:
    return HdfsSource(context, url)


class HdfsSource(ObjectStore):
    """A file or a directory in HDFS. Keys are absolute paths without their first slash."""

    def __init__(self, context: Context, url: Url) -> None:
        super().__init__(context, "")
        self.uri = str(url)
        self._given_path = url.reveal().partition(":")[2].removeprefix("//")
        if not self._given_path or any(":" in secret or "=" in secret for secret in url.secrets):
            raise BadConfig(
                f"{url} is not just a path",
                "write it as hdfs://path/to/model, with the rest in the HDFS secret.",
            )
        self._config = HdfsConfig(context.env)
        self.origin = ";".join(sorted(map(str, self._config.namenodes)))
        self._client = WebHdfsClient(context, self._config, self.clock)
        self._has_pages = True

    def snapshot(self) -> Snapshot:
        self.path = self._absolute_key()
        return super().snapshot()

    def _absolute_key(self) -> str:
        """Resolve the URI's path against HDFS_ROOTPATH and the home directory, and expand `#LATEST`."""
        path = posixpath.join(self._config.root or "/", self._given_path)
        if not path.startswith("/"):
            home = self.context.retry(partial(self._client.document, _Home, "GETHOMEDIRECTORY", "/")).path
            path = posixpath.join(home, path)
        key = ""
        for part in posixpath.normpath(path).split("/"):
            if latest := _LATEST.fullmatch(part):
                for _ in range(int(latest[1] or 1)):
                    key = self._newest(key)
            else:
                key = join(key, part)
        return key

    def _newest(self, key: str) -> str:
        newest = min(
            self._directory_entries(key), key=lambda entry: (-(entry.modified or 0), entry.key), default=None
        )
        if not newest:
            raise NotFound(f"/{key} holds nothing for #LATEST to name", "check the path.")
        return newest.key.rstrip("/")

    def stat(self, key: str) -> Entry | None:
        try:
            status = self._client.document(_Stat, "GETFILESTATUS", f"/{key}").status
        except NotFound:
            return None
        return None if status.type == "DIRECTORY" else _reject_link(_entry(key, status))

    def walk(self, prefix: str) -> Iterator[Entry]:
        pending = [prefix]
        while pending:
            for entry in self._directory_entries(pending.pop().rstrip("/")):
                if entry.key.endswith("/"):
                    clean_path(entry.key[len(prefix) :], self.context.settings.max_depth)
                    pending.append(entry.key)
                yield _reject_link(entry)

    def children(self, prefix: str) -> Iterator[str]:
        return (entry.key.rstrip("/") for entry in self._directory_entries(prefix.rstrip("/")))

    def _directory_entries(self, directory: str) -> Iterator[Entry]:
        count, limit = 0, self.context.settings.max_files
        with contextlib.suppress(NotFound):
            for page in pages(self.context.retry, partial(self._page, directory), self.uri):
                if (count := count + len(page.entries)) > limit:
                    raise too_many_files(f"/{directory}", limit)
                yield from page.entries

    def _page(self, directory: str, after: str) -> Page:
        operation = "LISTSTATUS_BATCH" if self._has_pages else "LISTSTATUS"
        try:
            listing = self._client.document(
                _DirectoryListing, operation, f"/{directory}", **({"startAfter": after} if after else {})
            )
        except UnsupportedOperation:
            if after or not self._has_pages:
                raise
            self._has_pages = False  # Before Hadoop 2.8.
            return self._page(directory, after)
        # A file lists as itself, with no name.
        named = [status for status in listing.statuses if status.name]
        entries = [_entry(join(directory, status.name), status) for status in named]
        return Page(entries, [], named[-1].name if named and listing.remaining else "")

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
            # WebHDFS has no conditional read. The blocks are chosen by now, so checking the version
            # after opening, and not before, leaves no gap for an overwrite.
            self._confirm_version(entry)
        except BaseException:
            response.close()
            raise
        return response

    def _confirm_version(self, entry: Entry) -> None:
        current = self.stat(entry.key)
        if not current or current.version != entry.version:
            raise changed(entry.key)

    def close(self) -> None:
        self._config.close()


def _entry(key: str, status: _FileStatus) -> Entry:
    """Return a status as an entry. A directory's key ends in `/`, and a link has no version."""
    # An overwrite makes a new inode, and an append changes the length.
    version = None if status.type == "SYMLINK" else f"{status.inode}-{status.milliseconds}-{status.length}"
    key += "/" if status.type == "DIRECTORY" else ""
    return Entry("", key, status.length, version, modified=status.milliseconds / 1000)


def _reject_link(entry: Entry) -> Entry:
    if not entry.version:
        raise UnsafeContent(
            f"/{entry.key} is a link, which WebHDFS does not follow", "put the file itself there."
        )
    return entry
