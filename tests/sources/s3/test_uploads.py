"""What a source tells of an upload in flight: the store's clock, and unfinished multipart uploads."""

from collections.abc import Callable, Iterator
from email.utils import formatdate

import pytest

from initializer.core.environment import Environment
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.sources import open_source
from initializer.sources.base import Context, Source
from tests.support.command import clean_environment
from tests.support.minio import Bucket
from tests.support.proxy import ALWAYS, Fault, FaultProxy, Reply, Request, Reset, Rewrite, Status

Listed = Callable[[], Source]


@pytest.fixture
def listed(bucket: Bucket, proxy: FaultProxy) -> Iterator[Listed]:
    bucket.put({"m/a b+.bin": b"old", "m/config.json": b"{}"})
    env = Environment(clean_environment(bucket.env(proxy.url)))
    context = Context(env, Settings(), Retry(Settings()), "/nonexistent")

    def source() -> Source:
        opened = open_source(Url(bucket.uri("m")), context)
        opened.snapshot()
        return opened

    yield source
    context.retry.cancel()


def begin(bucket: Bucket, key: str) -> dict[str, str]:
    target = {"Bucket": bucket.name, "Key": key}
    return target | {"UploadId": bucket.minio.plain_client.create_multipart_upload(**target)["UploadId"]}


def is_upload_listing(request: Request) -> bool:
    return "uploads" in request.query


def test_uploads_below_the_directory_are_dated_by_their_newest_part(bucket: Bucket, listed: Listed) -> None:
    client, source = bucket.minio.plain_client, listed()
    overwrite, new, _ = (begin(bucket, key) for key in ("m/a b+.bin", "m/sub/new.bin", "m2/other.bin"))
    client.upload_part(**overwrite, PartNumber=1, Body=b"part")

    found = dict(source.unfinished_uploads(["m/a b+.bin"]))

    assert found.keys() == {"a b+.bin", "sub/new.bin"}
    assert found["a b+.bin"] == client.list_parts(**overwrite)["Parts"][0]["LastModified"].timestamp()
    for upload in (overwrite, new):
        client.abort_multipart_upload(**upload)
    assert source.unfinished_uploads(["m/a b+.bin"]) == []


def test_minio_tells_of_an_exact_key_where_it_does_not_list_the_bucket(
    bucket: Bucket, proxy: FaultProxy, listed: Listed
) -> None:
    source = listed()
    begin(bucket, "m/a b+.bin")
    proxy.add(Status(501), lambda r: is_upload_listing(r) and "prefix" not in r.query, times=ALWAYS)

    assert source.unfinished_uploads() == []
    assert [path for path, _ in source.unfinished_uploads(["m/a b+.bin"])] == ["a b+.bin"]


@pytest.mark.parametrize("may_list_parts", [True, False])
def test_another_buckets_upload_does_not_count(
    bucket: Bucket, proxy: FaultProxy, listed: Listed, may_list_parts: bool
) -> None:
    source, elsewhere = listed(), begin(bucket.minio.bucket(), "m/config.json")
    begin(bucket, "m/a b+.bin")
    proxy.add(Status(403), lambda request: "uploadId" in request.query and not may_list_parts, times=ALWAYS)

    assert [path for path, _ in source.unfinished_uploads(["m/a b+.bin", "m/config.json"])] == ["a b+.bin"]
    bucket.minio.plain_client.abort_multipart_upload(**elsewhere)


@pytest.mark.parametrize(
    ("fault", "asked_again"),
    [(Status(403), False), (Status(503), True), (Reset(), True), (Status(200), True)],
)
def test_a_store_that_does_not_tell_has_no_uploads(
    bucket: Bucket, proxy: FaultProxy, listed: Listed, fault: Fault, asked_again: bool
) -> None:
    source = listed()
    begin(bucket, "m/a b+.bin")
    proxy.add(fault, is_upload_listing, times=ALWAYS)

    assert source.unfinished_uploads(["m/a b+.bin"]) == []
    proxy.forget()
    assert source.unfinished_uploads(["m/a b+.bin"]) == []
    assert bool(proxy.seen()) == asked_again


def test_the_time_is_the_stores_own(proxy: FaultProxy, listed: Listed) -> None:
    def set_date(_: Request, reply: Reply) -> None:
        reply.headers.update(date=formatdate(10**9, usegmt=True), age="5000")

    proxy.add(Rewrite(set_date), times=ALWAYS)

    assert 5000 <= listed().now() - 10**9 < 6000
