"""Holds our reader of Cloud Storage's JSON to the SDK's own, which reads the same replies from a server."""

import base64
import json
from collections.abc import Iterator

import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.errors import BadConfig
from initializer.core.types import Checksum
from initializer.sources.gcs.objects import Listing, checksum_in, page_of
from initializer.sources.objectstore import Page
from initializer.sources.rest import parsed
from tests.support.proxy import FaultProxy, Reply

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)


class Sdk:
    """Serves one document, and reports what the SDK reads in it."""

    def __init__(self) -> None:
        self._document = b""
        self.server = FaultProxy(lambda _: Reply(200, {"content-type": "application/json"}, self._document))
        options = {"api_endpoint": self.server.url}
        self._client = storage.Client("project", AnonymousCredentials(), client_options=options)

    def read(self, document: object) -> object:
        self._document = json.dumps(document).encode()
        listing = self._client.list_blobs("bucket", retry=None)
        page = next(listing.pages)
        blobs = [
            (
                blob.name,
                blob.size,
                str(blob.generation),
                base64.b64decode(blob.crc32c or blob.md5_hash or "") or None,
                blob.content_encoding == "gzip" and blob.size > 0,
                (moment := blob.time_created or blob.updated) and moment.timestamp(),
            )
            for blob in page
        ]
        return blobs, list(page.prefixes), listing.next_page_token or ""


@pytest.fixture(scope="module")
def sdk() -> Iterator[Sdk]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        made = Sdk()
        with made.server:
            yield made


def ours(document: object) -> Page:
    return page_of(parsed(Listing, document, "the listing", ""), inflate=True)


def encoded(size: int) -> st.SearchStrategy[str | None]:
    return st.none() | st.binary(min_size=size, max_size=size).map(
        lambda data: base64.b64encode(data).decode()
    )


NUMBER = st.integers(0, 2**63 - 1).flatmap(
    lambda number: st.sampled_from([number, str(number), f"0{number}"])
)
DATE = st.sampled_from(
    [None, "2024-01-02T03:04:05.678Z", "2024-01-02T03:04:06Z", "2024-01-02T03:04:05.123456Z"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
REQUIRED = {"name": st.text(min_size=1, max_size=8), "size": NUMBER, "generation": NUMBER}
OPTIONAL = {
    "crc32c": encoded(4),
    "md5Hash": encoded(16),
    "contentEncoding": st.sampled_from([None, "", "gzip", "identity"]),
    "timeCreated": DATE,
    "updated": DATE,
    "fromTheFuture": st.just({"name": ["no"]}),
}
OBJECT = st.fixed_dictionaries(REQUIRED, optional=OPTIONAL)
LISTING = st.fixed_dictionaries(
    {},
    optional={
        "kind": st.just("storage#objects"),
        "items": st.lists(OBJECT, max_size=3),
        "prefixes": st.lists(st.text(max_size=4), max_size=2),
        "nextPageToken": st.none() | st.text(max_size=4),
    },
)


@QUICK
@given(LISTING)
def test_a_listing_reads_as_it_does_in_the_sdk(sdk: Sdk, document: object) -> None:
    page = ours(document)

    entries = [
        (e.key, e.size, e.version, e.checksum and e.checksum.value, e.encoding == "gzip", e.modified)
        for e in page.entries
    ]
    assert (entries, page.directories, page.token) == sdk.read(document)


@settings(QUICK, max_examples=150)
@given(OBJECT, st.sampled_from([*REQUIRED, *OPTIONAL]), JSON)
def test_any_value_in_any_field_is_read_or_refused(item: dict, field: str, value: object) -> None:
    try:
        (entry,) = ours({"items": [item | {field: value}]}).entries
    except BadConfig:
        return
    assert entry.key
    assert 0 <= entry.size < 2**63


@QUICK
@given(st.binary(min_size=4, max_size=4), st.text(max_size=8).filter(lambda text: "crc32c" not in text))
def test_the_crc_is_found_among_other_hashes(crc: bytes, other: str) -> None:
    header = f"md5={'A' * 22}==,{other}, crc32c={base64.b64encode(crc).decode()}"

    assert checksum_in(header) == Checksum("crc32c", crc)
    assert checksum_in(other) is None
