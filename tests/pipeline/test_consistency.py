"""Never a mix of two versions, and never a short listing taken for the model."""

import itertools
import re
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest, published, run, tree
from tests.support.minio import Bucket, is_download, is_listing
from tests.support.proxy import ALWAYS, Call, Cut, FaultProxy, Reply, Request, Rewrite
from tests.support.samples import MIB, digests, noise

MODEL = {"a.bin": b"first", "b.bin": b"second", "c.bin": b"third"}


def test_every_read_is_pinned_and_the_listing_is_taken_again(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put({"small.bin": b"1", "large.bin": noise(20 * MIB)}, "m")

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    downloads = proxy.seen(is_download)
    assert len(downloads) >= 2
    assert [request.target for request in downloads if "if-match" not in request.headers] == []
    assert proxy.seen(is_listing)[-1].time > downloads[-1].time


def test_a_change_before_the_second_listing_refetches_only_what_changed(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put(MODEL, "m")

    def change(_: Request) -> None:
        bucket.put({"b.bin": b"SECOND", "d.bin": b"added"}, "m")
        bucket.delete("m/c.bin")

    proxy.add(Call(change), lambda request: is_listing(request) and proxy.seen(is_download))

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert tree(dest) == {"a.bin": b"first", "b.bin": b"SECOND", "d.bin": b"added"}
    assert len(proxy.seen(lambda request: is_download(request) and request.path.endswith("a.bin"))) == 1


def test_a_file_deleted_after_the_listing_is_left_out(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(MODEL, "m")
    proxy.add(Call(lambda _: bucket.delete("m/c.bin")), lambda request: request.path.endswith("c.bin"))

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert tree(dest) == {"a.bin": b"first", "b.bin": b"second"}


@pytest.mark.parametrize("honours_pins", [True, False])
def test_an_object_overwritten_between_two_ranges_is_not_torn(
    bucket: Bucket, proxy: FaultProxy, dest: Path, honours_pins: bool
) -> None:
    new = {"a.bin": noise(20 * MIB, "new")}
    bucket.put({"a.bin": noise(20 * MIB, "old")}, "m")
    proxy.add(Cut(at=MIB), is_download)
    change = proxy.add(Call(lambda _: bucket.put(new, "m")), lambda r: is_download(r) and r.offset > 0)
    if not honours_pins:
        proxy.add(Call(drop_the_pin), is_download, times=ALWAYS)
        bucket.make_public()

    env = bucket.env(proxy.url) | {"awsAnonymousCredential": not honours_pins, "STORAGE_CONNECTIONS": 1}
    run(bucket.uri("m/a.bin"), dest, env=env).ok()

    assert change.hits == 1
    assert digests(tree(dest)) == digests(new)


def drop_the_pin(request: Request) -> None:
    request.headers.pop("if-match", None)


def test_a_model_that_never_settles_fails_and_leaves_the_old_one(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put(MODEL, "m")
    run(bucket.uri("m"), dest, env=bucket.env()).ok()
    before, numbers = manifest(dest), itertools.count()
    rewrite = Call(lambda _: bucket.put({"b.bin": b"%d" % next(numbers)}, "m"))
    churn = proxy.add(rewrite, is_listing, times=ALWAYS)

    run(bucket.uri("m"), dest, "--settle", 0, env=bucket.env(proxy.url)).fails(Exit.SOURCE_CHANGED, "Fix:")

    assert churn.hits < 20
    assert (published(dest), manifest(dest)) == (MODEL, before)


@pytest.mark.parametrize("hidden", [1, len(MODEL)], ids=["short", "empty"])
@pytest.mark.parametrize("listing", [0, 1], ids=["first-listing", "second-listing"])
def test_a_lagging_node_heals(
    bucket: Bucket, proxy: FaultProxy, dest: Path, hidden: int, listing: int
) -> None:
    bucket.put(MODEL, "m")
    lag = proxy.add(hide_keys(hidden), is_listing, skip=listing)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert lag.hits == 1
    assert tree(dest) == MODEL


def test_a_short_listing_on_a_rerun_removes_nothing(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(MODEL, "m")
    run(bucket.uri("m"), dest, env=bucket.env()).ok()
    lag = proxy.add(hide_keys(1), is_listing)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert lag.hits == 1
    assert tree(dest) == MODEL


def hide_keys(count: int) -> Rewrite:
    def hide(_: Request, response: Reply) -> None:
        response.body = re.sub(rb"<Contents>.*?</Contents>", b"", response.body, count=count)

    return Rewrite(hide)
