"""modelscope://, on a stand-in."""

from collections.abc import Iterator
from pathlib import Path

import pytest

import initializer
from initializer.core.errors import UnsafeContent
from initializer.sources.hubs import modelscope
from tests.support import hubs
from tests.support.command import Exit, manifest, run, tree
from tests.support.proxy import Call, FaultProxy, Status

URI = f"modelscope://{hubs.REPOSITORY}"
MODEL = {"notes.txt": b"text", "weights.bin": b"weights"}


@pytest.fixture
def hub() -> hubs.ModelScope:
    hub = hubs.ModelScope()
    hub.commit(MODEL)
    return hub


@pytest.fixture
def front(hub: hubs.ModelScope) -> Iterator[FaultProxy]:
    with FaultProxy(hub) as proxy:
        yield proxy


@pytest.fixture
def env(front: FaultProxy) -> dict[str, str | None]:
    return {"MODELSCOPE_ENDPOINT": front.url, "MODELSCOPE_API_TOKEN": hubs.TOKEN}


def test_a_revision_is_delivered_and_its_whole_commit_recorded(
    hub: hubs.ModelScope, env: dict, dest: Path
) -> None:
    commit = hub.commit({"weights.bin": b"tagged"}, "v1.0")

    run(f"{URI}:v1.0", dest, env=env).ok()

    assert tree(dest) == {"weights.bin": b"tagged"}
    assert manifest(dest)["sources"][0]["revision"] == commit


def test_a_listing_that_is_silently_cut_off_is_completed(hub: hubs.ModelScope, env: dict) -> None:
    paths = [f"data/{folder}/{number}.txt" for folder in "ab" for number in range(1600)] + ["weights.bin"]
    hub.commit(dict.fromkeys(paths, b"x"))

    plan = run("plan", "--json", URI, env=env).ok().json()

    assert sorted(file["path"] for file in plan["files"]) == sorted(paths)


def test_a_folder_too_long_to_list_fails(hub: hubs.ModelScope, env: dict, dest: Path) -> None:
    hub.commit({f"data/{number}.txt": b"x" for number in range(3001)})

    run(URI, dest, env=env).fails(Exit.UNSAFE_CONTENT, "only 3000", "/data").left_unpublished(dest)


def test_without_a_commit_a_change_is_seen_by_listing_again(
    hub: hubs.ModelScope, front: FaultProxy, env: dict, dest: Path
) -> None:
    hub.names_its_commit = False
    newer = {"notes.txt": b"newer", "weights.bin": b"newer"}
    front.add(Call(lambda _: hub.commit(newer)), lambda request: "FilePath" in request.query)

    run(URI, dest, env=env).ok()

    assert tree(dest) == newer


def test_the_second_site_is_asked_if_the_first_lacks_the_model(
    front: FaultProxy, dest: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    with FaultProxy(hubs.ModelScope("acme/other")) as first:
        monkeypatch.setattr(modelscope, "_SITES", (first.url, front.url))

        initializer.download(URI, str(dest), env={"MODELSCOPE_API_TOKEN": hubs.TOKEN})

    assert [request.status for request in first.seen()] == [404]
    assert tree(dest) == MODEL


def test_failures_name_their_cause(front: FaultProxy, env: dict, dest: Path) -> None:
    run("modelscope://no-name", dest, env=env).fails(Exit.BAD_CONFIG, "modelscope://owner/name")
    run(URI, dest, env=env | {"MODELSCOPE_API_TOKEN": None}).fails(Exit.DENIED, "MODELSCOPE_API_TOKEN")
    front.add(Status(200, body=b'{"Success": false, "Message": "no such model"}'))
    run(URI, dest, env=env).fails(Exit.NOT_FOUND, "no such model").left_unpublished(dest)


def test_a_lock_brings_back_its_commit(hub: hubs.ModelScope, env: dict, dest: Path, tmp_path: Path) -> None:
    run("lock", URI, "--output", tmp_path / "lock", env=env).ok()
    hub.commit({"weights.bin": b"newer"})

    run(URI, dest, "--lock", tmp_path / "lock", env=env).ok()

    assert tree(dest) == MODEL


def test_a_folder_that_lists_itself_is_not_entered_for_ever(front: FaultProxy, env: dict, dest: Path) -> None:
    def listing(request: hubs.Request) -> hubs.Reply:
        count = 3000 if request.query["Recursive"] == "True" else 1
        return hubs.json_reply({"Data": {"Files": [{"Type": "tree", "Path": "again"}] * count}})

    front.upstream = listing

    with pytest.raises(UnsafeContent, match="again in /again"):
        initializer.download(URI, str(dest), env=env)
