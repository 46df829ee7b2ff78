"""Bytes that we did not write are never destroyed, and no rerun takes an edited file for ours."""

import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import initializer
from initializer.fs import previous
from tests.fs.mounting import with_mounts
from tests.support.command import MANIFEST, Exit, manifest, published, run, tree, write_tree
from tests.support.quick import quick
from tests.support.warm import forked

MODEL = {"README.md": b"ours", "sub/w.bin": b"weights"}


def kept(dest: Path) -> list[bytes]:
    return sorted(file.read_bytes() for file in dest.glob(".initializer-kept-*.kept"))


@pytest.fixture
def source(tmp_path: Path) -> str:
    return str(write_tree(tmp_path / "source", MODEL))


def test_a_users_file_at_one_of_our_paths_is_moved_aside_each_time(source, dest):
    for number in (1, 2):
        write_tree(dest, {"README.md": b"notes %d" % number})
        quick(source, dest).ok(f"moved README.md to {dest}/.initializer-kept-{number}-README.md.kept")

    assert (published(dest), kept(dest)) == (MODEL, [b"notes 1", b"notes 2"])
    assert initializer.verify(dest).ok
    quick(source, dest).ok("is up to date")


@pytest.mark.parametrize("live", [False, True], ids=["once", "live"])
@pytest.mark.parametrize(
    "new", [{"other": b"new"}, {"sub": b"a file"}, {"sub/w.bin/part": b"below"}], ids=min
)
def test_weights_saved_over_ours_outlast_another_model_and_leave_no_directory(
    tmp_path, source, dest, new, live
):
    quick(source, dest).ok()
    write_tree(dest, {"sub/w.bin": b"trained"})

    forked(write_tree(tmp_path / "new", new), dest, live=live).ok("sub%2Fw.bin.kept")

    assert (published(dest), kept(dest)) == (new, [b"trained"])
    assert (dest / "sub").is_dir() == ("sub/w.bin/part" in new)


def test_identical_files_stay_in_place_with_no_copy(source, dest):
    inode = (write_tree(dest, MODEL) / "sub/w.bin").stat().st_ino

    quick(source, dest).ok()

    assert (tree(dest), (dest / "sub/w.bin").stat().st_ino) == (MODEL, inode)


def test_long_paths_that_end_alike_get_names_of_their_own(tmp_path, dest):
    names = [f"{top}/{'é' * 120}/{'w' * 255}" for top in "ab"]
    write_tree(dest, {name: name[0].encode() for name in names})

    quick(str(write_tree(tmp_path / "m", dict.fromkeys(names, b"ours"))), dest).ok()

    assert kept(dest) == [b"a", b"b"]


@pytest.mark.parametrize("live", [False, True], ids=["once", "live"])
def test_no_kill_loses_a_users_file_or_keeps_it_twice(tmp_path, source, live):
    """A live update has three times as many steps, and test_live.py tries each of them."""
    for point in itertools.count(1, 3 if live else 1):
        dest = write_tree(tmp_path / f"pod-{point}/models", {"sub/w.bin": b"trained"})
        result = forked(source, dest, kill_at=point, live=live)
        quick(source, dest).ok()
        assert (published(dest), kept(dest)) == (MODEL, [b"trained"])
        if result.code != -signal.SIGKILL:
            break
    result.ok()


def test_a_damaged_manifest_still_tells_our_files_from_the_users(tmp_path, source, dest):
    quick(source, dest).ok()
    write_tree(dest, {MANIFEST: (dest / MANIFEST).read_bytes()[1:], "README.md": b"notes"})

    quick(str(write_tree(tmp_path / "new", {"a": b"new"})), dest).ok("is damaged")

    assert (published(dest), kept(dest)) == ({"a": b"new"}, [b"notes"])
    assert not (dest / "sub").exists()


def test_a_destination_is_put_back_if_a_later_one_cannot_be_published(tmp_path, source):
    one, two, new = tmp_path / "one", tmp_path / "two", write_tree(tmp_path / "new", {"README.md": b"new"})
    for dest in (one, two):
        quick(source, dest).ok()
    write_tree(one, {"README.md": b"notes"})
    before = (published(one), manifest(one))

    result = run(new, one, new, two, command=with_mounts(f"mount --bind {two}/README.md {two}/README.md"))

    result.fails(Exit.BAD_DESTINATION, "busy")
    assert (published(one), manifest(one), published(two), kept(one)) == (*before, MODEL, [])


COPIES = {
    "cp-r": "cp -r {0} {1}",
    "cp-a": "cp -a {0} {1}",
    "tar": "mkdir {1} && tar -C {0} -c . | tar -C {1} -x",
    "tar-without-dates": "mkdir {1} && tar -C {0} -c . | tar -C {1} -xm",
}


@pytest.fixture
def hashed(monkeypatch) -> list[object]:
    """A list that gains an item for each published file that is hashed again."""
    calls: list[object] = []
    original = previous.sha256_of_chunks
    monkeypatch.setattr(previous, "sha256_of_chunks", lambda c: calls.append(c) or original(c))
    return calls


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("edited", [True, False], ids=["edited", "unchanged"])
def test_a_copied_destination_is_hashed_once(tmp_path, source, dest, hashed, copy, edited):
    quick(source, dest).ok()
    write_tree(dest, {"sub/w.bin": b"WEIGHTS"} if edited else {})
    subprocess.run(COPIES[copy].format(dest, twin := tmp_path / "twin"), shell=True, check=True)
    # Whatever the order of the copy, the manifest is then its newest file.
    while (twin / MANIFEST).stat().st_ctime_ns <= max(p.stat().st_ctime_ns for p in twin.rglob("*.*n")):
        os.utime(twin / MANIFEST) if copy in ("cp-r", "tar-without-dates") else (twin / MANIFEST).chmod(0o644)

    quick(source, twin).ok("is ready" if edited else "is up to date")

    assert (published(twin), kept(twin)) == (MODEL, [b"WEIGHTS"] * edited)
    hashed.clear()
    quick(source, twin).ok("is up to date")
    assert hashed == []


def test_an_edit_is_seen_although_the_clock_was_set_back(source, dest):
    """The manifest then has a later date than the edit. It is moved by whole seconds, to keep its stamp."""
    quick(source, dest).ok()
    stamped = (dest / MANIFEST).stat().st_mtime_ns
    write_tree(dest, {"sub/w.bin": b"WEIGHTS"})
    while (dest / MANIFEST).stat().st_ctime_ns <= (dest / "sub/w.bin").stat().st_ctime_ns:
        os.utime(dest / MANIFEST, ns=(stamped, stamped + 3600 * 10**9))

    quick(source, dest).ok()

    assert (published(dest), kept(dest)) == (MODEL, [b"WEIGHTS"])


def test_a_volume_that_refuses_to_set_times_still_shows_an_edit_in_a_copy(
    tmp_path, source, dest, monkeypatch
):
    def refuse(*_: object) -> None:
        raise PermissionError

    monkeypatch.setattr(previous, "_set_mtime", refuse)
    quick(source, dest).ok()
    write_tree(dest, {"sub/w.bin": b"WEIGHTS"})
    twin = shutil.copytree(dest, tmp_path / "twin", copy_function=shutil.copyfile)
    while (twin / MANIFEST).stat().st_ctime_ns <= (twin / "sub/w.bin").stat().st_ctime_ns:
        os.utime(twin / MANIFEST)

    quick(source, twin).ok()

    assert (published(twin), kept(twin)) == (MODEL, [b"WEIGHTS"])
