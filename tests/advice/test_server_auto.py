"""Advice from `--server auto` works when it is followed: the model is then arranged for its server."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.advice.scenes import Scene, fault, local_scene, no_faults
from tests.cluster import stock
from tests.layout.samples import PICKLE
from tests.support import certificates
from tests.support.command import manifest
from tests.support.proxy import FaultProxy, Status
from tests.support.wire import Reply

POD = stock.seldon(stock.mlserver_node("iris", stock.URI))
CLAIMS = {"kubernetes.io": {"namespace": stock.NAMESPACE, "pod": {"name": POD["metadata"]["name"]}}}
TOKEN = f"header.{base64.urlsafe_b64encode(json.dumps(CLAIMS).encode()).decode()}.signature"
NAME_IT, NAMED = "name the server with --server (STORAGE_SERVER)", {"STORAGE_SERVER": "mlserver"}
CASES = [
    (NAME_IT, {"KUBERNETES_SERVICE_HOST": None}, NAMED),
    (NAME_IT, fault(Status(200, body=b"<html>")), NAMED),
    (NAME_IT, fault(Status(200, body=json.dumps(stock.plain({})).encode())), NAMED),
    (
        "set automountServiceAccountToken to true",
        {"DO": lambda scene: (scene.tmp / "account/token").unlink()},
        {"$tmp/account/token": TOKEN},
    ),
    ("apply k8s/self-discovery", fault(Status(403)), {"DO": no_faults}),
]


@pytest.fixture
def scene(tmp_path: Path) -> Iterator[Scene]:
    """A pod that may read itself from a stand-in for the API server."""
    scene = local_scene(tmp_path)
    with FaultProxy(
        lambda _: Reply(body=scene.filled(json.dumps(POD).replace(stock.MODELS, scene.dest)).encode())
    ) as scene.front:
        scene.env = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": scene.front.port,
            "STORAGE_SERVER_ACCOUNT_DIR": "$tmp/account",
            "STORAGE_SERVER": "auto",
        }
        scene.put({"iris.joblib": PICKLE})
        scene.apply(
            {"$tmp/account/token": TOKEN, "$tmp/account/ca.crt": certificates.loopback().ca.read_bytes()}
        )
        yield scene


@pytest.mark.parametrize(("advice", "broken", "followed"), CASES, ids=[case[0] for case in CASES])
def test_advice_when_no_server_is_found(scene: Scene, advice: str, broken: dict, followed: dict) -> None:
    scene.apply(broken)
    scene.run().ok("no server was discovered", f"Fix: {advice}")
    assert not manifest(scene.tmp / "dest")["layout"].get("server")

    scene.apply(followed)

    assert "Fix:" not in scene.run().ok().output
    assert manifest(scene.tmp / "dest")["layout"]["server"] == "mlserver"
