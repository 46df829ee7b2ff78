"""Advice from `watch` works when it is followed: the server ends up with the model."""

import re
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest

from initializer import BadConfig
from tests.commands.watch.sidecar import NEW, OLD, RECORD, Sidecar, errors, triton_repository
from tests.support.command import Exit, write_tree
from tests.support.model_server import BAD, ModelServer
from tests.support.proxy import Call
from tests.support.tools import free_port
from tests.support.warm import forked

IN_SYNC = (200, set())


@pytest.fixture
def server(dest: Path) -> Iterator[ModelServer]:
    with ModelServer(dest) as server:
        yield server


@pytest.fixture
def source(tmp_path: Path) -> Path:
    return write_tree(tmp_path / "source", OLD)


def fix_at_start(source: Path, dest: Path, **options: object) -> str:
    with pytest.raises(BadConfig) as raised:
        Sidecar(source, dest, **options)
    return raised.value.fix


@pytest.mark.parametrize(
    ("advice", "path", "name"), [("as http://HOST:PORT", "", "echo"), ("a webhook's whole URL", "/hook", "")]
)
def test_advice_on_the_address_to_notify(server, tmp_path, dest, advice: str, path: str, name: str) -> None:
    source = write_tree(tmp_path / "source", triton_repository(echo=b"1"))
    assert advice in fix_at_start(source, dest, server="triton", notify=f"127.0.0.1:{server.port}")

    sidecar = Sidecar(source, dest, server="triton", notify=f"http://127.0.0.1:{server.port}{path}")

    assert (sidecar.state, list(server.loaded)) == (IN_SYNC, [name])


def test_advice_on_a_server_that_cannot_reload(server, tmp_path, dest) -> None:
    source = write_tree(tmp_path / "source", {"echo/adapter_config.json": b"{}"})
    options = {"notify": server.url, "notify_model": "echo", "allow_broken": True}
    fix = fix_at_start(source, dest, notify_server="sklearnserver", **options)

    for name in re.fullmatch(r"set --notify-server .* to one of (.+)\.", fix)[1].split(", "):
        server.loaded.clear()
        (dest / RECORD).unlink(missing_ok=True)
        assert Sidecar(source, dest, notify_server=name, **options).state == IN_SYNC
        assert list(server.loaded) == ["echo"]


def test_advice_on_a_port_that_is_taken(source, dest) -> None:
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        forked("watch", source, dest, "--listen", taken).fails(Exit.BAD_CONFIG, "set --listen to a free")

        forked("watch", source, dest, "--listen", f"127.0.0.1:{free_port()}", rounds=1).ok("is ready")


@pytest.mark.parametrize("loses_backup", [False, True])
def test_advice_to_upload_a_version_that_loads(server, source, dest, caplog, loses_backup: bool) -> None:
    sidecar = Sidecar(source, dest, notify=server.url)
    write_tree(source, {"a.txt": BAD})
    if loses_backup:
        server.add(Call(lambda _: [kept.unlink() for kept in dest.glob(f"{RECORD}-*")]))
    sidecar.rounds(2)
    advice = "that the server can load, before it restarts" if loses_backup else "that it can load"
    assert f"upload a version {advice}" in errors(caplog)[-1]

    write_tree(source, NEW)
    sidecar.rounds(2)

    assert (sidecar.state, server.loaded) == (IN_SYNC, {"": NEW})
