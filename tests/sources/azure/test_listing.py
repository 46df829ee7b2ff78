"""Holds our reader of Azure's listings to the SDKs' own, which read the same replies from a server."""

from collections.abc import Iterator
from urllib.parse import quote
from xml.sax.saxutils import escape

import pytest
from azure.storage.blob import BlobPrefix, ContainerClient
from azure.storage.fileshare import ShareDirectoryClient
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.sources.azure.listing import Garbled, read_page
from tests.support.proxy import FaultProxy, Reply

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)
DATE = "Tue, 02 Jan 2024 03:04:05 GMT"
MD5 = "AAECAwQFBgcICQoLDA0ODw=="


class Sdks:
    """Serves one document, and reports what each SDK reads in it."""

    def __init__(self) -> None:
        self._document = b""
        self.server = FaultProxy(lambda _: Reply(200, {"content-type": "application/xml"}, self._document))
        options = {"retry_total": 0, "use_env_settings": False}
        self._blob = ContainerClient(f"{self.server.url}/account", "container", **options)
        self._file = ShareDirectoryClient(f"{self.server.url}/account", "share", "", None, "sig=1", **options)

    def blobs(self, document: bytes) -> object:
        self._document = document
        pages = self._blob.walk_blobs(include=["metadata"]).by_page()
        items = list(next(pages))
        blobs = [
            (
                *_described(item),
                bytes(item.content_settings.content_md5 or b"") or None,
                item.content_settings.content_encoding == "gzip" and item.size > 0,
            )
            for item in items
            if not isinstance(item, BlobPrefix)
        ]
        return (
            blobs,
            [item.name for item in items if isinstance(item, BlobPrefix)],
            pages.continuation_token or "",
        )

    def files(self, document: bytes) -> object:
        self._document = document
        pages = self._file.list_directories_and_files().by_page()
        items = list(next(pages))
        files = [(*_described(item), None, False) for item in items if not item.is_directory]
        return files, [f"{item.name}/" for item in items if item.is_directory], pages.continuation_token or ""


def _described(item: object) -> tuple[object, ...]:
    modified = item.last_modified and item.last_modified.timestamp()
    return item.name, item.size, (item.etag or "").strip('"') or None, modified


def ours(document: bytes, piece: int = 2**16) -> object:
    page = read_page((document[at : at + piece] for at in range(0, len(document), piece)), inflate=True)
    entries = [
        (e.key, e.size, e.version, e.modified, e.checksum and e.checksum.value, e.encoding == "gzip")
        for e in page.entries
    ]
    return entries, page.directories, page.token


@pytest.fixture(scope="module")
def sdks() -> Iterator[Sdks]:
    made = Sdks()
    with made.server:
        yield made


def optional(*choices: str) -> st.SearchStrategy[str]:
    return st.sampled_from(["", *choices])


def joined(*parts: st.SearchStrategy[str] | str) -> st.SearchStrategy[str]:
    return st.tuples(*(st.just(part) if isinstance(part, str) else part for part in parts)).map("".join)


def shuffled(*parts: st.SearchStrategy[str]) -> st.SearchStrategy[str]:
    return st.tuples(*parts).flatmap(st.permutations).map("".join)


TEXT = st.text("ab /%+&<>'\"é😀.\t", min_size=1, max_size=8)
NAME = st.one_of(
    TEXT.map(lambda name: f"<Name>{escape(name)}</Name>"),
    TEXT.map(lambda name: f'<Name Encoded="false">{escape(name)}</Name>'),
    TEXT.map(lambda name: f'<Name Encoded="true">{quote(name + chr(0xFFFF))}</Name>'),
    TEXT.map(lambda name: f"<Name><![CDATA[{name}]]>&#233;</Name>"),
)
COMMON = (
    st.integers(0, 2**50).map(lambda size: f"<Content-Length>{size}</Content-Length>"),
    optional("<Etag>0x8D1</Etag>", '<Etag>"0x8D2"</Etag>', "<Etag>&quot;0x8D3&quot;</Etag>", "<Etag/>"),
    optional(f"<Last-Modified>{DATE}</Last-Modified>"),
    optional("<FromTheFuture><Etag>no</Etag></FromTheFuture>", "<!-- a comment -->", "\n  "),
)
BLOB_PROPERTIES = shuffled(
    *COMMON,
    st.just("<BlobType>BlockBlob</BlobType>"),
    optional(f"<Content-MD5>{MD5}</Content-MD5>", "<Content-MD5/>"),
    optional("<Content-Encoding>gzip</Content-Encoding>", "<Content-Encoding/>"),
)
METADATA = optional(
    "<Metadata/>", "<Metadata><Name>no</Name><Blob>no</Blob><NextMarker>no</NextMarker></Metadata>"
)
BLOB = joined(
    "<Blob>", shuffled(NAME, joined("<Properties>", BLOB_PROPERTIES, "</Properties>"), METADATA), "</Blob>"
)
FILE = joined("<File>", shuffled(NAME, joined("<Properties>", shuffled(*COMMON), "</Properties>")), "</File>")


def listings(group: str, *items: st.SearchStrategy[str]) -> st.SearchStrategy[bytes]:
    body = joined(f"<{group}>", st.lists(st.one_of(items), max_size=4).map("".join), f"</{group}>")
    marker = optional("<NextMarker/>", "<NextMarker>2!a&amp;b=</NextMarker>")
    return joined(
        optional("\ufeff"),
        optional(
            *(f'<?xml version="1.0" encoding="{name}"?>' for name in ("utf-8", "ISO-8859-1", "unknown"))
        ),
        '<EnumerationResults ServiceEndpoint="https://host/">',
        shuffled(body, marker, optional("<Prefix>p</Prefix>", "<Marker>no</Marker>")),
        "</EnumerationResults>",
    ).map(str.encode)


BLOB_LISTINGS = listings("Blobs", BLOB, joined("<BlobPrefix>", NAME, "</BlobPrefix>"))
FILE_LISTINGS = listings("Entries", FILE, joined("<Directory>", NAME, "<Properties/></Directory>"))


@QUICK
@given(BLOB_LISTINGS, st.integers(1, 99))
def test_a_blob_listing_reads_as_it_does_in_the_sdk(sdks: Sdks, document: bytes, piece: int) -> None:
    assert ours(document, piece) == sdks.blobs(document)


@QUICK
@given(FILE_LISTINGS, st.integers(1, 99))
def test_a_share_listing_reads_as_it_does_in_the_sdk(sdks: Sdks, document: bytes, piece: int) -> None:
    assert ours(document, piece) == sdks.files(document)


@QUICK
@given(BLOB_LISTINGS, st.data())
def test_a_listing_that_is_cut_short_is_never_accepted(document: bytes, data: st.DataObject) -> None:
    with pytest.raises(Garbled):
        read_page([document[: data.draw(st.integers(0, len(document) - 1))]])


@settings(QUICK, max_examples=150)
@given(BLOB_LISTINGS, st.integers(0), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_listing_is_a_page_or_garbled(document: bytes, at: int, cut: int, added: bytes) -> None:
    at %= len(document)
    try:
        page = read_page([document[:at] + added + document[at + cut :]])
    except Garbled:
        return
    assert all(entry.key and 0 <= entry.size < 2**63 for entry in page.entries)


def one_blob(size: str = "1", more: str = "") -> str:
    properties = f"<Properties><Content-Length>{size}</Content-Length><Etag>e</Etag>{more}</Properties>"
    return f"<EnumerationResults><Blobs><Blob><Name>a</Name>{properties}</Blob></Blobs></EnumerationResults>"


@pytest.mark.parametrize(
    "document",
    [
        pytest.param(one_blob("9" * 5000), id="huge-size"),
        pytest.param(one_blob("-1"), id="negative-size"),
        pytest.param(one_blob(""), id="no-size"),
        pytest.param(one_blob(more="<a>" * 2000 + "</a>" * 2000), id="deep"),
        pytest.param(one_blob(more=f"<a>{'x' * 2**17}</a>"), id="long-value"),
        pytest.param('<!DOCTYPE a [<!ENTITY b "1">]>' + one_blob("&b;"), id="entities"),
        pytest.param(one_blob().replace("<Name>a</Name>", ""), id="no-name"),
        pytest.param("<html><Blobs/></html>", id="another-document"),
    ],
)
def test_what_azure_would_never_send_is_garbled(document: str) -> None:
    with pytest.raises(Garbled):
        read_page([document.encode()])


@pytest.mark.parametrize(
    "document",
    [
        pytest.param(one_blob().replace("Results>", 'Results xmlns="urn:azure">', 1), id="namespace"),
        pytest.param(
            one_blob(more=f"<Last-Modified>1 Jan {'9' * 30} 0:0 GMT</Last-Modified>"), id="huge-date"
        ),
        pytest.param(one_blob(more="<Content-MD5>é</Content-MD5>"), id="odd-md5"),
        pytest.param(one_blob(" 1\n"), id="spaces"),
    ],
)
def test_a_harmless_oddity_is_passed_over(document: str) -> None:
    assert ours(document.encode()) == ([("a", 1, "e", None, None, False)], [], "")
