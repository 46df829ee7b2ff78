"""An update that cannot be made leaves the old model, and nothing that it leaves can block a rerun."""

import json
import os
import shutil
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

import initializer
from initializer.fs.journal import Action
from tests.fs.mounting import SHELL_COMMAND, in_namespace, unprivileged, with_mounts
from tests.support.command import MANIFEST, Exit, manifest, published, run, tree, write_tree
from tests.support.documents import SEEDED, json_values
from tests.support.quick import quick
from tests.support.samples import tar_of

WORK = ".initializer-work"


@pytest.mark.parametrize("shortage", ["nr_inodes=30", "size=104k"])
def test_a_volume_too_small_for_the_new_directories_keeps_the_old_model(
    tmp_path: Path, dest: Path, shortage: str
) -> None:
    old = write_tree(tmp_path / "old", {"s/a": b"old"})
    new = write_tree(
        tmp_path / "new", {f"{number}/x/y/z": b"new" for number in range(23 if "size" in shortage else 9)}
    )
    script = f"""
        mount -t tmpfs -o {shortage} volume {dest} && {SHELL_COMMAND} {old} {dest} || exit 99
        {SHELL_COMMAND} {new} {dest}; echo "update: $?"
        cd {dest}; find . -mindepth 1 | sort; cd /
        {SHELL_COMMAND} {old} {dest}
    """

    result = run(command=in_namespace(script)).ok("is up to date")

    assert result.stdout.split("\n") == [f"update: {Exit.NO_SPACE:d}", f"./{MANIFEST}", "./s", "./s/a", ""]


def test_a_uid_that_cannot_remove_an_old_file_is_refused_before_any_change(
    tmp_path: Path, dest: Path
) -> None:
    old = write_tree(tmp_path / "old", {"s/a": b"old", "b": b"old"})
    quick(str(old), dest).ok()
    dest.chmod(0o777)
    (dest / "s").chmod(0o555)
    changed_at = (dest / MANIFEST).stat().st_ctime_ns

    result = run(write_tree(tmp_path / "new", {"b": b"new"}), dest, command=unprivileged())

    result.fails(Exit.BAD_DESTINATION, f"{dest}/s cannot be written")
    assert published(dest) == {"s/a": b"old", "b": b"old"}
    assert (dest / MANIFEST).stat().st_ctime_ns == changed_at
    run(old, dest, command=unprivileged()).ok("is up to date")


def test_a_work_directory_that_another_uid_left_does_not_block(tmp_path: Path, dest: Path) -> None:
    write_tree(dest / WORK, {"objects/a": b"theirs", "spans": b"", "journal": b"{", "manifest": b""})
    for directory in (dest / WORK / "objects", dest / WORK):
        directory.chmod(0o555)
    dest.chmod(0o777)

    run(write_tree(tmp_path / "m", {"a": b"1"}), dest, command=unprivileged()).ok("remove it by hand")

    assert published(dest) == {"a": b"1"}


def test_a_file_that_cannot_be_moved_has_the_update_undone(tmp_path: Path, dest: Path) -> None:
    """No check foresees this one: a file is a mount point, as one from a ConfigMap is."""
    old = {"a": b"old", "gone/b": b"old", "z": b"old"}
    quick(str(write_tree(tmp_path / "old", old)), dest).ok()
    new = write_tree(tmp_path / "new", {"a": b"new", "added/c": b"new", "z": b"new"})

    result = run(new, dest, command=with_mounts(f"mount --bind {dest}/z {dest}/z"))

    result.fails(Exit.BAD_DESTINATION, "busy")
    assert published(dest) == old
    assert initializer.verify(dest).ok


JOURNALS = {
    "empty": b"",
    "deep": b"[" * 100_000,
    "not-steps": b'[1, 2]\n{"a": 1}\n',
    "outside": b'["withdraw", "old-0", "../outside/theirs", 0]\n["add", "x", "../outside/theirs", 0]\n',
    "through-a-link": b'["add", "x", "link/theirs", 0]\n["prune", "old-0", "link/made", 0]\n',
    "impossible": b'["prune", "old-0", "no/such/folder", 0]\n',
    "surrogate": b'["prune", "old-0", "\\ud800", 0]\n',
}


@pytest.mark.parametrize("name", JOURNALS)
def test_no_journal_blocks_a_rerun_or_reaches_outside(tmp_path: Path, dest: Path, name: str) -> None:
    outside = write_tree(tmp_path / "outside", {"theirs": b"untouched"})
    quick(str(write_tree(tmp_path / "old", {"a": b"old", "gone/b": b"old"})), dest).ok()
    write_tree(dest / WORK, {"journal": JOURNALS[name], "manifest": b""})
    (dest / MANIFEST).rename(dest / WORK / "old-manifest")
    (dest / "link").symlink_to(outside)

    quick(str(write_tree(tmp_path / "new", {"a": b"new"})), dest).ok()

    assert sorted(os.listdir(dest)) == [MANIFEST, "a", "link"]
    assert os.listdir(outside) == ["theirs"]


NAMES = (
    "a",
    "gone",
    "gone/b",
    "link",
    "link/theirs",
    "../outside/theirs",
    "old-manifest",
    "journal",
    "old-a",
)
STEPS = st.tuples(st.sampled_from(get_args(Action)), *[st.sampled_from(NAMES)] * 2, st.just(0))


@SEEDED
@given(st.lists(STEPS, max_size=4) | st.lists(json_values("remove", "path", "sha256", *NAMES), max_size=2))
def test_no_generated_journal_blocks_a_rerun_or_reaches_outside(tmp_path_factory, lines) -> None:
    top = tmp_path_factory.mktemp("journal")
    outside, dest = write_tree(top / "outside", {"theirs": b"untouched"}), top / "dest"
    quick(str(write_tree(top / "old", {"a": b"old", "gone/b": b"old"})), dest).ok()
    write_tree(
        dest / WORK, {"journal": "".join(f"{json.dumps(line)}\n" for line in lines).encode(), "manifest": b""}
    )
    (dest / MANIFEST).rename(dest / WORK / "old-manifest")
    (dest / "link").symlink_to(outside)

    quick(str(write_tree(top / "new", {"fresh": b"new"})), dest).ok()

    assert ((dest / "fresh").read_bytes(), tree(outside)) == (b"new", {"theirs": b"untouched"})


def test_a_journal_that_was_never_begun_leaves_the_model_alone(tmp_path: Path, dest: Path) -> None:
    quick(str(write_tree(tmp_path / "old", {"a": b"old"})), dest).ok()
    write_tree(dest / WORK, {"journal": b'["replace", "since-deleted", "a", 0]\n', "manifest": b""})

    quick(str(tmp_path / "typo"), dest).fails(Exit.NOT_FOUND)

    assert tree(dest) == {"a": b"old"}


def test_an_update_that_the_first_release_left_half_done_is_cleared_up(tmp_path: Path, dest: Path) -> None:
    quick(str(write_tree(tmp_path / "new", {"a": b"new", "added/b": b"new"})), dest).ok()
    steps = {"remove": ["gone/c"], "prune": ["gone"], "folders": ["added"], "moves": [["objects/1", "a"]]}
    write_tree(dest, {"gone/c": b"old", "theirs": b"1", f"{WORK}/journal": json.dumps(steps).encode()})
    (dest / MANIFEST).rename(dest / WORK / "manifest")

    quick(str(tmp_path / "typo"), dest).fails(Exit.NOT_FOUND)
    quick(str(write_tree(tmp_path / "later", {"a": b"later"})), dest).ok()

    assert sorted(os.listdir(dest)) == [MANIFEST, "a", "theirs"]


def test_a_file_with_the_same_bytes_stays_in_place(tmp_path: Path, dest: Path) -> None:
    quick(str(write_tree(tmp_path / "old", {"m.tar": tar_of({"same": b"1", "other": b"old"})})), dest).ok()
    inode = (dest / "same").stat().st_ino

    quick(str(write_tree(tmp_path / "new", {"m.tar": tar_of({"same": b"1", "other": b"new"})})), dest).ok()

    assert tree(dest) == {"same": b"1", "other": b"new"}
    assert (dest / "same").stat().st_ino == inode


def test_a_model_1200_levels_deep_lands_and_leaves_with_few_descriptors(tmp_path: Path, dest: Path) -> None:
    deep = "d/" * 1199 + "w"
    source = write_tree(tmp_path / "deep", {"m.tar": tar_of({deep: b"1"})})
    env, command = {"STORAGE_MAX_DEPTH": 2000}, ["prlimit", "--nofile=64", *SHELL_COMMAND.split()]

    try:
        run(source, dest, env=env, command=command).ok()
        assert (dest / deep).read_bytes() == b"1"
        assert [file["path"] for file in manifest(dest)["files"]] == [deep]
        run(write_tree(tmp_path / "flat", {"a": b"1"}), dest, env=env, command=command).ok()

        assert sorted(os.listdir(dest)) == [MANIFEST, "a"]
    finally:
        run("-rf", dest, command=[shutil.which("rm")])  # shutil.rmtree, which pytest uses, recurses.
