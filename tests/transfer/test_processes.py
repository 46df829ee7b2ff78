"""Worker processes give the same result as one process, through faults, kills, reruns and the cache."""

import contextlib
import json
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest

from initializer.core.errors import Transient
from initializer.transfer.budget import process_count
from initializer.transfer.verification import Unverified
from tests.support.command import COMMAND, IMPATIENT, Exit, manifest, run, start, tree
from tests.support.minio import is_download
from tests.support.proxy import ALWAYS, Call, Cut, Flip, Stall, Status
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.tools import wait_until

SHARDS = {f"{number}.bin": noise(12 * MIB, number) for number in range(3)}
MODEL = SHARDS | {"notes.txt": b"small"}
SIZE = sum(map(len, MODEL.values()))
FORKED = "3 worker processes"
GIB = 1024 * MIB


@pytest.fixture
def env(bucket, proxy):
    bucket.put(MODEL, "m")
    return bucket.env(proxy.url) | {"STORAGE_PROCESSES": 3, "STORAGE_LOG_LEVEL": "debug"}


def is_shard(request):
    return is_download(request) and ".bin" in request.target


def children(running):
    return list(
        map(int, Path(f"/proc/{running.process.pid}/task/{running.process.pid}/children").read_text().split())
    )


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextlib.contextmanager
def stalled(bucket, proxy, dest, env):
    """A run whose workers have each written all but the end of a shard."""
    stall = proxy.add(Stall(at=11 * MIB), is_shard, times=3)
    with start(bucket.uri("m"), dest, env=env) as running:
        wait_until(lambda: running.finished or stall.hits == 3, "the stalls")
        # Three records of a finished part, and three of a stalled one.
        wait_until(lambda: running.finished or recorded_bytes(dest) >= 30 * MIB, "the resume log")
        yield running


def recorded_bytes(dest):
    from initializer.transfer.resume import _SPAN

    records = next(dest.glob(".initializer-work-*spans")).read_bytes()
    return sum(end - begin for _, begin, end, _, _ in _SPAN.iter_unpack(records))


@pytest.mark.parametrize(
    ("sizes", "cpus", "memory", "count"),
    [
        ([GIB] * 8, 1, None, 1),
        ([GIB] * 8, 2, None, 4),
        ([GIB] * 100, 64, None, 16),
        ([GIB] * 3, 64, None, 3),
        ([100 * GIB], 64, None, 1),
        ([10 * MIB] * 8, 64, None, 1),
        ([GIB] * 8, 64, 40 * MIB, 1),
        ([GIB] * 100, 64, 960 * MIB, 10),
    ],
)
def test_workers_need_cores_memory_and_several_large_files(sizes, cpus, memory, count):
    assert process_count(sizes, cpus, memory) == count


def test_the_manifest_is_that_of_one_process(bucket, proxy, tmp_path, env):
    run(bucket.uri("m"), tmp_path / "several", env=env).ok(FORKED)
    assert proxy.sent(is_download) == SIZE
    alone = run(bucket.uri("m"), tmp_path / "one", "--processes=1", env=env).ok()

    assert "worker processes" not in alone.output
    assert digests(tree(tmp_path / "several")) == digests(MODEL)
    assert manifest(tmp_path / "several") == manifest(tmp_path / "one")


def test_two_cores_get_workers_by_default_and_one_core_does_not(bucket, tmp_path):
    shards = {f"{number}.bin": SHARDS[f"{number}.bin"] * 6 for number in range(2)}
    bucket.put(shards, "m")
    cores = sorted(os.sched_getaffinity(0))
    # A host name takes libcurl's resolver, whose threads must be gone before the fork.
    env = bucket.env(bucket.env()["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost"))

    for allowed in (cores[:1], cores[:2]):
        command = ("taskset", "--cpu-list", ",".join(map(str, allowed)), *COMMAND, "--log-level=debug")
        dest = tmp_path / str(len(allowed))
        result = run(bucket.uri("m"), dest, env=env, command=command).ok()

        assert ("2 worker processes" in result.output) == (len(allowed) == 2)
        assert digests(tree(dest)) == digests(shards)


def test_a_workers_faults_are_retried_and_its_warnings_are_reported(bucket, proxy, dest, env, tmp_path):
    faults = [proxy.add(fault, is_shard) for fault in (Cut(at=MIB), Flip(at=10 * MIB), Status(503))]
    (log := tmp_path / "termination-log").touch()

    run(bucket.uri("m"), dest, "--termination-log", log, env=env).ok(FORKED, "; retrying")

    assert [fault.hits for fault in faults] == [1, 1, 1]
    assert digests(tree(dest)) == digests(MODEL)
    result = json.loads(log.read_text())
    assert result["fetched_bytes"] == SIZE
    assert ["fetching it again" in warning for warning in result["warnings"]] == [True]


@pytest.mark.parametrize(
    ("fault", "code"),
    [(Flip(at=MIB), Exit.CORRUPT), (Status(403), Exit.DENIED), (Status(503), Exit.UNAVAILABLE)],
)
def test_one_workers_failure_stops_the_others(bucket, proxy, dest, env, fault, code):
    proxy.add(fault, lambda request: is_shard(request) and "0.bin" in request.target, times=ALWAYS)
    proxy.add(Stall(at=MIB), lambda request: is_shard(request) and "1.bin" in request.target, times=ALWAYS)
    patient = {"STORAGE_READ_TIMEOUT": 3600}

    run(bucket.uri("m"), dest, env=env | IMPATIENT | patient).fails(code, FORKED).left_unpublished(dest)


def test_a_model_that_is_replaced_meanwhile_is_never_mixed(bucket, proxy, dest, env):
    new = {name: content[::-1] for name, content in MODEL.items()}
    change = proxy.add(Call(lambda _: bucket.put(new, "m")), is_shard, skip=2)

    run(bucket.uri("m"), dest, "--settle=1", env=env).ok(FORKED)

    assert change.hits == 1
    assert digests(tree(dest)) == digests(new)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("then", [1, 3])
def test_workers_end_with_a_killed_run_and_their_bytes_are_kept(bucket, proxy, dest, env, stop, then):
    with stalled(bucket, proxy, dest, env) as running:
        workers = children(running)
        running.send(stop)
        running.wait().left_unpublished(dest)
    wait_until(lambda: not any(map(is_alive, workers)), "the workers to end")
    proxy.forget()

    run(bucket.uri("m"), dest, "--processes", then, env=env).ok()

    assert len(workers) == 3
    assert digests(tree(dest)) == digests(MODEL)
    assert proxy.sent(is_download) < SIZE / 4


def test_the_run_finishes_the_file_of_a_killed_worker(bucket, proxy, dest, env):
    with stalled(bucket, proxy, dest, env) as running:
        os.kill(children(running)[0], signal.SIGKILL)
        proxy.release()
        running.wait().ok()

    assert digests(tree(dest)) == digests(MODEL)


def test_pods_with_workers_share_a_cache(bucket, proxy, env, tmp_path):
    pods, env = (
        [tmp_path / f"pod-{number}" for number in range(3)],
        env | {"STORAGE_CACHE": tmp_path / "cache"},
    )

    with contextlib.ExitStack() as stack:
        for running in [stack.enter_context(start(bucket.uri("m"), pod, env=env)) for pod in pods[:2]]:
            running.wait().ok(FORKED)
    run(bucket.uri("m"), pods[2], env=env).ok()

    assert proxy.sent(is_download) == SIZE
    assert all(digests(tree(pod)) == digests(MODEL) for pod in pods)


def test_a_lock_file_and_an_archive_beside_the_shards(bucket, dest, env, tmp_path):
    packed = {"packed.dat": noise(9 * MIB)}
    bucket.put({"m.tar": tar_of(packed)}, "extra")
    run("lock", bucket.uri("m"), bucket.uri("extra"), "--output", tmp_path / "lock", env=env).ok()

    pairs = (bucket.uri("m"), dest, bucket.uri("extra"), dest)
    run(*pairs, "--lock", tmp_path / "lock", env=env).ok(FORKED)

    assert digests(tree(dest)) == digests(MODEL | packed)


def test_workers_bypass_the_page_cache_under_a_memory_limit(bucket, dest, env):
    run(bucket.uri("m"), dest, env=env, command=("prlimit", f"--rss={100 * MIB}", *COMMAND)).ok(FORKED)

    assert digests(tree(dest)) == digests(MODEL)


def test_each_round_of_watch_has_workers_of_its_own(bucket, dest, env):
    new = {name: content[::-1] for name, content in MODEL.items()}
    with start("watch", bucket.uri("m"), dest, "--interval=0.2", "--settle=1", env=env) as running:
        wait_until(lambda: running.finished or "result:" in running.output, "the first round")
        bucket.put(new, "m")
        wait_until(lambda: running.finished or running.output.count("result:") > 1, "the update")

        assert (running.output.count("worker processes") > 1, children(running)) == (True, [])
    assert digests({name: (dest / name).read_bytes() for name in new}) == digests(new)


def test_a_program_with_threads_is_not_forked(bucket, dest, env):
    with_thread = (
        "import threading; from initializer import cli;"
        "threading.Thread(target=threading.Event().wait, daemon=True).start(); cli.run()"
    )

    run(bucket.uri("m"), dest, env=env, command=(sys.executable, "-c", with_thread)).ok("0 worker processes")

    assert digests(tree(dest)) == digests(MODEL)


@pytest.mark.parametrize("error", [Unverified("key"), Transient("busy", "wait.", retry_after=3)])
def test_an_error_keeps_its_class_and_fields_between_processes(error):
    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
