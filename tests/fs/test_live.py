"""What a server that is running sees of an update. A kill before each change shows every state in turn."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import pytest

import initializer
from initializer.core.environment import Environment
from initializer.fs import workspace
from initializer.fs.directory import Directory
from initializer.pipeline import steps
from initializer.pipeline.publishing import publish_all
from initializer.pipeline.setup import Job, open_run
from tests.fs.mounting import in_namespace
from tests.support.command import MANIFEST, Exit, published, run, tree, write_tree
from tests.support.quick import quick
from tests.support.warm import forked

OLD = {
    "top": b"old",
    "one/same": b"same",
    "one/1/w": b"old",
    "one/c": b"old",
    "two/w": b"old",
    "gone/w": b"old",
}
NEW = {
    "top": b"new",
    "one/same": b"same",
    "one/2/w": b"new",
    "one/c": b"new",
    "two/w": b"new",
    "added/w": b"new",
}


def update(source: Path, dest: Path) -> None:
    with open_run(Job.of([(str(source), str(dest))], initializer.Settings(), Environment({})), "live") as run:
        publish_all([(run.targets[0], steps.prepare(run, run.targets[0]))])


def under(top: str, files: dict[str, bytes]) -> dict[str, bytes]:
    return {path: content for path, content in files.items() if path.partition("/")[0] == top}


def killed_updates(tmp_path: Path, foreign: dict[str, bytes]):
    """Yields each state of the destination, and then checks that a rerun recovers from it."""
    old, new = write_tree(tmp_path / "old", OLD), write_tree(tmp_path / "new", NEW)
    for point in itertools.count(1):
        dest = tmp_path / f"volume-{point}/models"
        initializer.download(old, dest, env={})
        inode = write_tree(dest, foreign).stat().st_ino
        result = forked(new, dest, kill_at=point, live=True)
        yield dest
        # Both kinds of run take over from a live one.
        update(new, dest) if point % 2 else initializer.download(old, dest, env={})
        assert tree(dest) == (NEW if point % 2 else OLD) | foreign
        assert (os.listdir(dest.parent), dest.stat().st_ino) == (["models"], inode)
        if result.code != -signal.SIGKILL:
            result.ok()
            return


def test_a_subdirectory_changes_in_one_step_and_keeps_its_inode(tmp_path: Path) -> None:
    foreign, seen = {"one/theirs": b"not ours"}, []

    for dest in killed_updates(tmp_path, foreign):
        seen.append(published(dest))
        assert initializer.verify(dest).ok
        assert not any(name.startswith(".initializer-work") for name in os.listdir(dest))

    assert [state for state, _ in itertools.groupby(seen)] == [OLD | foreign, NEW | foreign]


def test_beside_a_foreign_directory_each_top_level_name_changes_in_one_step(tmp_path: Path) -> None:
    for dest in killed_updates(tmp_path, {"one/__pycache__/x": b"not ours", "theirs/y": b"not ours"}):
        files = {path: content for path, content in published(dest).items() if "__pycache__" not in path}
        for top in ("top", "one", "two", "gone", "added"):
            assert under(top, files) in (under(top, OLD), under(top, NEW))


OBSERVED_UPDATE = """
import json, os, sys
from pathlib import Path
from tests.fs.test_live import published, update
old, new, dest = map(Path, sys.argv[1:])
update(old, dest)
states = []
def look(event, details):
    if event in ("os.rename", "os.mkdir", "os.link", "ctypes.dlsym", "open") and not states[-1:] == [None]:
        states.append(None)
        files = {path: content.decode() for path, content in published(dest).items()}
        states[-1] = (sorted(item.name for item in os.scandir(dest) if item.is_dir()), files, str(details[0]))
sys.addaudithook(look)
update(new, dest)
print(json.dumps(states))
"""


def test_in_a_mount_point_no_directory_of_ours_exists_during_the_download(tmp_path: Path, dest: Path) -> None:
    old, new = write_tree(tmp_path / "old", OLD), write_tree(tmp_path / "new", NEW)
    command = [*in_namespace(f'mount -t tmpfs volume {dest} && "$@"'), sys.executable, "-c", OBSERVED_UPDATE]

    states = json.loads(run(old, new, dest, command=command).ok().stdout)

    downloading = [directories for directories, _, subject in states if subject.startswith(str(new))]
    assert downloading
    assert all(directories == ["gone", "one", "two"] for directories in downloading)
    for _, texts, _ in states:
        files = {path: text.encode() for path, text in texts.items()}
        for top in ("top", "one", "two", "gone", "added"):
            assert under(top, files) in (under(top, OLD), under(top, NEW))
    assert (states[-1][0], files) == (["added", "one", "two"], NEW)


@pytest.mark.parametrize("lacking", ["exchange", "links", "a writable parent"])
def test_a_volume_that_lacks_a_feature_is_still_updated(tmp_path, dest, monkeypatch, lacking) -> None:
    def refuse(*_: object, **__: object) -> None:
        raise PermissionError(1, "Operation not permitted")

    if lacking == "exchange":
        monkeypatch.setattr(Directory, "exchange", lambda *_: False)
    elif lacking == "links":
        monkeypatch.setattr(os, "link", refuse)
    else:
        monkeypatch.setattr(workspace, "_can_work_at", lambda *_: False)

    update(write_tree(tmp_path / "old", OLD), dest)
    update(write_tree(tmp_path / "new", NEW), dest)

    assert tree(dest) == NEW
    assert sorted(os.listdir(dest)) == [MANIFEST, "added", "one", "top", "two"]
    assert sorted(os.listdir(tmp_path)) == ["models", "new", "old"]


def test_a_model_that_has_not_changed_is_not_touched(tmp_path: Path, dest: Path) -> None:
    """Triton reloads a model when any time in its directory moves."""
    source = write_tree(tmp_path / "m", OLD)
    update(source, dest)
    before = [(dest / name).stat().st_ctime_ns for name in ("two", "two/w")]

    update(write_tree(source, {"one/c": b"newer", "two/w": OLD["two/w"]}), dest)

    assert tree(dest) == OLD | {"one/c": b"newer"}
    assert [(dest / name).stat().st_ctime_ns for name in ("two", "two/w")] == before


def test_a_model_that_the_server_could_see_outlasts_a_kill_and_a_failed_run(tmp_path: Path) -> None:
    source, visible = write_tree(tmp_path / "first", {"a": b"1", "sub/b": b"2"}), 0
    for step in range(1, 200):
        dest = write_tree(tmp_path / f"pod-{step}/models", {})
        if forked(source, dest, live=True, kill_at=step).code == 0:
            break
        if (dest / MANIFEST).exists():
            visible += 1
            quick(str(tmp_path / "typo"), dest).fails(Exit.NOT_FOUND)
            assert (tree(dest), initializer.verify(dest).ok) == (tree(source), True)

    assert visible > 1
