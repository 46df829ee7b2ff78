"""Limits on memory, threads and descriptors change how a model is fetched, and never whether."""

import ctypes
import errno
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.fs import limits, pagecache
from initializer.transfer.multipart import divide
from tests.fs.mounting import unprivileged
from tests.support.command import COMMAND, manifest_files, run, tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import ALWAYS, Cut, Delay, FaultProxy, Flip
from tests.support.quick import quick
from tests.support.samples import KIB, MIB, digests, noise
from tests.support.stand_ins import WebFile

LARGE = noise(MIB) * 40 + b"an end that is no whole block"
MANY = {f"{number}.bin": noise(KIB, number) for number in range(100)} | {"large.bin": LARGE[: 20 * MIB]}


def cached_share(file: Path) -> float:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        flags = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        mincore = ctypes.CDLL(None).mincore
        assert (
            mincore(ctypes.byref(ctypes.c_char.from_buffer(mapped)), ctypes.c_size_t(len(mapped)), flags) == 0
        )
    return sum(flag & 1 for flag in flags.raw) / len(flags)


@pytest.fixture
def disk() -> Iterator[Path]:
    """/tmp may be in memory, where no page can be dropped."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def tight_memory(monkeypatch: pytest.MonkeyPatch):
    limit = limits.resident_memory() + 24 * MIB
    for module in (limits, pagecache):
        monkeypatch.setattr(module, "memory_limit", lambda: limit)
    monkeypatch.setattr(pagecache, "_policy", None)


@pytest.mark.parametrize(("limit", "stays"), [(1024, True), (64, False)], ids=["room", "no-room"])
def test_pages_stay_only_where_the_limit_has_room(disk: Path, limit: int, stays: bool) -> None:
    dest, limited = disk / "models", ("prlimit", f"--rss={limit * MIB}", *COMMAND)
    with FaultProxy(WebFile(LARGE)) as web:
        run(f"{web.url}/w.bin", dest, command=limited).ok()
    assert cached_share(dest / "w.bin") > 0.9 if stays else cached_share(dest / "w.bin") < 0.25

    run("verify", dest, command=limited).ok()
    assert (cached_share(dest / "w.bin") > 0.9) == stays
    assert digests(tree(dest)) == digests({"w.bin": LARGE})


@pytest.mark.parametrize("refused", [False, True], ids=["accepted", "refused"])
@pytest.mark.usefixtures("tight_memory")
def test_direct_writes_are_verified_resumed_and_optional(
    bucket: Bucket, proxy: FaultProxy, dest: Path, monkeypatch: pytest.MonkeyPatch, refused: bool
) -> None:
    def watched_open(path, flags, *rest, real=os.open, **more):
        if flags & os.O_DIRECT:
            direct.append(path)
            if refused:
                raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest, **more)

    direct: list[str] = []
    edge = 5 * MIB + 3
    bucket.put_parts("m/w.bin", [LARGE[:edge], LARGE[edge : 2 * edge], LARGE[2 * edge :]], "CRC32")
    faults = [proxy.add(Cut(at=3 * MIB + 1), is_download), proxy.add(Flip(at=30 * MIB), is_download)]
    monkeypatch.setattr(os, "open", watched_open)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert direct
    assert [fault.hits for fault in faults] == [1, 1]
    assert digests(tree(dest)) == digests({"w.bin": LARGE})
    assert manifest_files(dest)["w.bin"]["verified_by"] == "crc32-multipart"


@pytest.mark.parametrize("limit", [1, 2, 6])
def test_few_threads_or_none_are_enough(bucket: Bucket, disk: Path, limit: int) -> None:
    bucket.put(MANY, "m")
    disk.chmod(0o777)
    # The limit does not bind root.
    limited = (*unprivileged()[: -len(COMMAND)], "prlimit", f"--nproc={limit}", *COMMAND)

    run(
        bucket.uri("m"), disk / "m", env=bucket.env() | {"STORAGE_CACHE": disk / "cache"}, command=limited
    ).ok()

    assert digests(tree(disk / "m")) == digests(MANY)


@pytest.mark.parametrize("limit", [32, 64])
def test_few_descriptors_are_enough(
    bucket: Bucket, proxy: FaultProxy, dest: Path, tmp_path: Path, limit: int
) -> None:
    bucket.put(MANY, "m")
    proxy.add(Delay(0.01), is_download, times=ALWAYS)
    env = bucket.env(proxy.url) | {"STORAGE_CACHE": tmp_path / "cache", "STORAGE_CONNECTIONS": 64}

    result = run(bucket.uri("m"), dest, env=env, command=("prlimit", f"--nofile={limit}", *COMMAND)).ok()

    assert "WARNING" not in result.output
    assert digests(tree(dest)) == digests(MANY)


OFFSETS = st.integers(0, 50_000)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 50_000), st.lists(st.tuples(OFFSETS, OFFSETS).map(sorted).map(tuple), max_size=4))
def test_parts_tile_the_file_and_skip_only_what_was_kept(size: int, kept: list[tuple[int, int]]) -> None:
    parts = list(divide(size, sorted(kept), 2 * pagecache.BLOCK_BYTES))

    assert [0, *(end for _, end, _ in parts)] == [*(start for start, _, _ in parts), size]
    assert all(0 < end - start <= 2 * pagecache.BLOCK_BYTES for start, end, _ in parts)
    assert all(missing or any(a <= start and end <= b for a, b in kept) for start, end, missing in parts)
    assert parts[-1][2]
