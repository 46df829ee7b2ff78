"""MLflow's artifact proxy, on a stand-in. The conformance suite covers the rest."""

from collections.abc import Iterator
from pathlib import Path

import pytest

import initializer
from initializer.core.errors import UnsafeContent
from tests.support.command import manifest_files, tree
from tests.support.hubs import json_reply
from tests.support.mlflow_stand_in import MlflowStandIn, is_read
from tests.support.proxy import ALWAYS, Call, Cut, FaultProxy, Reply, Status
from tests.support.samples import KIB, noise

URI = "mlflow-artifacts:/1/model"
MODEL = {"notes.txt": b"text", "empty": b"", "data/weights.bin": noise(100 * KIB)}


@pytest.fixture
def front() -> Iterator[FaultProxy]:
    with FaultProxy() as proxy:
        yield proxy


def serve(front: FaultProxy, **options: bool) -> tuple[MlflowStandIn, dict[str, str]]:
    front.upstream = server = MlflowStandIn(**options)
    server.put("1/model", MODEL)
    return server, server.env(front.url)


@pytest.mark.parametrize("options", [{}, {"signs_links": True}, {"copies": True}], ids=str)
def test_an_overwrite_of_the_same_size_is_never_missed(options: dict, front: FaultProxy, dest: Path) -> None:
    server, env = serve(front, **options)
    initializer.download(URI, dest, env=env)
    server.put("1/model", MODEL | {"notes.txt": b"TEXT"})

    initializer.download(URI, dest, env=env)

    assert tree(dest) == MODEL | {"notes.txt": b"TEXT"}


def test_a_rerun_reads_nothing_even_with_an_empty_file(front: FaultProxy, dest: Path) -> None:
    _, env = serve(front)
    initializer.download(URI, dest, env=env)
    front.forget()

    initializer.download(URI, dest, env=env)

    assert front.seen(is_read) == []


def test_a_server_that_copies_each_file_is_never_asked_for_a_part(front: FaultProxy, dest: Path) -> None:
    _, env = serve(front, copies=True)
    cut = front.add(Cut(at=50 * KIB), is_read)

    initializer.download(URI, dest, env=env)

    assert (tree(dest), cut.hits) == (MODEL, 1)
    assert {request.path.rpartition("/")[2] for request in front.seen(lambda r: "range" in r.headers)} == {
        "notes.txt"
    }


def test_signed_links_get_no_token_and_are_renewed(front: FaultProxy, dest: Path) -> None:
    server, env = serve(front, signs_links=True)
    with FaultProxy(server) as store:
        server.store = store.url
        store.add(Call(lambda _: setattr(server, "signature", "signed-1")), is_read)

        initializer.download(URI, dest, env=env)

    assert tree(dest) == MODEL
    assert front.seen(is_read) == store.seen(lambda request: "authorization" in request.headers) == []


def test_a_store_that_is_out_of_reach_is_read_through_the_server(front: FaultProxy, dest: Path) -> None:
    server, env = serve(front, signs_links=True, copies=True)
    with FaultProxy(lambda _: Reply(403)) as store:
        server.store = store.url

        initializer.download(URI, dest, env=env)

    assert tree(dest) == MODEL


def test_a_server_that_fails_to_sign_is_read_through(front: FaultProxy, dest: Path) -> None:
    _, env = serve(front)
    front.add(Status(500), lambda request: "/presigned/" in request.path, times=ALWAYS)

    initializer.download(URI, dest, env=env)

    assert tree(dest) == MODEL


def test_a_folder_at_an_http_address_is_not_an_empty_file(front: FaultProxy, dest: Path) -> None:
    server, _ = serve(front)
    env = {"127.0.0.1-headers": f'{{"Authorization": "{server.authorization}"}}'}
    address = f"{front.url}/api/2.0/mlflow-artifacts/artifacts/1/model"

    initializer.download(address, dest, env=env)
    assert tree(dest) == MODEL

    front.add(Status(403), lambda request: "path" in request.query, times=ALWAYS)
    initializer.download(f"{address}/notes.txt", dest, env=env)
    assert list(manifest_files(dest)) == ["notes.txt"]


@pytest.mark.parametrize("copies", [False, True])
def test_a_file_that_becomes_a_folder_is_listed_again(copies: bool, front: FaultProxy, dest: Path) -> None:
    server, env = serve(front, copies=copies)
    newer = {"notes.txt/inside": b"inside"}
    front.add(Call(lambda _: server.put("1/model", newer)), is_read)

    initializer.download(URI, dest, env=env)

    assert tree(dest) == newer


@pytest.mark.parametrize(("name", "phrase"), [("..", "lists the name"), ("again", "STORAGE_MAX_DEPTH")])
def test_a_listing_cannot_climb_out_or_descend_for_ever(
    name: str, phrase: str, front: FaultProxy, dest: Path
) -> None:
    _, env = serve(front)
    front.upstream = lambda _: json_reply({"files": [{"path": name, "is_dir": True}]})

    with pytest.raises(UnsafeContent, match=phrase):
        initializer.download(URI, dest, env=env)
