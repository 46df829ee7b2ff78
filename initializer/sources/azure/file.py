"""https://ACCOUNT.file.core.windows.net/share/path."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from initializer.core.paths import clean_path
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.net.response import Response
from initializer.sources.azure.account import Account, Location, locate
from initializer.sources.azure.service import (
    AzureStore,
    error_code,
    etag_of,
    listed_etag,
    listed_name,
    md5_checksum,
)
from initializer.sources.base import Context, Source
from initializer.sources.paging import Page, pages

_FOLDERS_AT_ONCE = 8
_ABSENT = ("ResourceNotFound", "ParentNotFound", "ResourceTypeMismatch")


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    account, location = locate(uri, "file", context)
    return FileSource(context, account, location, keep_prefix=context.profile.keeps_share_path)


class FileSource(AzureStore):
    noun = "share"
    reader_role = "Storage File Data Privileged Reader"
    # Tokens are refused without the intent. Without the other, `a.` would be read as `a`.
    service_headers = MappingProxyType(
        {"x-ms-file-request-intent": "backup", "x-ms-allow-trailing-dot": "true"}
    )

    def __init__(self, context: Context, account: Account, location: Location, keep_prefix: bool) -> None:
        """With `keep_prefix`, a folder's files land at their paths in the share, as KServe puts them."""
        super().__init__(context, account, location)
        self._keep_prefix = keep_prefix

    def snapshot(self) -> Snapshot:
        found = super().snapshot()
        if found.single or not self._keep_prefix:
            return found
        prefix = found.entries[0].key.removesuffix(found.entries[0].path)
        entries = tuple(entry.at(entry.key) for entry in found.entries)
        return replace(found, entries=entries, folders=tuple(prefix + folder for folder in found.folders))

    def stat(self, key: str) -> Entry | None:
        if "" in key.split("/"):
            return None
        with self.request("HEAD", key, {}) as response:
            if response.status == 404 or error_code(response) in _ABSENT:
                return None
            if response.status != 200:
                raise self.failure(response, key)
            if response.length is None or not etag_of(response):
                raise self.garbled()
            return Entry(key, key, response.length, etag_of(response))

    def walk(self, prefix: str) -> Iterator[Entry]:
        # The service lists one folder at a time, and has no empty names.
        level = [] if "//" in f"/{prefix}" else [prefix]
        with ThreadPoolExecutor(_FOLDERS_AT_ONCE) as pool:
            while level:
                below: list[str] = []
                for folder in pool.map(self._pages, level):
                    for page in folder:
                        yield from page.entries
                        yield from (Entry(key, key, 0, None) for key in page.folders)
                        below += page.folders
                level = below

    def children(self, prefix: str) -> list[str]:
        return self._page(prefix, "").names()

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        # Files has no If-Match, so the pin is the ETag that each reply must carry.
        response = self.read_range(entry, start, end, {}, {})
        if response.status == 200:
            response.checksum = md5_checksum(response.headers.get("content-md5"))
        return response

    def checksum(self, entry: Entry, *, thorough: bool = False) -> Checksum | None:
        with self.read_version("HEAD", entry, {}, {}) as response:
            return md5_checksum(response.headers.get("content-md5"))

    def probe(self, entry: Entry) -> None:
        self.checksum(entry)

    def _pages(self, folder: str) -> list[Page]:
        # Refuses `..` before it is put in a URL, and ends a descent that has no bottom.
        clean_path(folder, self.context.settings.max_depth)
        return list(pages(self.context.retry, partial(self._page, folder), self.uri))

    def _page(self, folder: str, marker: str) -> Page:
        query = {"restype": "directory", "comp": "list", "include": "Etag", "marker": marker}
        response = self.request("GET", folder.rstrip("/"), query, {"x-ms-file-extended-info": "true"})
        if error_code(response) in _ABSENT:
            response.error_text()
            return Page([], [], "")
        entries, folders, following = [], [], ""
        for item in self.listed(response, "File", "Directory", "NextMarker"):
            key = folder + listed_name(item)
            if item.tag == "NextMarker":
                following = item.text or ""
            elif key == folder:
                raise self.garbled()
            elif item.tag == "Directory":
                folders.append(f"{key}/")
            elif etag := listed_etag(item):
                entries.append(Entry(key, key, self.listed_size(item), etag))
            elif entry := self.stat(key):
                entries.append(entry)
        return Page(entries, folders, following)
