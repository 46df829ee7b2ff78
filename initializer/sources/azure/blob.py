"""The source for https://ACCOUNT.blob.core.windows.net/container/path."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from azure.storage.blob import BlobClient

from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.azure.account import Account, AzureLocation, locate
from initializer.sources.azure.service import AzureStore
from initializer.sources.base import Context, Source, read_small
from initializer.sources.objectstore import Page, pages


def create(url: Url, context: Context) -> Source:
    return BlobSource(context, *locate(url, "blob", context))


class BlobSource(AzureStore):
    """One blob or directory in a container."""

    service = "blob"
    noun = "container"

    def __init__(
        self, context: Context, account: Account, location: AzureLocation, inflate: bool = True
    ) -> None:
        super().__init__(context, account, location)
        self.inflate = inflate
        self.pinned = next(iter(self.selectors.values()), "")

    def snapshot(self) -> Snapshot:
        return self.pinned_snapshot(self.spellings()) if self.pinned else super().snapshot()

    @property
    def directory_key(self) -> str | None:
        return None if self.pinned else self.key_as_directory()

    def read_key(self, key: str, max_bytes: int) -> bytes | None:
        response = self.request("GET", key, {}, {})
        return read_small(response, max_bytes) if response else None

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in pages(self.context.retry, partial(self._page, prefix, ""), self.uri):
            yield from self.with_etags(page.entries)

    def children(self, prefix: str) -> list[str]:
        return self._page(prefix, "/", "").names()

    def get_properties(self, key: str, selectors: Mapping[str, str], **client_options: Any) -> Any:
        client = BlobClient(self.endpoint, self.container, key, selectors.get("snapshot"), **client_options)
        return client.get_blob_properties(version_id=selectors.get("versionid"))

    def pin_of(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        if entry.version_id:
            return {"versionid": entry.version_id}, {}
        return {}, {"if-match": f'"{entry.version}"'} if entry.version else {}

    def _page(self, prefix: str, delimiter: str, marker: str) -> Page:
        query = {"prefix": prefix, "delimiter": delimiter, "marker": marker, **self.version_query("")}
        return self.list_page("", {"restype": "container", "include": "metadata", **query})
