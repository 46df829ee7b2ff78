"""Several runs and a server on one volume, which may be NFS, SMB or FUSE."""

import errno
import os
import signal
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

import initializer
from initializer.fs import journal
from initializer.fs.directory import Directory
from initializer.transfer.cache import download_lock
from tests.fs import simulated
from tests.fs.test_live import update
from tests.support.background import Background, expire_after
from tests.support.command import IMPATIENT, MANIFEST, Exit, published, tree, write_tree
from tests.support.minio import is_download
from tests.support.proxy import ALWAYS, Stall
from tests.support.quick import quick
from tests.support.samples import tar_of
from tests.support.stand_ins import s3_error
from tests.support.tools import wait_until

LOCK = ".initializer-lock"
VERSIONS = [
    {"top": b"1", "sub/a.txt": b"same", "sub/b.txt": b"1", "gone/1/w": b"1"},
    {"top": b"22", "sub/a.txt": b"same", "sub/b.txt": b"22", "gone/1/w": b"22"},
    {"top": b"333", "sub/a.txt": b"same", "sub/b.txt": b"333", "added/1/w": b"333"},
]
SHORT_EXPIRY = partial(expire_after, 0.5)
NO_LOCKS = [simulated.no_flock, simulated.flock_always_granted, simulated.flock_local_to_the_node]
SERVER_LOCKS = [simulated.nfs_locks, simulated.smb_locks]


@pytest.fixture
def sources(tmp_path_factory) -> list[Path]:
    return [write_tree(tmp_path_factory.mktemp("source"), version) for version in VERSIONS]


def directories(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if path.is_dir())


def stop_before(step: str, action: str = "replace") -> None:
    """In a fork: freeze once, before publishing begins or between two of its renames."""
    original = getattr(journal, step)

    def stopping(*arguments: object) -> object:
        if step == "apply" or arguments[2].action == action:
            setattr(journal, step, original)
            os.write(2, b"freezing\n")
            os.kill(os.getpid(), signal.SIGSTOP)
        return original(*arguments)

    setattr(journal, step, stopping)


def stalled(bucket, proxy, dest: Path, *before: Callable[[], object]) -> Background:
    """A run that has fetched all of the first version but for one file."""
    bucket.put(VERSIONS[0], "m")
    stall = proxy.add(Stall(), lambda request: is_download(request) and request.path.endswith("/top"))
    running = Background(bucket.uri("m"), dest, env=bucket.env(proxy.url), before=before)

    def is_stalled() -> bool:
        return stall.hits and any(path.read_text().count("\n") == 3 for path in dest.glob(".*finished"))

    wait_until(lambda: running.finished or is_stalled(), "the first run's downloads")
    return running


@pytest.mark.parametrize("volume", NO_LOCKS + SERVER_LOCKS)
def test_replicas_take_turns(bucket, proxy, sources, dest, volume) -> None:
    with (
        stalled(bucket, proxy, dest, volume, SHORT_EXPIRY) as first,
        Background(sources[2], dest, before=[volume]) as second,
    ):
        second.wait_for("waiting for process")
        signs_of_life = set()
        wait_until(lambda: signs_of_life.add((dest / LOCK).read_bytes()) or len(signs_of_life) > 2, "beats")
        assert (directories(dest), second.finished) == ([], False)
        proxy.release()

        first.wait().ok()
        second.wait().ok()

    assert tree(dest) == VERSIONS[2]


@pytest.mark.parametrize("volume", [simulated.no_flock, simulated.flock_local_to_the_node, *SERVER_LOCKS])
def test_a_killed_holder_is_outlived_and_resumed_if_it_is_known_to_be_dead(bucket, proxy, dest, volume):
    stalled(bucket, proxy, dest, volume).close()
    assert directories(dest) == []
    proxy.forget()

    with Background(bucket.uri("m"), dest, env=bucket.env(proxy.url), before=[volume, SHORT_EXPIRY]) as rerun:
        result = rerun.wait().ok()

    assert tree(dest) == VERSIONS[0]
    outcome = ("has been silent" in result.output, len(proxy.seen(is_download)))
    assert outcome == ((False, 1) if volume in SERVER_LOCKS else (True, 4))


@pytest.mark.parametrize(
    ("volume", "step"),
    [
        (simulated.no_flock, "apply"),
        (simulated.flock_local_to_the_node, "_perform"),
        (simulated.nfs_locks, "_perform"),
    ],
)
def test_a_holder_that_lost_its_lease_changes_nothing(sources, dest, volume, step) -> None:
    quick(str(sources[0]), dest).ok()

    with Background(sources[1], dest, before=[volume, SHORT_EXPIRY, partial(stop_before, step)]) as frozen:
        frozen.wait_for("freezing")
        with Background(sources[2], dest, before=[volume, SHORT_EXPIRY]) as second:
            second.wait().ok("has been silent")
        frozen.send(signal.SIGCONT)

        frozen.wait().fails(Exit.BAD_DESTINATION, "lost its lease", "Fix:")

    assert (tree(dest), initializer.verify(dest).ok) == (VERSIONS[2], True)


def test_a_run_whose_mutex_was_deleted_does_not_publish(bucket, proxy, dest) -> None:
    with stalled(bucket, proxy, dest) as running:
        (dest / LOCK).unlink()
        proxy.release()

        running.wait().fails(Exit.BAD_DESTINATION, "lost its lease")

    assert os.listdir(dest) == []


def test_pods_with_no_flock_fetch_an_object_into_their_cache_once(bucket, proxy, tmp_path) -> None:
    bucket.put({"w": b"weights"})
    stall = proxy.add(Stall(), is_download)
    env, before = bucket.env(proxy.url) | {"STORAGE_CACHE": tmp_path / "cache"}, [simulated.no_flock]

    with Background(bucket.uri("w"), tmp_path / "first", env=env, before=before) as first:
        wait_until(lambda: stall.hits, "the first download")
        with Background(bucket.uri("w"), tmp_path / "second", env=env, before=before) as second:
            second.wait_for("waiting for process")
            proxy.release()
            first.wait().ok()
            second.wait().ok("the cache supplied 1")

    assert os.listdir(tmp_path / "cache/v1/locks") == []


def test_the_cache_takes_over_a_mutex_that_a_killed_pod_left(bucket, proxy, tmp_path, dest, monkeypatch):
    bucket.put({"w": b"weights"})
    stall = proxy.add(Stall(), is_download)
    env = bucket.env(proxy.url) | {"STORAGE_CACHE": tmp_path / "cache"}
    with Background(bucket.uri("w"), tmp_path / "killed", env=env, before=[simulated.no_flock]):
        wait_until(lambda: stall.hits, "the first download")
    monkeypatch.setattr(download_lock, "_SILENT_SECONDS", 0.2)

    quick(bucket.uri("w"), dest, env).ok("is stuck")

    assert (tree(dest), os.listdir(tmp_path / "cache/v1/locks")) == ({"w": b"weights"}, [])


def test_a_cache_on_smb_keeps_an_object_that_is_being_read(bucket, tmp_path, dest, monkeypatch) -> None:
    bucket.put({"first": b"weights", "second": b"weights"})
    env = bucket.env() | {"STORAGE_CACHE": tmp_path / "cache"}
    quick(bucket.uri("first"), tmp_path / "earlier", env).ok()
    reader = simulated.OpenFiles("cifs", monkeypatch.setattr, *tmp_path.glob("cache/v1/objects/*"))

    quick(bucket.uri("second"), dest, env).ok()
    reader.close()

    quick(bucket.uri("second"), tmp_path / "later", env).ok("the cache supplied 1")


@pytest.mark.parametrize("live", [False, True], ids=["download", "watch"])
@pytest.mark.parametrize("kind", ["nfs", "cifs"])
def test_updates_go_on_while_a_server_holds_files_open(sources, tmp_path, dest, monkeypatch, kind, live):
    deliver = update if live else partial(initializer.download, env={})
    deliver(sources[0], dest)
    held = (dest / path for path in ("top", "sub/b.txt", "gone/1/w", MANIFEST))
    reader = simulated.OpenFiles(kind, monkeypatch.setattr, *held)
    missed, rename = set(), os.rename

    def observed(*arguments: str, **options: int) -> None:
        rename(*arguments, **options)
        missed.update(path for path in ("top", "sub/a.txt", "sub/b.txt") if not (dest / path).exists())

    monkeypatch.setattr(os, "rename", observed)

    deliver(sources[1], dest)
    assert directories(dest) == ["gone", "sub"]
    deliver(sources[2], dest)
    assert directories(dest) == ["added", "sub"]
    reader.close()

    assert missed == (set() if kind == "nfs" else {"top", "sub/b.txt"})
    assert published(dest) == VERSIONS[2]
    deliver(sources[2], dest)
    assert (os.listdir(tmp_path), os.listdir(dest / "added"), tree(dest)) == (["models"], ["1"], VERSIONS[2])


def test_an_update_that_is_undone_never_takes_a_file_away(sources, dest, monkeypatch) -> None:
    quick(str(sources[0]), dest).ok()
    missed, rename = set(), os.rename

    def failing(old: str, new: str, **options: int) -> None:
        if old.endswith(".manifest"):
            raise simulated.os_error(errno.EIO)
        rename(old, new, **options)
        missed.update(path for path in VERSIONS[0] if not (dest / path).exists())

    monkeypatch.setattr(os, "rename", failing)

    quick(str(sources[1]), dest).fails(Exit.BAD_DESTINATION)

    assert (missed, published(dest)) == (set(), VERSIONS[0])


def test_watch_works_where_the_volume_chooses_the_owner(sources, tmp_path, dest, monkeypatch) -> None:
    monkeypatch.setattr(os, "geteuid", lambda: 54321)

    for source in sources:
        update(source, dest)

    assert (os.listdir(tmp_path), tree(dest)) == (["models"], VERSIONS[2])


def test_a_fuse_mount_with_no_write_cache_is_named(sources, dest, monkeypatch) -> None:
    def refuse(*_: object) -> None:
        raise simulated.os_error(errno.EPERM)

    simulated.mount_as("fuse.rclone", patch=monkeypatch.setattr)
    monkeypatch.setattr(os, "pwrite", refuse)

    result = quick(str(sources[0]), dest).fails(Exit.BAD_DESTINATION, "--vfs-cache-mode writes")

    assert ("fsGroup" in result.output, os.listdir(dest)) == (False, [])


def test_a_run_that_has_published_exits_0_although_its_last_sync_fails(sources, dest, monkeypatch) -> None:
    def sync(*_: object) -> None:
        if (dest / MANIFEST).exists():
            raise simulated.os_error(errno.EPERM)

    monkeypatch.setattr(Directory, "sync", sync)

    quick(str(sources[0]), dest).ok("power cut")

    assert tree(dest) == VERSIONS[0]


def test_a_run_that_fails_on_the_network_leaves_no_directory_and_is_resumed(bucket, proxy, dest) -> None:
    bucket.put(VERSIONS[0], "m")
    outage = proxy.add(s3_error(503, "SlowDown"), lambda request: request.path.endswith("/top"), times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url) | IMPATIENT).fails(Exit.UNAVAILABLE)

    assert directories(dest) == []
    proxy.remove(outage)
    proxy.forget()
    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()
    assert (tree(dest), len(proxy.seen(is_download))) == (VERSIONS[0], 1)


@pytest.mark.parametrize("umask", [0o077, 0o027, 0o022, 0o002], ids=oct)
def test_the_umask_holds(tmp_path: Path, umask: int) -> None:
    plain = write_tree(tmp_path / "plain", VERSIONS[0])
    packed = write_tree(tmp_path / "packed", {"m.tar": tar_of(VERSIONS[0])})
    volume = tmp_path / "volume"

    with Background(plain, volume / "a", packed, volume / "b", before=[partial(os.umask, umask)]) as running:
        running.wait().ok()

    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [volume, *volume.rglob("*")]}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_journal_that_cannot_be_undone_gives_no_right_to_a_strangers_file(sources, tmp_path, dest) -> None:
    quick(str(sources[0]), dest).ok()
    write_tree(
        dest, {"top": b"the user's", ".initializer-work.journal": b"", ".initializer-work.manifest": b""}
    )
    (dest / MANIFEST).rename(dest / ".initializer-work.old-manifest")

    quick(str(write_tree(tmp_path / "next", {"w": b"new"})), dest).ok("cannot be undone")

    assert tree(dest) == {"w": b"new", "top": b"the user's"}


def test_a_model_on_a_full_network_volume_is_still_up_to_date(sources, dest, monkeypatch) -> None:
    def refuse(*_: object) -> None:
        raise simulated.os_error(errno.EDQUOT)

    quick(str(sources[0]), dest).ok()
    simulated.mount_as("nfs4", "local_lock=none", patch=monkeypatch.setattr)
    monkeypatch.setattr(os, "pwrite", refuse)

    quick(str(sources[0]), dest).ok("up to date")

    assert tree(dest) == VERSIONS[0]


def test_what_a_user_saves_after_an_interrupted_update_is_not_undone_with_it(sources, dest) -> None:
    quick(str(sources[0]), dest).ok()
    with Background(sources[2], dest, before=[partial(stop_before, "_perform", "prune")]) as interrupted:
        interrupted.wait_for("freezing")
    saved = {"top": b"replaced", "added/1/w": b"trained", "added/notes": b"new"}
    for path in (write_tree(dest, saved) / name for name in saved):
        os.utime(path, (2**32, 2**32))

    quick(str(sources[0]), dest).ok("undoing", "moved added/1/w to .initializer-kept-")

    assert published(dest) == VERSIONS[0]
    assert sorted(path.read_bytes() for path in dest.glob(".initializer-*")) == sorted(saved.values())


def test_a_strangers_file_that_cannot_be_moved_back_is_kept(sources, dest) -> None:
    update(sources[0], dest)
    write_tree(dest, {"sub/theirs/notes": b"first"})
    stop = partial(stop_before, "_perform", "exchange")
    with Background(sources[1], dest, live=True, before=[stop]) as interrupted:
        interrupted.wait_for("freezing")
    write_tree(dest, {"sub/theirs/other": b"second"})

    update(sources[1], dest)

    assert published(dest) == VERSIONS[1] | {"sub/theirs/other": b"second"}
    assert [path.read_bytes() for path in dest.glob(".initializer-*")] == [b"first"]
