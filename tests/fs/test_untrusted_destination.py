"""Whatever lies in DEST, no link in it is followed and nothing outside it changes."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from initializer import BadConfig, Settings
from initializer.fs.directory import Directory
from initializer.fs.files import volume_error
from initializer.fs.previous import PreviousModel
from initializer.fs.staging import create_file
from initializer.fs.workspace import Workspace
from tests.support.command import MANIFEST, Exit, published, write_tree
from tests.support.quick import quick

WORK = ".initializer-work"
MODEL = {"a": b"1", "sub/b": b"2"}


@pytest.fixture
def outside(tmp_path: Path) -> Iterator[Path]:
    directory = write_tree(tmp_path / "outside", {"b": b"2", "theirs": b"untouched"})

    def state() -> dict[Path, object]:
        found = (directory, *directory.rglob("*"))
        return {p: (p.stat().st_mode, p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in found}

    before = state()
    yield directory
    assert state() == before


PLANTS = {
    "link-to-folder": lambda path, outside: path.symlink_to(outside),
    "link-to-file": lambda path, outside: path.symlink_to(outside / "theirs"),
    "dangling-link": lambda path, outside: path.symlink_to(outside / "new"),
    "hard-link": lambda path, outside: path.hardlink_to(outside / "theirs"),
    "fifo": lambda path, _: os.mkfifo(path),
}
IN_WORK = [
    "spans",
    "finished",
    "journal",
    "manifest",
    "old-manifest",
    "leftovers",
    "made-0",
    "new-0",
    "scratch",
]


@pytest.mark.parametrize("plant", PLANTS)
@pytest.mark.parametrize(
    "name", ["a", MANIFEST, ".initializer-lock", WORK, *(f"{WORK}/{n}" for n in IN_WORK)]
)
def test_anything_at_a_name_that_we_use_is_replaced(tmp_path, dest, outside, name, plant):
    (dest / name).parent.mkdir(exist_ok=True)
    PLANTS[plant](dest / name, outside)

    quick(str(write_tree(tmp_path / "m", MODEL)), dest).ok()

    assert published(dest) == MODEL
    kept = [".initializer-kept-1-a.kept"] if (name, plant) == ("a", "hard-link") else []
    assert sorted(os.listdir(dest)) == [*kept, MANIFEST, "a", "sub"]


def test_a_published_directory_that_became_a_link_is_neither_reused_nor_emptied(tmp_path, dest, outside):
    source = write_tree(tmp_path / "m", MODEL)
    quick(str(source), dest).ok()
    (dest / "sub/b").unlink()
    (dest / "sub").rmdir()
    (dest / "sub").symlink_to(outside)

    quick(str(source), dest).fails(Exit.BAD_DESTINATION, "is a link")
    quick(str(write_tree(tmp_path / "next", {"a": b"3"})), dest).ok()

    assert (dest / "sub").is_symlink()


def test_a_link_that_replaces_the_work_directory_during_a_run_is_not_followed(tmp_path, dest, outside):
    with Workspace(str(dest), live=True) as workspace:
        (tmp_path / f".models{WORK}").rename(tmp_path / "moved")
        (tmp_path / f".models{WORK}").symlink_to(outside)

        os.close(create_file(workspace.area.location("theirs")))
        workspace.generated_files.write([b"1"])

        assert sorted(path.suffix for path in (tmp_path / "moved").iterdir()) == [".made-0", ".theirs"]


def test_a_manifest_dated_in_the_future_does_not_hide_an_edit(tmp_path, dest):
    quick(str(write_tree(tmp_path / "m", MODEL)), dest).ok()
    os.utime(dest / MANIFEST, (2**33, 2**33))
    while (dest / "a").stat().st_ctime_ns <= (dest / MANIFEST).stat().st_ctime_ns:
        (dest / "a").write_bytes(b"X")

    with Workspace(str(dest)) as workspace:
        old = PreviousModel(workspace, Settings())
        assert {file.path: old.is_intact(file) for file in old.files()} == {"a": False, "sub/b": True}


def test_a_tree_is_removed_without_following_its_links(tmp_path, outside):
    write_tree(tmp_path / "tree", {"x/y/file": b"1"})
    (tmp_path / "tree/x/link").symlink_to(outside)

    with Directory.open(str(tmp_path)) as directory:
        assert directory.status("tree/x/link/theirs") is None
        directory.remove("tree")

    assert os.listdir(tmp_path) == ["outside"]


def test_a_shortage_of_descriptors_is_not_blamed_on_permissions():
    error = volume_error(OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "/mnt/models")

    assert isinstance(error, BadConfig)
    assert "ulimit -n" in error.fix
    assert "fsGroup" not in str(error)
