"""A large file arrives in parallel parts, whose length follows the model's size and the memory limit."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.command import COMMAND, manifest_files, run, tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import ALWAYS, Cut, Delay, FaultProxy, Flip
from tests.support.samples import MIB, digests, noise

ONE_CORE = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
LARGE = b"".join(noise(MIB, seed) for seed in range(11)) * 12 + b"an end"


def ranges_asked(proxy: FaultProxy) -> list[tuple[int, int]]:
    ends = (request.headers["range"].removeprefix("bytes=").split("-") for request in proxy.seen(is_download))
    return [(int(first) // MIB, (int(last) + 1) // MIB) for first, last in ends]


def upload(bucket: Bucket) -> None:
    """The parts' CRCs end where no range does."""
    step = 21 * MIB + 3
    bucket.put_parts("m/w.bin", [LARGE[at : at + step] for at in range(0, len(LARGE), step)], "CRC32")


def test_parts_survive_a_cut_and_a_flipped_byte(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    upload(bucket)
    faults = [proxy.add(Cut(at=70 * MIB + 1), is_download), proxy.add(Flip(at=110 * MIB), is_download)]

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok("fetching it again")

    assert [fault.hits for fault in faults] == [1, 1]
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


def test_a_distant_store_is_read_in_parts_on_one_core(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    upload(bucket)
    proxy.add(Delay(0.3), is_download, times=ALWAYS)
    env = bucket.env(proxy.url)

    run(bucket.uri("m"), dest, env=env, command=(*ONE_CORE, *COMMAND)).ok()

    assert {end - first for first, end in ranges_asked(proxy)} == {8, 4}
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


def test_parts_are_short_under_a_memory_limit(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    upload(bucket)
    command = ("prlimit", f"--rss={100 * MIB}", *COMMAND, "--connections", "4")

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url), command=command).ok()

    lengths = [end - first for first, end in sorted(ranges_asked(proxy))]
    assert len(set(lengths[:-1])) == 1 and lengths[0] <= 8
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


@pytest.mark.parametrize("checksum", ["CRC32", "SHA256"])
def test_parts_out_of_order_are_verified(
    bucket: Bucket, proxy: FaultProxy, dest: Path, checksum: str
) -> None:
    parts = [noise(11 * MIB + 3, seed) for seed in range(3)]
    bucket.put_parts("m/w.bin", parts, checksum)
    proxy.add(Delay(0.5), lambda request: is_download(request) and "=0-" in request.headers["range"])

    run(bucket.uri("m"), dest, "--connections", "4", env=bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests({"w.bin": b"".join(parts)})
    assert manifest_files(dest)["w.bin"]["verified_by"] == f"{checksum.lower()}-multipart"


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
