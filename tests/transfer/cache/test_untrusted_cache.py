"""Whatever the cache holds, and whoever else is using it, it costs a run only time."""

import contextlib
import hashlib
import json
import os
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import initializer
from initializer import Settings
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.fs.mutex import Mutex
from initializer.transfer.cache import download_lock
from initializer.transfer.cache.store import CacheRecord, CacheStore
from tests.fs.dated_store import DatedStore, env_for
from tests.fs.mounting import SHELL_COMMAND, in_namespace
from tests.support.command import manifest_files, run, start, tree, write_tree
from tests.support.documents import SEEDED, json_values
from tests.support.minio import is_download
from tests.support.proxy import FaultProxy, Throttle
from tests.support.quick import quick
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.tools import wait_until

MODEL = {"a.bin": b"the real weights", "b.bin": b"more of them"}


@pytest.fixture
def cache(tmp_path: Path) -> Path:
    return tmp_path / "cache"


@pytest.fixture
def store():
    return DatedStore({f"m/{path}": data for path, data in MODEL.items()})


@pytest.fixture
def fetch(store, cache):
    with FaultProxy(store) as server:
        yield lambda dest, **env: quick(
            "s3://odd/m/", dest, env_for(server.url) | {"STORAGE_CACHE": cache} | env
        )


def forge(cache: Path, real: bytes, forged: bytes, verified_by: str = "md5") -> None:
    digest = hashlib.sha256(forged).hexdigest()
    (cache / "v1/objects" / digest).write_bytes(forged)
    for path in (cache / "v1/index").iterdir():
        if (record := json.loads(path.read_text()))["sha256"] == hashlib.sha256(real).hexdigest():
            path.write_text(json.dumps(record | {"sha256": digest, "verified_by": verified_by}))


@pytest.mark.parametrize("target", ["dest", "outside", "nothing"])
@pytest.mark.parametrize("name", ["v1", "v1/objects", "v1/index", "v1/incoming", "v1/locks"])
def test_a_link_in_place_of_a_folder_is_not_followed(fetch, tmp_path, cache, dest, name, target):
    outside = write_tree(tmp_path / "outside", {"theirs": b"untouched"})
    fetch(dest).ok()
    for path in (*dest.glob("*.bin"), outside / "theirs"):
        os.utime(path, (1, 1))
    shutil.rmtree(cache / name)
    (cache / name).symlink_to({"dest": dest, "outside": outside, "nothing": tmp_path / "nothing"}[target])

    fetch(tmp_path / "second", STORAGE_CACHE_SIZE=20).ok("is a link")

    assert tree(dest) == tree(tmp_path / "second") == MODEL
    assert (tree(outside), (tmp_path / "nothing").exists()) == ({"theirs": b"untouched"}, False)


JUNK = {
    "deep-json": lambda path: path.write_bytes(b"[" * 4000),
    "wrong-types": lambda path: path.write_text(json.dumps(dict.fromkeys(("identity", "sha256", "size"), 1))),
    "fifo": os.mkfifo,
    "dangling-link": lambda path: path.symlink_to("../../../nothing"),
    "endless-link": lambda path: path.symlink_to("/dev/zero"),
    "folder": Path.mkdir,
}


@pytest.mark.parametrize("junk", JUNK)
@pytest.mark.parametrize("part", ["index", "objects", "locks"])
def test_junk_in_place_of_a_file_costs_a_download(fetch, tmp_path, cache, dest, part, junk):
    fetch(tmp_path / "first").ok()
    for path in list((cache / "v1" / ("index" if part == "locks" else part)).iterdir()):
        path.unlink()
        JUNK[junk](cache / "v1" / part / path.name)

    result = fetch(dest).ok(*["damaged record"] * (part == "index"))

    assert "supplied" not in result.output
    assert tree(dest) == MODEL
    assert not (tmp_path / "nothing").exists()


@pytest.mark.parametrize("claim", ["md5", "size-only"])
def test_a_forged_entry_is_held_to_the_stores_checksum(fetch, tmp_path, cache, dest, claim):
    fetch(tmp_path / "first").ok()
    forge(cache, MODEL["a.bin"], b"the fake weights", claim)

    fetch(dest).ok("a.bin is damaged")

    assert tree(dest) == MODEL
    fetch(tmp_path / "third").ok("supplied 2 files")


def test_with_no_checksum_the_manifest_says_so_and_a_digest_still_gets_the_model(
    fetch, store, tmp_path, cache, dest
):
    store.etag = "constant"
    fetch(tmp_path / "first").ok()
    forge(cache, MODEL["a.bin"], b"the fake weights")

    fetch(tmp_path / "trusting").ok()
    fetch(dest, STORAGE_EXPECT_DIGEST=initializer.read_manifest(tmp_path / "first").digest).ok()

    assert manifest_files(tmp_path / "trusting")["a.bin"]["verified_by"] == "size-only"
    assert tree(dest) == MODEL


def test_a_forged_crc_does_not_fail_a_run_that_has_a_digest(bucket, tmp_path, cache, dest):
    # Bytes that are followed by their own CRC-32 all have the same one.
    real, forged = (data + zlib.crc32(data).to_bytes(4, "little") for data in (b"real", b"fake"))
    bucket.put({"a.bin": real}, "m", ChecksumAlgorithm="CRC32")
    env = bucket.env() | {"STORAGE_CACHE": cache}
    quick(bucket.uri("m"), tmp_path / "first", env).ok()
    forge(cache, real, forged)
    digest = initializer.read_manifest(tmp_path / "first").digest

    quick(bucket.uri("m"), dest, env | {"STORAGE_EXPECT_DIGEST": digest}).ok("fetching again")

    assert tree(dest) == {"a.bin": real}


def test_a_cache_on_the_destinations_volume_gives_way(bucket, tmp_path):
    volume = write_tree(tmp_path / "volume", {})
    bucket.put({"small/w": noise(8 * MIB), "large/w": noise(14 * MIB, 1)})
    bucket.put({"packed.tar.gz": tar_of({"w": bytes(14 * MIB)}, "gz")})
    script = f"mount -t tmpfs -o size=20m volume {volume} || exit 99;"
    for name in ("small", "large", "small", "packed.tar.gz"):
        script += f"{SHELL_COMMAND} {bucket.uri(name)} {volume}/pod --cache {volume}/cache || exit;"
        script += f"rm -r {volume}/pod; du -sm {volume}/cache/v1/objects | cut -f1;"

    result = run(command=in_namespace(script), env=bucket.env()).ok()

    assert result.stdout.split() == ["8", "0", "8", "0"]


def test_a_holder_that_trickles_is_named_and_outlived(bucket, proxy, tmp_path, cache, dest):
    files = {"w.bin": noise(MIB)}
    bucket.put(files, "m")
    trickle = proxy.add(Throttle(bytes_per_second=8000), is_download)
    env = bucket.env(proxy.url) | {"STORAGE_CACHE": cache}

    with start(bucket.uri("m"), tmp_path / "slow", env=env) as holder:
        wait_until(lambda: trickle.hits, "the holder's download")
        quick(bucket.uri("m"), dest, env).ok(
            f"waiting for process {holder.process.pid} on", "is stuck on m/w.bin"
        )
        assert not holder.finished

    assert digests(tree(dest)) == digests(files)


@pytest.mark.parametrize(("grace", "waits_it_out"), [(60, True), (0.1, False)])
def test_a_lively_holder_is_waited_for_but_not_without_end(tmp_path, monkeypatch, grace, waits_it_out):
    monkeypatch.setattr(download_lock, "_GRACE_SECONDS", grace)
    clock = iter(range(10**6))
    monkeypatch.setattr(download_lock, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    holder, waiter = Mutex(str(tmp_path / "mutex")), Mutex(str(tmp_path / "mutex"))
    assert holder.try_acquire()

    class Watching(Retry):
        def pause(self, seconds: float) -> None:
            now = next(clock)
            holder.release() if now > 40 else os.utime(tmp_path / "mutex", (now, now))

    lock = download_lock.DownloadLock(Watching(Settings()), lambda: 0)
    with lock.hold(waiter, Entry("a", "a", 1, "1")):
        assert waiter.held == waits_it_out
    lock.close()
    holder.release()


@SEEDED
@given(st.sampled_from(CacheRecord._fields), json_values("0" * 64, "../index", "md5"))
def test_a_record_with_any_value_finds_its_own_bytes_or_nothing(tmp_path_factory, name, value):
    folder, digest = tmp_path_factory.mktemp("cache"), hashlib.sha256(b"weights").hexdigest()
    record = CacheRecord("1" * 64, digest, 7, "md5", None)._asdict() | {name: value}
    write_tree(
        folder / "v1", {f"objects/{digest}": b"weights", f"index/{'1' * 64}": json.dumps(record).encode()}
    )

    with contextlib.closing(CacheStore(str(folder), 2**20)) as store:
        found = store.find("1" * 64)

    assert found is None or (found.sha256, found.size) == (digest, 7)
