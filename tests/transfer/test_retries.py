"""What is retried, what is not, and when to give up. See also tests/sources/conformance/test_faults.py."""

import signal
from pathlib import Path

import pytest

from tests.support.command import IMPATIENT, Exit, run, start, tree
from tests.support.minio import Bucket, is_download, is_listing
from tests.support.proxy import ALWAYS, Cut, Delay, Fault, FaultProxy, Reset, Rewrite, Stall, Status
from tests.support.samples import KIB, MIB, digests, noise
from tests.support.stand_ins import s3_error
from tests.support.tools import free_port, wait_until

MODEL = {"a.bin": noise(200 * KIB)}

PASSING_FAULTS = {
    "slow-down": s3_error(503, "SlowDown"),
    "request-timeout": s3_error(400, "RequestTimeout"),
    "retry-after-as-a-date": Status(503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
    "gateway-timeout": Status(504),
    "reset": Reset(),
    "cut": Cut(at=100),
    "silence-before-the-headers": Stall(),
}


@pytest.mark.parametrize("fault", PASSING_FAULTS.values(), ids=PASSING_FAULTS)
def test_listings_and_reads_outlast(bucket: Bucket, proxy: FaultProxy, dest: Path, fault: Fault) -> None:
    bucket.put(MODEL, "m")
    rules = [proxy.add(fault, is_listing), proxy.add(fault, is_download)]

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | {"S3_READ_TIMEOUT": 1}).ok()

    assert [rule.hits for rule in rules] == [1, 1]
    assert digests(tree(dest)) == digests(MODEL)


def test_a_listing_that_is_not_xml_is_one_clear_failure(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put(MODEL, "m")
    proxy.add(Rewrite(lambda _, reply: setattr(reply, "body", b"<html>Sign in")), is_listing, times=ALWAYS)

    result = run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | IMPATIENT)

    result.fails(Exit.BAD_CONFIG, "Fix:").left_unpublished(dest)


def test_an_endpoint_that_is_not_up_yet_is_waited_for(bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL, "m")
    port = free_port()

    with start(bucket.uri("m"), dest, env=bucket.env(f"http://127.0.0.1:{port}")) as running:
        wait_until(lambda: running.finished or "retrying" in running.output, "a failed attempt")
        with FaultProxy(bucket.minio.url, port):
            running.wait().ok()

    assert digests(tree(dest)) == digests(MODEL)


def test_a_dead_endpoint_is_named(bucket: Bucket, dest: Path) -> None:
    address = f"127.0.0.1:{free_port()}"

    run(bucket.uri("m"), dest, env=bucket.env(f"http://{address}") | IMPATIENT).fails(
        Exit.UNAVAILABLE, address
    )


def test_progress_renews_the_retry_budget(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(MODEL, "m")
    cuts = [proxy.add(Cut(at=offset), is_download) for offset in range(70 * KIB, 200 * KIB, 30 * KIB)]

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | {"S3_MAX_ATTEMPTS": 2}).ok()

    assert all(cut.hits for cut in cuts)
    assert digests(tree(dest)) == digests(MODEL)


def test_max_attempts_bounds_the_requests(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(MODEL, "m")
    failure = proxy.add(Status(500), is_download, times=ALWAYS)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | {"S3_MAX_ATTEMPTS": 3}).fails(Exit.UNAVAILABLE)

    assert failure.hits == 3


def test_a_stream_that_always_stalls_fails(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(MODEL, "m")
    proxy.add(Stall(at=100 * KIB), is_download, times=ALWAYS)

    result = run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | IMPATIENT | {"S3_READ_TIMEOUT": 1})

    result.fails(Exit.UNAVAILABLE).left_unpublished(dest)


def test_a_cut_range_of_a_large_file_goes_on_from_its_offset(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    files = {"a.bin": noise(20 * MIB)}
    bucket.put(files, "m")
    cut = proxy.add(Cut(at=11 * MIB + 5), is_download)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert cut.hits == 1
    assert digests(tree(dest)) == digests(files)
    assert proxy.sent(is_download) < 21 * MIB


def test_one_refused_file_ends_the_run_while_others_hang(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put(MODEL | {"b.bin": b"refused"}, "m")
    proxy.add(Stall(at=KIB), is_download, times=ALWAYS)
    for fault in (Delay(0.2), s3_error(403, "AccessDenied")):
        proxy.add(fault, lambda request: request.path.endswith("b.bin"), times=ALWAYS)

    result = run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | {"S3_READ_TIMEOUT": 600}, timeout=60)

    result.fails(Exit.DENIED, "b.bin").left_unpublished(dest)


@pytest.mark.parametrize(
    "fault",
    [Stall(), Stall(at=KIB), Status(503, {"Retry-After": "600"})],
    ids=["headers", "body", "back-off"],
)
def test_sigterm_ends_any_wait(bucket: Bucket, proxy: FaultProxy, dest: Path, fault: Fault) -> None:
    bucket.put(MODEL, "m")
    rule = proxy.add(fault, is_download)
    env = bucket.env(proxy.url) | {"S3_READ_TIMEOUT": 600, "STORAGE_RETRY_SECONDS": 600}

    with start(bucket.uri("m"), dest, env=env) as running:
        wait_until(lambda: running.finished or rule.hits, "the fault")
        running.send(signal.SIGTERM)
        assert running.wait(timeout=20).left_unpublished(dest).code == 143
    run(bucket.uri("m"), dest, env=env | bucket.env()).ok()

    assert digests(tree(dest)) == digests(MODEL)
