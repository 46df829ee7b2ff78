"""Our listing parser gives what the SDK's gives, on odd replies too, and no reply crashes it."""

import contextlib
from pathlib import Path
from urllib.parse import parse_qsl, quote_plus
from xml.sax.saxutils import escape

import botocore.session
import pytest
from botocore.handlers import decode_list_object_v2
from botocore.parsers import RestXMLParser
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.sources.s3.checksums import readings
from initializer.sources.s3.listing import parse_page, seconds_of
from tests.support.command import IMPATIENT, Exit, tree
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.quick import quick
from tests.support.stand_ins import AnyKeyS3, odd_env, s3_error

SHAPE = botocore.session.Session().get_service_model("s3").operation_model("ListObjectsV2").output_shape
NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
KEYS = st.text("ab/ +%&<>\"'é\n\t]", min_size=1, max_size=8)
DATES = ["2025-01-02T03:04:05.678Z", "2025-01-02T03:04:05Z", "2025-01-02T05:04:05.1234567+02:00"]
DATES += ["Thu, 02 Jan 2025 03:04:05 GMT"]
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@st.composite
def listings(draw: st.DrawFn) -> bytes:
    prefix, encoded = draw(st.sampled_from(["", "", "ns2:"])), draw(st.booleans())
    gap = draw(st.sampled_from(["", "\n  ", "<!-- note -->"]))

    def tag(name: str, *children: str) -> str:
        return f"<{prefix}{name}>{''.join(children)}</{prefix}{name}>"

    def key(name: str) -> str:
        text = draw(KEYS)
        plain = draw(
            st.sampled_from([escape(text), "".join(f"&#{ord(c)};" for c in text), f"<![CDATA[{text} ]]>"])
        )
        return tag(name, quote_plus(text, "/") if encoded else plain)

    def some(*fields: str) -> list[str]:
        return [field + gap for field in fields if draw(st.integers(0, 5))]

    def contents() -> str:
        size = tag("Size", draw(st.sampled_from(["0", "12", " 7\n", "+3", "5497558138880"])))
        etag = tag("ETag", draw(st.sampled_from(['"abc"', "&quot;abc-2&quot;", "abc", "&#34;abc&#34;"])))
        extras = tag("Owner", tag("ID", "1"), tag("Key", "inner")), tag("Unknown", tag("Size", "9"))
        fields = [key("Key"), *some(size, etag, tag("LastModified", draw(st.sampled_from(DATES))), *extras)]
        return tag("Contents", *draw(st.permutations(fields)))

    more = draw(st.booleans())
    children = [
        tag("IsTruncated", str(more).lower()),
        *([tag("NextContinuationToken", "a+/=&amp; b")] * more),
    ]
    children += [tag("EncodingType", "url")] * encoded + some(
        tag("Name", "b"), tag("Prefix"), tag("KeyCount", "9")
    )
    children += [contents() for _ in range(draw(st.integers(0, 3)))]
    children += [tag("CommonPrefixes", key("Prefix")) for _ in range(draw(st.integers(0, 2)))]
    root = prefix + draw(st.sampled_from(["ListBucketResult", "ListObjectsV2Response"]))
    xmlns = f' xmlns:ns2="{NAMESPACE}"' if prefix else draw(st.sampled_from(["", f" xmlns='{NAMESPACE}'"]))
    declarations = [
        f'<?xml version="1.0" encoding="{name}"?>\n' for name in ("UTF-8", "ISO-8859-1", "klingon")
    ]
    head = draw(st.sampled_from(["", "\ufeff", f"<!--{'x' * 2000}-->", *declarations]))
    return f"{head}<{root}{xmlns}>{gap.join(draw(st.permutations(children)))}</{root}>".encode()


@seeded
@given(listings())
def test_a_page_is_read_as_the_sdk_reads_it(document: bytes) -> None:
    theirs = RestXMLParser().parse({"status_code": 200, "headers": {}, "body": document}, SHAPE)
    decode_list_object_v2(theirs, {"encoding_type_auto_set": True})

    page = parse_page(document)

    assert [(entry.key, entry.size, entry.version, entry.modified) for entry in page.entries] == [
        (
            item["Key"],
            item.get("Size"),
            item.get("ETag", "").strip('"') or None,
            int(item["LastModified"].timestamp()) if "LastModified" in item else None,
        )
        for item in theirs.get("Contents", [])
    ]
    assert page.directories == [item["Prefix"] for item in theirs.get("CommonPrefixes", [])]
    assert dict(parse_qsl(page.token)).get("continuation-token") == theirs.get("NextContinuationToken")


@seeded
@given(listings(), st.integers(0, 400), st.integers(0, 30), st.binary(max_size=4) | st.just(b"9" * 5000))
def test_a_damaged_page_is_read_or_refused(document: bytes, start: int, length: int, patch: bytes) -> None:
    with contextlib.suppress(ValueError):
        page = parse_page(document[:start] + patch + document[start + length :])

        assert all(entry.size is None or 0 <= entry.size < 2**63 for entry in page.entries)


@seeded
@given(
    st.text("0123456789-+:TZ. ,GMJan²", max_size=30) | st.just("Thu, 02 Jan " + "9" * 30 + " 03:04:05 GMT")
)
def test_any_date_is_whole_seconds_or_unknown(text: str) -> None:
    assert (seconds_of(text) or 0) % 1 == 0


@seeded
@given(st.from_regex(r"(AAAAAA==|é|[A=]*)(-[0-9²]{0,9})?", fullmatch=True), st.text('0a-"W/²', max_size=40))
def test_any_checksum_header_is_used_or_ignored(checksum: str, etag: str) -> None:
    for reading in readings({"x-amz-checksum-crc32": checksum, "etag": etag}):
        assert len(reading.value) == {"crc32": 4, "md5": 16}[reading.algorithm]
        assert 0 <= reading.parts < 100_000


def page(*fields: str) -> bytes:
    return f"<ListBucketResult>{''.join(fields)}</ListBucketResult>".encode()


@pytest.mark.parametrize(
    ("body", "code", "phrase"),
    [
        (b"<!DOCTYPE html><html><p>MinIO Console", Exit.BAD_CONFIG, "does not answer as S3"),
        (b'{"status": "ok"}', Exit.BAD_CONFIG, "does not answer as S3"),
        (b"<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>", Exit.BAD_CONFIG, "does not answer"),
        (b"<Error><Code>InternalError</Code></Error>", Exit.UNAVAILABLE, "it is an error"),
        (b"<ListBucketResult><Contents>", Exit.UNAVAILABLE, "well-formed"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><ListBucketResult/>', Exit.UNAVAILABLE, "entities"),
        (page("<IsTruncated>true</IsTruncated>"), Exit.UNAVAILABLE, "repeats a page"),
        (page(f"<Contents><Key>m/a</Key><Size>{'9' * 18}</Size></Contents>"), Exit.NO_SPACE, "Fix:"),
    ],
    ids=[
        "a-console",
        "json",
        "other-xml",
        "an-error",
        "cut-short",
        "entities",
        "no-next-page",
        "a-huge-size",
    ],
)
def test_a_listing_that_is_none_fails_clearly(dest: Path, body: bytes, code: Exit, phrase: str) -> None:
    with FaultProxy(AnyKeyS3({"m/a": b"1"})) as server:
        server.add(Status(200, body=body), lambda request: "prefix" in request.query, times=ALWAYS)

        quick("s3://odd/m/", dest, odd_env(server.url) | IMPATIENT).fails(code, phrase)


def test_a_store_with_only_the_first_listing_api_is_paged(dest: Path) -> None:
    objects = {"m/a": b"1", "m/b +c": b"2", "m/d": b"3"}
    with FaultProxy(AnyKeyS3(objects, page_size=1)) as server:
        refusal = server.add(s3_error(501, "NotImplemented"), lambda r: "list-type" in r.query, times=ALWAYS)

        quick("s3://odd/m", dest, odd_env(server.url)).ok()

    assert tree(dest) == {"a": b"1", "b +c": b"2", "d": b"3"}
    assert refusal.hits == 1
