"""https://ACCOUNT.blob.core.windows.net/container/path.

azure-storage-blob describes a blob. Listings are read here, as its reader takes six times the CPU,
and 40 MiB for a page.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

from azure.core.exceptions import AzureError, ResourceNotFoundError
from azure.storage.blob import BlobClient

from initializer.core.errors import BadConfig
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.net.response import Response
from initializer.sources.azure.account import Account, Location, locate
from initializer.sources.azure.service import API_VERSION, AzureStore, listed_etag, listed_name, md5_checksum
from initializer.sources.base import Context, Source
from initializer.sources.paging import Page, pages
from initializer.sources.sdk_session import SdkSession


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    return BlobSource(context, *locate(uri, "blob", context))


class BlobSource(AzureStore):
    noun = "container"
    reader_role = "Storage Blob Data Reader"

    def __init__(self, context: Context, account: Account, location: Location, inflate: bool = True) -> None:
        """`inflate` says whether a blob stored with `Content-Encoding: gzip` lands inflated."""
        super().__init__(context, account, location)
        self._inflate = inflate

    def stat(self, key: str) -> Entry | None:
        def send(method: str, url: str, headers: dict[str, str], _: bytes | None) -> Response:
            response = self.send(method, url, headers, key)
            if response.status not in (200, 404):
                raise self.failure(response, key)
            return response

        # It has no credentials: `send` adds them, so that a refused identity can give way to the next.
        options: dict[str, Any] = {"session": SdkSession(send), "retry_total": 0, "api_version": API_VERSION}
        try:
            client = BlobClient(
                self.account.endpoint, self.container, key, self.selectors.get("snapshot"), **options
            )
            blob = client.get_blob_properties(version_id=self.selectors.get("versionid"))
        except ResourceNotFoundError:
            return None
        except UnicodeError:
            raise BadConfig(f"{self.uri} is not UTF-8", "correct the URI.") from None
        except (AzureError, ValueError):
            raise self.garbled() from None
        if blob.size is None or not blob.etag:
            raise self.garbled()
        if not blob.size and _marks_folder((blob.metadata or {}).items()):
            return None
        md5 = b64encode(blob.content_settings.content_md5 or b"").decode()
        return self._entry(key, blob.size, blob.etag.strip('"'), md5, blob.content_settings.content_encoding)

    def walk(self, prefix: str) -> Iterator[Entry]:
        # A snapshot or a version belongs to one blob, and the current folder is not what was asked for.
        if not self.selectors:
            for page in pages(self.context.retry, partial(self._page, prefix, ""), self.uri):
                yield from page.entries

    def children(self, prefix: str) -> list[str]:
        return [] if self.selectors else self._page(prefix, "/", "").names()

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        response = self.read_range(entry, start, end, *_pin(entry))
        response.version_id = response.headers.get("x-ms-version-id")
        return response

    def probe(self, entry: Entry) -> None:
        self.read_version("HEAD", entry, *_pin(entry)).close()

    def _page(self, prefix: str, delimiter: str, marker: str) -> Page:
        query = {"restype": "container", "comp": "list", "include": "metadata"}
        response = self.request(
            "GET", "", query | {"prefix": prefix, "delimiter": delimiter, "marker": marker}
        )
        entries, folders, following = [], [], ""
        for item in self.listed(response, "Blob", "BlobPrefix", "NextMarker"):
            if item.tag == "NextMarker":
                following = item.text or ""
            elif item.tag == "Blob":
                entries.append(self._listed_entry(item))
            else:
                folders.append(listed_name(item))
        return Page(entries, folders, following)

    def _listed_entry(self, item: Element) -> Entry:
        key, size, etag = listed_name(item), self.listed_size(item), listed_etag(item)
        metadata = ((field.tag, field.text or "") for field in item.iterfind("Metadata/*"))
        if not size and (_marks_folder(metadata) or item.findtext("Properties/ResourceType") == "directory"):
            return Entry(key, key.rstrip("/") + "/", 0, etag)
        if not etag:
            raise self.garbled()
        md5, encoding = item.findtext("Properties/Content-MD5"), item.findtext("Properties/Content-Encoding")
        return self._entry(key, size, etag, md5, encoding)

    def _entry(self, key: str, size: int, etag: str, md5: str | None, encoding: str | None) -> Entry:
        inflate = self._inflate and size > 0 and (encoding or "").lower() == "gzip"
        return Entry(key, key, size, etag, md5_checksum(md5), encoding="gzip" if inflate else "plain")


def _pin(entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
    """The query and the headers that ask for exactly this version."""
    if entry.version_id:
        return {"versionid": entry.version_id}, {}
    return {}, {"if-match": f'"{entry.version}"'}


def _marks_folder(metadata: Iterable[tuple[str, str]]) -> bool:
    """As an account with a hierarchical namespace does, and Hadoop and blobfuse too."""
    return any((name.lower(), value.lower()) == ("hdi_isfolder", "true") for name, value in metadata)
