"""The source for https://ACCOUNT.file.core.windows.net/share/path, on an SMB or an NFS share."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from azure.storage.fileshare import ShareFileClient

from initializer.core.errors import BadConfig
from initializer.core.paths import clean_path, too_many_files
from initializer.core.threads import map_in_parallel
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.azure.account import Account, AzureLocation, locate
from initializer.sources.azure.listing import md5_property
from initializer.sources.azure.service import MAX_PARALLEL_REQUESTS, AzureStore
from initializer.sources.base import Context, Source
from initializer.sources.objectstore import Page, pages


def create(url: Url, context: Context) -> Source:
    account, location = locate(url, "file", context)
    return FileSource(context, account, location, keep_prefix=context.profile.keeps_share_path)


class FileSource(AzureStore):
    """One file or directory in a share."""

    service = "file"
    noun = "share"
    # Without the first header, tokens are refused. Without the second, `a.` would be read as `a`.
    service_headers = MappingProxyType(
        {"x-ms-file-request-intent": "backup", "x-ms-allow-trailing-dot": "true"}
    )

    def __init__(
        self, context: Context, account: Account, location: AzureLocation, keep_prefix: bool
    ) -> None:
        """With `keep_prefix`, a directory's files keep their paths in the share, as they do with KServe."""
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
            for files, directories in map_in_parallel(self._contents, level, MAX_PARALLEL_REQUESTS):
                yield from self.with_etags(files)
                yield from (Entry(key, key, 0, None) for key in directories)
                below += directories
            level = below

    def children(self, prefix: str) -> list[str]:
        return self._page(prefix, "").names()

    def get_properties(self, key: str, selectors: Mapping[str, str], **client_options: Any) -> Any:
        snapshot = selectors.get("sharesnapshot")
        client_options |= {"token_intent": "backup", "allow_trailing_dot": True}
        return ShareFileClient(
            self.endpoint, self.container, key, snapshot, **client_options
        ).get_file_properties()

    def pin_of(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        return {}, {}  # Files has no If-Match, so `read_version` checks each response's ETag.

    def checksum(self, entry: Entry) -> Checksum | None:
        with self.read_version("HEAD", entry, {}) as response:
            return md5_property(response.headers.get("content-md5")) or self.checksum_on_demand(entry)

    def _contents(self, directory: str) -> tuple[list[Entry], list[str]]:
        """List one directory through all its pages, and return its files and its subdirectories."""
        settings = self.context.settings
        # This rejects `..` before it is put in a URL, and stops at a directory that nests without end.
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
