"""On one core a file arrives in order, until that leaves the core idle."""

import os
import sys
import time
from collections import deque
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.fs.pagecache import BLOCK
from initializer.transfer.multipart import divide, take_joined
from initializer.transfer.pace import Pace
from tests.support.command import COMMAND, manifest_files, run, start, tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import ALWAYS, Cut, Delay, FaultProxy, Flip, Stall
from tests.support.samples import MIB, digests, noise
from tests.support.tools import wait_until

ONE_CORE = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
# The report would otherwise depend on how fast this machine's proxy is.
NEVER_BEHIND = (
    *(*ONE_CORE, sys.executable, "-c"),
    "from initializer import cli; from initializer.transfer.pace import Pace;"
    "Pace.keeps_up = lambda _: True; cli.run()",
)
LARGE = b"".join(noise(MIB, seed) for seed in range(11)) * 12 + b"an end"


@pytest.mark.parametrize(
    ("intervals", "keeps_up"),
    [
        ([(1, 0.9, 400)], True),
        ([(0.1, 0.01, 4)], False),
        ([(1, 1, 50)], False),
        ([(1, 1, 400), (0.2, 0, 0)], True),
        ([(60, 60, 24_000), (0.4, 0, 0)], False),
        ([(0.1, 0, 0), (1, 1, 400)], False),
    ],
    ids=["busy", "waiting", "busy-with-other-work", "a-hiccup", "a-stall", "no-way-back"],
)
def test_the_pace_holds_only_while_bytes_keep_the_core_busy(monkeypatch, intervals, keeps_up) -> None:
    """Each interval is seconds, CPU seconds and MiB."""
    now = [0.0, 0.0, 0]
    with monkeypatch.context() as clocks:
        clocks.setattr(time, "monotonic", lambda: now[0])
        clocks.setattr(time, "process_time", lambda: now[1])
        pace = Pace(lambda: now[2] * MIB)
        for interval in intervals:
            now = [total + more for total, more in zip(now, interval, strict=True)]
            report = pace.keeps_up()

    assert report == keeps_up


@pytest.mark.parametrize("busy_seconds", [0, 0.5, 60])
def test_a_stall_is_seen_by_the_next_look_however_long_that_waits(monkeypatch, busy_seconds) -> None:
    now = {"wall": 0.0, "cpu": 0.0}
    with monkeypatch.context() as clocks:
        clocks.setattr(time, "monotonic", lambda: now["wall"])
        clocks.setattr(time, "process_time", lambda: now["cpu"])
        pace = Pace(lambda: int(now["cpu"] * 400 * MIB))
        now.update(wall=busy_seconds, cpu=busy_seconds)
        verdicts, in_hand = [pace.keeps_up()], pace.seconds_in_hand
        for seconds in (in_hand - 0.001, 0.002):
            now["wall"] += seconds
            verdicts.append(pace.keeps_up())

    assert verdicts == [True, True, False]
    assert in_hand < 0.35


OFFSETS = st.integers(0, 50_000)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.integers(1, 50_000), st.lists(st.tuples(OFFSETS, OFFSETS).map(sorted).map(tuple), max_size=4), OFFSETS
)
def test_joined_parts_cover_the_same_bytes(size, kept, longest) -> None:
    def missing_blocks(parts):
        return [block for first, end, missing in parts if missing for block in range(first, end)]

    parts = list(divide(size, sorted(kept), BLOCK))
    waiting, joined = deque(parts), []
    while waiting:
        joined.append(take_joined(waiting, longest))

    assert [0, *(end for _, end, _ in joined)] == [*(first for first, _, _ in joined), size]
    assert missing_blocks(joined) == missing_blocks(parts)
    assert all(end - first <= max(BLOCK, longest) for first, end, _ in joined)


def ranges_asked(proxy: FaultProxy) -> list[tuple[int, int]]:
    ends = (request.headers["range"].removeprefix("bytes=").split("-") for request in proxy.seen(is_download))
    return [(int(first) // MIB, (int(last) + 1) // MIB) for first, last in ends]


def upload(bucket: Bucket) -> None:
    """The parts' CRCs end where no range does."""
    step = 21 * MIB + 3
    bucket.put_parts("m/w.bin", [LARGE[at : at + step] for at in range(0, len(LARGE), step)], "CRC32")


def test_a_near_store_is_read_in_order_in_growing_parts(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    upload(bucket)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url), command=NEVER_BEHIND).ok()

    assert ranges_asked(proxy) == [(0, 8), (8, 16), (16, 32), (32, 64), (64, 128), (128, 132)]
    assert digests(tree(dest)) == digests({"w.bin": LARGE})
    assert manifest_files(dest)["w.bin"]["verified_by"] == "crc32-multipart"


def test_long_parts_survive_a_cut_and_a_flipped_byte(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    upload(bucket)
    faults = [proxy.add(Cut(at=70 * MIB + 1), is_download), proxy.add(Flip(at=110 * MIB), is_download)]

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url), command=NEVER_BEHIND).ok("fetching it again")

    assert [fault.hits for fault in faults] == [1, 1]
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


def test_a_run_killed_in_a_long_part_keeps_what_it_had(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    upload(bucket)
    stall, env = proxy.add(Stall(at=110 * MIB), is_download), bucket.env(proxy.url)
    with start(bucket.uri("m"), dest, env=env, command=NEVER_BEHIND) as running:
        wait_until(lambda: running.finished or (stall.hits and proxy.sent() >= 110 * MIB), "the stall")
        running.wait_until_idle()
    proxy.forget()

    run(bucket.uri("m"), dest, env=env, command=NEVER_BEHIND).ok()

    assert 22 * MIB <= proxy.sent(is_download) <= 25 * MIB
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


def test_a_distant_store_gets_parallel_ranges_on_one_core(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    upload(bucket)
    proxy.add(Delay(0.3), is_download, times=ALWAYS)
    env = bucket.env(proxy.url) | {"STORAGE_LOG_LEVEL": "debug"}

    run(bucket.uri("m"), dest, env=env, command=(*ONE_CORE, *COMMAND)).ok("ranges are fetched in parallel")

    assert {end - first for first, end in ranges_asked(proxy)} == {8, 4}
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


@pytest.mark.parametrize("limit", [None, 100], ids=["room-for-the-pages", "100-mib"])
def test_parts_are_doubled_until_the_last_window_if_memory_allows(
    bucket: Bucket, proxy: FaultProxy, dest: Path, limit: int | None
) -> None:
    upload(bucket)
    command = ("prlimit", f"--rss={limit * MIB if limit else 'unlimited'}", *COMMAND, "--connections", "4")

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url), command=command).ok()

    lengths = [end - first for first, end in sorted(ranges_asked(proxy))]
    if limit:
        assert len(set(lengths[:-1])) == 1 and lengths[0] <= 8
    else:
        assert lengths == [*[16] * 6, *[8] * 4, 4]
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


def test_the_length_of_parts_follows_the_whole_model(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    """With the real number of parts, the shards would have to be 768 MiB in all."""
    four_parts = (
        "from initializer import cli; from initializer.transfer import budget;"
        "budget._PARTS_PER_MODEL = 4; cli.run()"
    )
    shards = {f"{number}.bin": LARGE[number : number + 32 * MIB] for number in range(2)}
    for name, content in shards.items():
        bucket.put_parts(f"m/{name}", [content[: 21 * MIB], content[21 * MIB :]], "CRC32")
    command = (sys.executable, "-c", four_parts, "--connections", "4")

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url), command=command).ok()

    assert sorted(ranges_asked(proxy)) == [(0, 16), (0, 16), (16, 32), (16, 32)]
    assert digests(tree(dest)) == digests(shards)
