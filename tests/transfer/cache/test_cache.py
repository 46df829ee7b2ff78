"""--cache: one download for each node, and never a wrong or an unauthorised file."""

import contextlib
import itertools
import os
import shutil
import signal
import stat

import pytest

from initializer.transfer.cache.store import CacheStore
from tests.support.command import Exit, manifest, published, run, start, tree
from tests.support.minio import allow, is_download
from tests.support.proxy import Flip, Stall
from tests.support.samples import KIB, MIB, digests, noise, tar_of
from tests.support.tools import wait_until

MODEL = {"large.bin": noise(12 * MIB), "small.bin": noise(40 * KIB, 1), "empty": b""}
SIZE = sum(map(len, MODEL.values()))


class Node:
    def __init__(self, bucket, proxy, folder):
        self.bucket, self.proxy, self.cache = bucket, proxy, folder / "cache"
        self.env = bucket.env(proxy.url) | {"STORAGE_CACHE": self.cache}
        self._pods = (folder / f"pod-{number}" for number in itertools.count())

    def new_pod(self):
        return next(self._pods)

    def fetch(self, path="m", *words, expect=MODEL):
        """Start a pod, and return the bytes that it took from the store."""
        self.proxy.forget()
        pod = self.new_pod()
        run(self.bucket.uri(path), pod, *words, env=self.env).ok()
        assert digests(tree(pod)) == digests(expect)
        return self.proxy.sent(is_download)

    def objects(self):
        return sorted((self.cache / "v1/objects").iterdir())


@pytest.fixture
def node(bucket, proxy, tmp_path):
    bucket.put(MODEL, "m")
    return Node(bucket, proxy, tmp_path)


def test_eight_pods_at_once_fetch_each_byte_once(node):
    pods = [node.new_pod() for _ in range(8)]

    with contextlib.ExitStack() as stack:
        for running in [stack.enter_context(start(node.bucket.uri("m"), pod, env=node.env)) for pod in pods]:
            running.wait().ok()

    assert node.proxy.sent(is_download) == SIZE
    assert all(digests(tree(pod)) == digests(MODEL) and manifest(pod) == manifest(pods[0]) for pod in pods)


def test_a_warm_start_fetches_nothing_and_shares_no_inode_with_the_cache(node, tmp_path):
    assert node.fetch() == SIZE
    assert node.fetch() == 0

    assert {path.stat().st_nlink for path in tmp_path.glob("pod-*/*.bin")} == {1}
    assert {path.name for path in node.objects()} < set(digests(MODEL).values())


def test_an_overwritten_file_is_fetched_and_the_rest_reused(node):
    node.fetch()
    node.bucket.put({"m/small.bin": noise(40 * KIB, 2)})

    assert node.fetch(expect=MODEL | {"small.bin": noise(40 * KIB, 2)}) == 40 * KIB


def test_a_pod_that_may_list_but_not_read_gets_nothing(node):
    node.fetch()
    name = node.bucket.name
    lister = node.bucket.minio.add_user([allow("s3:ListBucket", name)])
    partial = node.bucket.minio.add_user(
        [
            allow("s3:ListBucket", name),
            *(allow("s3:GetObject", f"{name}/m/{key}") for key in ("small.bin", "empty")),
        ]
    )

    for user in (lister, partial):
        pod = node.new_pod()
        run(node.bucket.uri("m"), pod, env=node.env | user.env()).fails(Exit.DENIED)
        assert published(pod) == {}
        assert MODEL["large.bin"] not in tree(pod).values()


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def make_folder_of(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize("part", ["objects", "index"])
@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: path.write_bytes(b"")])
def test_damage_costs_one_download_and_heals(node, part, damage):
    node.fetch()
    for path in (node.cache / "v1" / part).iterdir():
        damage(path)

    assert node.fetch() == SIZE
    assert node.fetch() == 0


def test_records_that_were_swapped_are_not_believed(node):
    twins = {"a.bin": b"one model", "b.bin": b"and other"}
    node.bucket.put(twins, "twins")
    node.fetch("twins", expect=twins)
    one, other = (node.cache / "v1/index").iterdir()
    contents = other.read_bytes(), one.read_bytes()
    one.write_bytes(contents[0])
    other.write_bytes(contents[1])

    assert node.fetch("twins", expect=twins) == 18


def test_a_cache_that_cannot_be_written_costs_only_time(node):
    node.fetch()
    for path in node.objects():
        make_folder_of(path)
    assert node.fetch() == SIZE

    shutil.rmtree(node.cache)
    node.cache.write_text("not a folder")
    assert node.fetch() == SIZE


def test_the_least_recently_used_model_is_evicted(node):
    models = {name: {"w.bin": noise(MIB, name)} for name in "abc"}
    for name, files in models.items():
        node.bucket.put(files, name)

    def fetch(name):
        return node.fetch(name, "--cache-size", "2.5Mi", expect=models[name]) // MIB

    assert [fetch(name) for name in "abacab"] == [1, 1, 0, 1, 0, 1]
    assert len(node.objects()) == len(list((node.cache / "v1/index").iterdir())) == 2


def test_a_model_larger_than_the_cache_lands_and_is_cached_in_part(node):
    node.fetch("m", "--cache-size", "1Mi")

    assert node.fetch("m", "--cache-size", "1Mi") == len(MODEL["large.bin"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_holder_of_the_mutex_is_outlived(node, number):
    stall = node.proxy.add(Stall(at=MIB), when=is_download)
    pod = node.new_pod()

    with start(node.bucket.uri("m"), node.new_pod(), env=node.env) as holder:
        wait_until(lambda: stall.hits, "the holder to stall")
        with start(node.bucket.uri("m"), pod, env=node.env) as waiter:
            wait_until(lambda: "fetching" in waiter.output, "the waiter to start")
            holder.send(number)
            waiter.wait().ok()

    assert digests(tree(pod)) == digests(MODEL)
    assert node.fetch() == 0


def test_bytes_that_no_checksum_vouched_for_are_forgotten_once_they_prove_bad(node):
    members = {"w.bin": noise(100 * KIB)}
    node.bucket.put({"web/m.tar.gz": tar_of(members, "gz")}, ServerSideEncryption="aws:kms")
    node.bucket.make_public()
    node.proxy.add(Flip(at=50 * KIB), when=is_download)
    url, pod = f"{node.proxy.url}/{node.bucket.name}/web/m.tar.gz", node.new_pod()

    run(url, pod, env=node.env).fails(Exit.CORRUPT)
    run(url, pod, env=node.env).ok()

    assert tree(pod) == members


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o777), (0o027, 0o770), (0o077, 0o700)], ids=oct)
def test_every_uid_that_the_umask_lets_read_may_use_and_evict_what_one_has_cached(node, umask, mode):
    run(node.bucket.uri("m/small.bin"), node.new_pod(), env=node.env, umask=umask).ok()

    made = [node.cache, *node.cache.rglob("*")]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in made}
    assert modes == {(True, mode), (False, mode & 0o666)}


def test_a_cache_inside_the_destination_is_refused(node, dest):
    run(node.bucket.uri("m"), dest, "--cache", dest / "cache", env=node.env).fails(Exit.BAD_CONFIG, "cache")


def test_a_copy_that_another_node_has_just_begun_is_not_cleared(tmp_path) -> None:
    """On NFS version 3, a new file's mtime is arbitrary until its creator has set its attributes."""
    store, incoming = CacheStore(str(tmp_path), 2**20), tmp_path / "v1/incoming"
    for name, content in {"new": b"", "abandoned": b"half"}.items():
        (incoming / name).write_bytes(content)
        os.utime(incoming / name, (1000, 1000))

    store.evict(0)
    store.close()

    assert os.listdir(incoming) == ["new"]
