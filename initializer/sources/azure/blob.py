"""Reads https://ACCOUNT.blob.core.windows.net/container/path."""

from collections.abc import Iterator
from functools import partial

from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.sources.azure.account import Account, Location, locate
from initializer.sources.azure.service import AzureStore
from initializer.sources.base import Context, Source
from initializer.sources.paging import Page, pages


def create(url: Url, context: Context) -> Source:
    return BlobSource(context, *locate(url, "blob", context))


class BlobSource(AzureStore):
    service = "blob"
    noun = "container"

    def __init__(self, context: Context, account: Account, location: Location, inflate: bool = True) -> None:
        super().__init__(context, account, location)
        self.inflate = inflate

    def walk(self, prefix: str) -> Iterator[Entry]:
        # A snapshot or a version belongs to one blob, and the current folder is not what was asked for.
        if not self.selectors:
            for page in pages(self.context.retry, partial(self._page, prefix, ""), self.uri):
                yield from self.versioned(page.entries)

    def children(self, prefix: str) -> list[str]:
        return [] if self.selectors else self._page(prefix, "/", "").names()

    def pin_of(self, entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
        if entry.version_id:
            return {"versionid": entry.version_id}, {}
        return {}, {"if-match": f'"{entry.version}"'}

    def _page(self, prefix: str, delimiter: str, marker: str) -> Page:
        query = {"prefix": prefix, "delimiter": delimiter, "marker": marker}
        return self.list_page("", {"restype": "container", "include": "metadata", **query})
