"""The source for https://ACCOUNT.blob.core.windows.net/container/path."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from azure.storage.blob import BlobClient

from initializer.core.errors import Transient
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.status import error_for_response
from initializer.sources.azure.account import Account, AzureLocation, locate
from initializer.sources.azure.auth import SasToken
from initializer.sources.azure.service import AzureStore
from initializer.sources.base import Context, Source, read_small
from initializer.sources.credentials import Credential, CredentialRefused
from initializer.sources.objectstore import Page, pages
from initializer.sources.sdk_session import ReadResponse
from initializer.sources.store import Exists, Store

_COPY_SOURCE = "x-ms-copy-source"
# The last is for blocks that were dropped when another writer completed the same blob.
_CONDITION_CODES = ("BlobAlreadyExists", "ConditionNotMet", "TargetConditionNotMet", "InvalidBlockList")
_SAS_FIX = "make a SAS token with read, write and list permission (sp=rwl)."
_ROLE_FIX = "give it the role Storage Blob Data Contributor."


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

    def store(self) -> Store:
        from initializer.sources.azure.store import BlobStore

        if self.directory_key is None:
            raise self.not_a_directory()
        return BlobStore(self, self.context)

    def send_write(
        self, key: str, method: str, url: Url, headers: dict[str, str], body: bytes | None
    ) -> ReadResponse:
        """Send a request that the SDK has built to write a blob. Raise Exists if its condition fails."""

        def attempt(credential: Credential) -> ReadResponse:
            # An account key's signature covers the length.
            sent = headers | {"x-ms-version": self._api_version, "content-length": str(len(body or b""))}
            if isinstance(credential, SasToken) and (original := sent.get(_COPY_SOURCE)):
                sent[_COPY_SOURCE] = credential.authorize("GET", original, {}).reveal()
            response = self._chain.send(credential, method, url.reveal(), sent, body)
            if response.status < 300:
                return ReadResponse(response, response.read())
            code = response.headers.get("x-ms-error-code", "")
            if code in _CONDITION_CODES or (code == "BlobNotFound" and "if-match" in sent):
                response.close()
                raise Exists
            if code == "Md5Mismatch":
                response.close()
                raise Transient(f"{self.container}/{key} was damaged on its way to the store")
            try:
                self._raise_unless_absent(response, credential, key, listing=False)
            except CredentialRefused as refused:
                if code == "AuthorizationPermissionMismatch":
                    refused.error.fix = _SAS_FIX if isinstance(credential, SasToken) else _ROLE_FIX
                raise
            raise error_for_response(response, f"{self.container}/{key}", detail=code)

        return self._with_each_credential(attempt)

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
