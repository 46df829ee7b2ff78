"""An archive is unpacked while it arrives, and none of that is published before its checksum passes."""

import gzip
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.fs.mounting import small_volume
from tests.sources.oci.test_oci import ENV
from tests.support.command import Exit, published, run, tree
from tests.support.minio import is_download
from tests.support.proxy import ALWAYS, Flip, Stall
from tests.support.quick import quick
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.tools import wait_until


def members_of(size: int) -> dict[str, bytes]:
    return {"first": b"unpacked early", "w.bin": noise(size), "last": b"1"}


def is_unpacking(dest: Path) -> bool:
    return any(path.read_bytes() == b"unpacked early" for path in dest.glob(".initializer-work*made-0"))


@pytest.mark.parametrize("size", [2 * MIB, 20 * MIB], ids=["one-stream", "parts"])
def test_members_are_written_before_the_download_ends(bucket, proxy, dest, size):
    bucket.put({"m.tar.gz": gzip.compress(tar_of(members_of(size)), 0)})
    proxy.add(Stall(at=size - 1000), is_download)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(quick, bucket.uri("m.tar.gz"), dest, bucket.env(proxy.url))
        try:
            wait_until(lambda: running.done() or is_unpacking(dest), "the first member")
            assert (running.done(), published(dest)) == (False, {})
        finally:
            wait_until(lambda: proxy.release() or running.done(), "the run to end")

    running.result().ok()
    assert digests(tree(dest)) == digests(members_of(size))


@pytest.mark.parametrize("size", [2 * MIB, 10 * MIB], ids=["one-stream", "parts"])
@pytest.mark.parametrize("at", [1024, MIB], ids=["in-a-header", "in-a-file"])
def test_what_came_from_a_damaged_download_is_thrown_away(bucket, proxy, dest, size, at):
    bucket.put({"m.tar": tar_of(members_of(size))})
    flip = proxy.add(Flip(at), is_download)

    quick(bucket.uri("m.tar"), dest, bucket.env(proxy.url) | {"STORAGE_MAX_UNPACKED_SIZE": size + MIB}).ok()

    assert flip.hits == 1
    assert digests(tree(dest)) == digests(members_of(size))


def test_an_archive_that_never_passes_its_checksum_leaves_nothing(bucket, proxy, dest):
    bucket.put({"m.tar": tar_of(members_of(2 * MIB))})
    proxy.add(Flip(MIB), is_download, times=ALWAYS)

    quick(bucket.uri("m.tar"), dest, bucket.env(proxy.url)).fails(Exit.CORRUPT, "checksum")

    assert list(dest.iterdir()) == []


def test_a_modelcar_needs_no_space_for_a_second_copy(registry, dest):
    repository = registry.repository("public")
    shards = {f"{number}.bin": noise(5 * MIB, number) for number in range(3)}
    layers = [repository.layer({f"models/{name}": content}) for name, content in shards.items()]
    repository.push(repository.layer({"bin/sh": noise(2 * MIB)}), *layers)

    result = run(repository.uri(), dest, env=ENV, command=small_volume(dest, f"sha256sum {dest}/*", "21m"))

    assert result.ok().stdout.split()[::2] == list(digests(shards).values())


@pytest.mark.parametrize("fault", ["none", "a-flipped-bit", "a-cache"])
def test_an_archive_needs_no_space_for_a_second_copy(bucket, proxy, tmp_path, dest, fault):
    members = members_of(14 * MIB)
    bucket.put({"m.tar": tar_of(members)})
    if fault == "a-flipped-bit":
        proxy.add(Flip(MIB), is_download)
    env = bucket.env(proxy.url) | {"STORAGE_CACHE": tmp_path / "cache" if fault == "a-cache" else None}

    result = run(
        bucket.uri("m.tar"), dest, env=env, command=small_volume(dest, f"sha256sum {dest}/w.bin", "20m")
    )

    assert result.ok().stdout.split()[0] == digests(members)["w.bin"]
    for cached in tmp_path.glob("cache/v1/objects/*"):
        assert hashlib.sha256(cached.read_bytes()).hexdigest() == cached.name
