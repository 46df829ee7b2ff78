"""SIGKILL before each change to the volume, the order of syncs, and runs that meet."""

import itertools
import os
import re
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path

import pytest

import initializer
from tests.support import tools
from tests.support.command import COMMAND, MANIFEST, Exit, manifest, published, run, start, tree, write_tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import ALWAYS, FaultProxy, Stall
from tests.support.samples import KIB, MIB, digests, noise, tar_of
from tests.support.stand_ins import s3_error
from tests.support.warm import FAULT_MARK, forked

FOREIGN = {"theirs.txt": b"not ours", "lost+found/#12": b"the volume's"}
OLD = {"kept": b"same", "changed": b"old", "gone/away": b"old", "was-file": b"old", "was-folder/a": b"old"}
NEW = {"kept": b"same", "changed": b"newer", "added/deep": b"new", "was-file/a": b"new", "was-folder": b"new"}
LATER = {"changed": b"later still", "other": b"later"}


def everything_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def assert_holds_exactly(dest: Path, model: Mapping[str, bytes]) -> None:
    files = {**model, **FOREIGN}
    assert tree(dest) == files
    assert everything_in(dest) == {MANIFEST, *files, *map(os.path.dirname, files)} - {""}
    assert {file["path"]: file["sha256"] for file in manifest(dest)["files"]} == digests(model)


@pytest.mark.parametrize("situation", ["first-run", "update", "update-from-an-archive"])
def test_a_kill_at_any_point_is_recovered_from(tmp_path: Path, situation: str) -> None:
    """Whether the next run wants the same model or another one."""
    packed = situation == "update-from-an-archive"
    old = write_tree(tmp_path / "old", OLD)
    new = write_tree(tmp_path / "new", {"m.tar": tar_of(NEW)} if packed else NEW)
    later = write_tree(tmp_path / "later", LATER)
    states = set()

    for point in itertools.count(1):
        dest, twin = write_tree(tmp_path / f"dest-{point}", FOREIGN), tmp_path / f"twin-{point}"
        if situation != "first-run":
            initializer.download(str(old), str(dest), env={})
        result = forked(new, dest, kill_at=point)
        if result.code != -signal.SIGKILL:
            break
        print(point, result.stderr.splitlines()[-1])

        if (dest / MANIFEST).exists():
            claimed = {file["path"]: file["sha256"] for file in manifest(dest)["files"]}
            assert claimed in (digests(OLD), digests(NEW))
            assert digests(published(dest)) == claimed | digests(FOREIGN)
            states.add("new" if claimed == digests(NEW) else "old")
        else:
            states.add("between")
        shutil.copytree(dest, twin, symlinks=True)
        initializer.download(str(new), str(dest), env={})
        assert_holds_exactly(dest, NEW)
        initializer.download(str(later), str(twin), env={})
        assert_holds_exactly(twin, LATER)

    result.ok()
    assert_holds_exactly(dest, NEW)
    assert states == {"between", "new"} | (set() if situation == "first-run" else {"old"})


@pytest.mark.parametrize("live", [False, True], ids=["once", "live"])
def test_a_failure_at_any_point_leaves_one_whole_model(tmp_path: Path, live: bool) -> None:
    """The old one unless the run exits 0, and a rerun can go back to it."""
    old, new = write_tree(tmp_path / "old", OLD), write_tree(tmp_path / "new", NEW)
    codes = set()

    for point in itertools.count(1):
        dest = write_tree(tmp_path / f"dest-{point}", FOREIGN)
        initializer.download(old, dest, env={})
        result = forked(new, dest, fail_at=point, live=live)
        if FAULT_MARK not in result.output:
            break
        codes.add(result.code)

        assert published(dest) == (OLD if result.code else NEW) | FOREIGN, result.output
        assert initializer.verify(dest).ok
        initializer.download(old, dest, env={})
        assert_holds_exactly(dest, OLD)

    assert {0, Exit.NO_SPACE} <= codes <= {0, Exit.NO_SPACE, Exit.BAD_DESTINATION}


def test_a_kill_while_a_kill_is_being_undone_is_recovered_from(tmp_path: Path) -> None:
    old, new = write_tree(tmp_path / "old", OLD), write_tree(tmp_path / "new", NEW)
    for first in itertools.count(1):
        crashed = write_tree(tmp_path / f"crashed-{first}", FOREIGN)
        initializer.download(old, crashed, env={})
        killed = forked(new, crashed, kill_at=first)
        assert killed.code == -signal.SIGKILL, "the run ended, and was never about to publish its manifest"
        if f"manifest', '{MANIFEST}')" in killed.output:
            break

    for second in itertools.count(1):
        dest = shutil.copytree(crashed, tmp_path / f"dest-{second}", symlinks=True)
        if (result := forked(old, dest, kill_at=second)).code != -signal.SIGKILL:
            break
        initializer.download(old, dest, env={})
        assert_holds_exactly(dest, OLD)

    result.ok("undoing")
    assert second > 10


def test_data_is_synced_before_it_is_visible_and_the_manifest_comes_last(tmp_path: Path, dest: Path) -> None:
    """A kill loses no page cache, so only the order of these calls shows safety from a power cut."""
    run(write_tree(tmp_path / "old", {"a": b"old", "gone": b"old"}), dest).ok()
    new = write_tree(tmp_path / "new", {"a": b"newer", "sub/b": b"added"})
    strace = shutil.which("strace") or tools.conda("strace==7.2") / "bin/strace"
    calls = "trace=/^(f(data)?sync|syncfs|rename.*|unlink.*|p?write(64)?)$"

    run(new, dest, command=[strace, "-fy", "-o", tmp_path / "trace", "-e", calls, *COMMAND]).ok()

    steps = "".join(step_of(line, dest) for line in (tmp_path / "trace").read_text().splitlines())
    first_visible = re.search("[UV]", steps).start()
    assert re.search("w[^w]*s[^w]*$", steps[:first_visible]), (
        f"writes are not synced before publishing: {steps}"
    )
    assert re.fullmatch("U[sw]*s(V|s|w)*V[sw]*sMs+", steps[first_visible:].rstrip("w")), steps


def step_of(line: str, dest: Path) -> str:
    """w: write, s: sync, U: the old manifest goes, V: a visible file changes, M: the manifest comes."""
    match = re.match(r"\d+ +(\w+)\((.*)", line)
    if not match or str(dest) not in line or " = -1 " in line:
        return ""
    call, arguments = match.groups()
    if "sync" in call or "write" in call:
        return "s" if "sync" in call else "w" if arguments.partition(">")[0].count(str(dest)) else ""
    # A removal names one path, and a rename names its source and its target.
    named = [os.path.join(*found) for found in re.findall(r'(?:<([^>]*)>, )?"([^"]*)"', arguments)]
    if str(dest / MANIFEST) in named:
        return "U" if named[0] == str(dest / MANIFEST) else "M"
    return "V" if any(path.startswith(str(dest)) and "/.initializer-" not in path for path in named) else ""


def test_finished_files_survive_a_kill(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    files = {f"part-{number:02}": noise(100 * KIB, number) for number in range(20)}
    bucket.put(files, "m")
    proxy.add(Stall(), lambda request: request.path.endswith("part-19"))

    with start(bucket.uri("m"), dest, env=bucket.env(proxy.url)) as running:
        tools.wait_until(lambda: running.finished or proxy.sent(is_download) == 1900 * KIB, "19 files")
        running.wait_until_idle()
    proxy.forget()
    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests(files)
    assert [request.path.rpartition("/")[2] for request in proxy.seen(is_download)] == ["part-19"]


@pytest.mark.parametrize("meanwhile", ["nothing", "the-object-changes", "the-kept-bytes-rot"])
def test_a_kill_at_ninety_percent(bucket: Bucket, proxy: FaultProxy, dest: Path, meanwhile: str) -> None:
    size = (100 if meanwhile == "nothing" else 30) * MIB
    files = {"w.bin": noise(MIB) * (size // MIB)}
    bucket.put(files, "m")
    stall = proxy.add(Stall(at=size * 9 // 10), is_download)
    with start(bucket.uri("m"), dest, env=bucket.env(proxy.url)) as running:
        tools.wait_until(lambda: running.finished or (stall.hits and proxy.sent() > size * 0.9), "90%")
        running.wait_until_idle()

    if meanwhile == "the-object-changes":
        files = {"w.bin": files["w.bin"][::-1]}
        bucket.put(files, "m")
    elif meanwhile == "the-kept-bytes-rot":
        with max(dest.rglob("*"), key=lambda path: path.stat().st_size).open("r+b") as partial:
            partial.write(b"rot")
    proxy.forget()
    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests(files)
    assert sorted(os.listdir(dest)) == [MANIFEST, "w.bin"]
    if meanwhile == "nothing":
        assert proxy.sent(is_download) <= size / 5


def test_a_failed_update_leaves_the_old_model_whole(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put({"a": b"old", "b": b"old"}, "m")
    run(bucket.uri("m"), dest, env=bucket.env()).ok()
    bucket.put({"a": b"new", "b": b"new"}, "m")
    proxy.add(s3_error(403, "AccessDenied"), lambda request: request.path.endswith("/b"), times=ALWAYS)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).fails(Exit.DENIED)

    assert published(dest) == {"a": b"old", "b": b"old"}
    assert initializer.verify(str(dest)).ok


def test_runs_that_share_a_destination_take_turns(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(OLD, "old")
    bucket.put(NEW, "new")
    write_tree(dest, FOREIGN)
    stall = proxy.add(Stall(), is_download)
    env = bucket.env(proxy.url)

    with start(bucket.uri("old"), dest, env=env) as first:
        tools.wait_until(lambda: first.finished or stall.hits, "the first run's download")
        with (
            start(bucket.uri("new"), dest, env=env) as second,
            start(bucket.uri("new"), dest, env=env) as third,
        ):
            for waiting in (second, third):
                tools.wait_until(
                    lambda run=waiting: run.finished or "waiting" in run.output.lower(), "a wait"
                )
            proxy.release()
            for running in (first, second, third):
                running.wait().ok()

    assert_holds_exactly(dest, NEW)
    assert len(proxy.seen(lambda request: is_download(request) and request.path.endswith("new/changed"))) == 1
