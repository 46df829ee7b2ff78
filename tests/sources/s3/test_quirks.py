"""Stores, caches and CDNs that answer otherwise than Amazon does, played by a proxy before MinIO."""

import functools
import gzip
import time
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest_files, tree
from tests.support.minio import Bucket, is_download, is_listing
from tests.support.proxy import ALWAYS, Call, FaultProxy, Flip, Reply, Request, Rewrite
from tests.support.quick import quick
from tests.support.samples import MIB, digests, noise
from tests.support.stand_ins import odd_env, s3_error

PARTS = [noise(5 * MIB), noise(6 * MIB), noise(5 * MIB), b"last"]
LARGE = {"w.bin": b"".join(PARTS)}
TEXT = b"vocabulary " * 100


def is_head(request: Request) -> bool:
    return request.method == "HEAD"


@pytest.mark.parametrize("status", [403, 405])
@pytest.mark.parametrize("content", [b"", b"small", LARGE["w.bin"]], ids=["empty", "small", "large"])
def test_an_object_is_fetched_where_head_is_refused(
    bucket: Bucket, proxy: FaultProxy, dest: Path, status: int, content: bytes
) -> None:
    bucket.put({"a.dat": content})
    refusal = proxy.add(s3_error(status, "SignatureDoesNotMatch"), is_head, times=ALWAYS)

    quick(bucket.uri("a.dat"), dest, bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests({"a.dat": content})
    assert manifest_files(dest)["a.dat"]["verified_by"] == "crc32"
    assert refusal.hits == 1


def test_a_cache_may_drop_the_conditional_headers(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put({"m/a": b"1"})
    proxy.add(Call(lambda request: request.headers.pop("if-match", None)), times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert tree(dest) == {"a": b"1"}


def test_a_late_request_is_signed_again_and_a_wrong_clock_is_named(
    bucket: Bucket, proxy: FaultProxy, tmp_path: Path
) -> None:
    bucket.put({"m/a": b"1"})
    once = proxy.add(s3_error(403, "RequestTimeTooSkewed"), is_download)
    quick(bucket.uri("m"), tmp_path / "late", bucket.env(proxy.url)).ok()

    proxy.add(s3_error(403, "RequestTimeTooSkewed"), times=ALWAYS)
    quick(bucket.uri("m"), tmp_path / "wrong", bucket.env(proxy.url)).fails(Exit.DENIED, "clock")

    assert (once.hits, tree(tmp_path / "late")) == (1, {"a": b"1"})


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "RequestTimeout"), (400, "Throttling"), (403, "RequestThrottled"), (409, "SlowDown")],
)
def test_what_the_sdk_retries_is_retried(
    bucket: Bucket, proxy: FaultProxy, dest: Path, status: int, code: str
) -> None:
    bucket.put({"m/a": b"1"})
    rules = [proxy.add(s3_error(status, code), when) for when in (is_listing, is_download)]

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert ([rule.hits for rule in rules], tree(dest)) == ([1, 1], {"a": b"1"})


def test_a_part_may_have_an_etag_of_its_own(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    def as_ceph(request: Request, reply: Reply) -> None:
        reply.status = 412 if "if-match" in request.headers else reply.status
        reply.headers["etag"] = f'"{"0" * 32}"'

    bucket.put_parts("m/w.bin", PARTS, "CRC32")
    proxy.add(Rewrite(as_ceph), lambda request: "partNumber" in request.query, times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests(LARGE)
    assert manifest_files(dest)["w.bin"]["verified_by"] == "crc32-multipart"


def unmarked(_: Request, reply: Reply) -> None:
    if checksum := reply.headers.get("x-amz-checksum-crc32"):
        reply.headers["x-amz-checksum-crc32"] = checksum.partition("-")[0]


@pytest.mark.parametrize(("tells_parts", "label"), [(True, "crc32-multipart"), (False, "size-only")])
def test_a_composite_checksum_need_not_be_marked(
    bucket: Bucket, proxy: FaultProxy, dest: Path, tells_parts: bool, label: str
) -> None:
    bucket.put_parts("m/w.bin", PARTS, "CRC32")
    proxy.add(Rewrite(unmarked), is_head, times=ALWAYS)
    if not tells_parts:
        proxy.add(
            s3_error(501, "NotImplemented"),
            lambda r: {"partNumber", "attributes"} & r.query.keys(),
            times=ALWAYS,
        )

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests(LARGE)
    assert manifest_files(dest)["w.bin"]["verified_by"] == label


def test_the_attributes_settle_an_etag_that_is_no_md5(
    bucket: Bucket, proxy: FaultProxy, tmp_path: Path
) -> None:
    def without_checksums(_: Request, reply: Reply) -> None:
        reply.headers.pop("x-amz-checksum-crc32", None)
        reply.headers.pop("x-amz-server-side-encryption", None)

    bucket.put({"m/a": TEXT}, ServerSideEncryption="aws:kms", SSEKMSKeyId="test-key")
    proxy.add(Rewrite(without_checksums), times=ALWAYS)
    quick(bucket.uri("m"), tmp_path / "whole", bucket.env(proxy.url)).ok()

    proxy.add(Flip(at=5), is_download, times=ALWAYS)
    quick(bucket.uri("m"), tmp_path / "damaged", bucket.env(proxy.url)).fails(Exit.CORRUPT)

    assert manifest_files(tmp_path / "whole")["a"]["verified_by"] == "crc32"


def test_a_new_date_under_the_same_etag_is_a_new_object(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    def same_etag_and_date(year: str) -> Rewrite:
        def edit(_: Request, reply: Reply) -> None:
            reply.headers |= {"etag": '"stuck"', "last-modified": f"Thu, 02 Jan {year} 03:04:05 GMT"}

        return Rewrite(edit)

    proxy.add(Call(lambda request: request.headers.pop("if-match", None)), times=ALWAYS)
    for year, content in (("2025", b"old"), ("2026", b"new")):
        bucket.put({"a": content})
        proxy.add(same_etag_and_date(year), times=ALWAYS)

        quick(bucket.uri("a"), dest, bucket.env(proxy.url)).ok()

        assert tree(dest) == {"a": content}


def test_an_overwrite_within_the_second_is_seen_under_a_fixed_etag(dest: Path) -> None:
    first_request = functools.cache(time.monotonic)

    def gateway(request: Request) -> Reply:
        date, content = "Thu, 02 Jan 2025 03:04:05 GMT", b"old"
        if time.monotonic() > first_request() + 0.9:
            content = b"new"
        return Reply(200, {"etag": f'"{"0" * 32}-1"', "last-modified": date, "date": date}, content)

    with FaultProxy(gateway) as server:
        quick("s3://odd/a", dest, odd_env(server.url)).ok()

    assert tree(dest) == {"a": b"new"}


@pytest.mark.parametrize("path", ["m", "m/vocab.txt"])
@pytest.mark.parametrize(("negotiates", "label"), [(True, "crc32"), (False, "none")])
def test_an_object_that_a_cdn_inflates_lands_inflated(
    bucket: Bucket, proxy: FaultProxy, dest: Path, path: str, negotiates: bool, label: str
) -> None:
    def inflate(request: Request, reply: Reply) -> None:
        passes = negotiates and "gzip" in request.headers.get("accept-encoding", "")
        if reply.headers.get("content-encoding") == "gzip" and not passes:
            del reply.headers["content-encoding"]
            reply.headers.pop("content-range", None)
            reply.status, reply.body, reply.headers["etag"] = 200, TEXT, f"W/{reply.headers['etag']}"

    bucket.put({"m/vocab.txt": gzip.compress(TEXT)}, ContentEncoding="gzip")
    bucket.put({"m/plain": b"1"})
    proxy.add(Rewrite(inflate), times=ALWAYS)

    for _ in ("first run", "rerun"):
        quick(bucket.uri(path), dest, bucket.env(proxy.url)).ok()

        assert tree(dest) == {"vocab.txt": TEXT} | ({"plain": b"1"} if path == "m" else {})
        assert manifest_files(dest)["vocab.txt"]["verified_by"] == label


@pytest.mark.parametrize("path", ["m", "m/a"])
def test_a_weak_etag_on_unchanged_bytes_loses_no_check(
    bucket: Bucket, proxy: FaultProxy, dest: Path, path: str
) -> None:
    def weaken(request: Request, reply: Reply) -> None:
        if "etag" in reply.headers:
            reply.headers["etag"] = f"W/{reply.headers['etag']}"
            reply.status = 412 if "if-match" in request.headers else reply.status

    bucket.put({"m/a": TEXT})
    proxy.add(Rewrite(weaken), times=ALWAYS)

    quick(bucket.uri(path), dest, bucket.env(proxy.url)).ok()

    assert (tree(dest), manifest_files(dest)["a"]["verified_by"]) == ({"a": TEXT}, "crc32")
