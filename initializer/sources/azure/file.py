"""Reads https://ACCOUNT.file.core.windows.net/share/path, from an SMB or an NFS share."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from initializer.core.errors import BadConfig
from initializer.core.paths import clean_path, too_many_files
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.azure.account import Account, Location, locate
from initializer.sources.azure.listing import md5_property
from initializer.sources.azure.service import REQUESTS_AT_ONCE, AzureStore
from initializer.sources.base import Context, Source
from initializer.sources.objectstore import Page, map_in_parallel, pages


def create(url: Url, context: Context) -> Source:
    account, location = locate(url, "file", context)
    return FileSource(context, account, location, keep_prefix=context.profile.keeps_share_path)


class FileSource(AzureStore):
    service = "file"
    noun = "share"
    # Tokens are refused without the intent. Without the other, `a.` would be read as `a`.
    service_headers = MappingProxyType(
        {"x-ms-file-request-intent": "backup", "x-ms-allow-trailing-dot": "true"}
    )

    def __init__(self, context: Context, account: Account, location: Location, keep_prefix: bool) -> None:
        """With `keep_prefix`, a directory's files land at their paths in the share, as KServe puts them."""
        super().__init__(context, account, location)
        self._keep_prefix = keep_prefix
        self._lists_etags = True

    def snapshot(self) -> Snapshot:
        found = super().snapshot()
        if found.single or not self._keep_prefix:
            return found
        prefix = found.entries[0].key.removesuffix(found.entries[0].path)
        entries = tuple(entry.at(entry.key) for entry in found.entries)
        return replace(
            found, entries=entries, directories=tuple(prefix + directory for directory in found.directories)
        )

    def stat(self, key: str) -> Entry | None:
        return None if "" in key.split("/") else super().stat(key)

    def walk(self, prefix: str) -> Iterator[Entry]:
        # The service lists one directory at a time, and has no empty names.
        level = [] if "//" in f"/{prefix}" else [prefix]
        while level:
            below: list[str] = []
            for files, directories in map_in_parallel(self._contents, level, REQUESTS_AT_ONCE):
                yield from self.versioned(files)
                yield from (Entry(key, key, 0, None) for key in directories)
                below += directories
            level = below

    def children(self, prefix: str) -> list[str]:
        return self._page(prefix, "").names()

    def pin_of(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        return {}, {}  # Files has no If-Match, so the pin is the ETag that each reply must carry.

    def checksum(self, entry: Entry) -> Checksum | None:
        with self.read_version("HEAD", entry, {}) as response:
            return md5_property(response.headers.get("content-md5")) or self.checksum_on_demand(entry)

    def _contents(self, directory: str) -> tuple[list[Entry], list[str]]:
        settings = self.context.settings
        # Refuses `..` before it is put in a URL, and ends a descent that has no bottom.
        clean_path(directory, settings.max_depth)
        files: list[Entry] = []
        directories: list[str] = []
        for page in pages(self.context.retry, partial(self._page, directory), self.uri):
            files += page.entries
            directories += page.directories
            if len(files) + len(directories) > settings.max_files:
                raise too_many_files(self.uri, settings.max_files)
        return files, directories

    def _page(self, directory: str, marker: str) -> Page:
        query = {"restype": "directory", "marker": marker}
        if self._lists_etags:
            try:
                return self.list_page(directory, query | {"include": "Timestamps,Etag"})
            except BadConfig:
                pass  # An NFS share refuses to include them.
        page = self.list_page(directory, query)
        self._lists_etags = False
        return page
