"""Advice from `status` on reaching a cluster works when it is followed. The cluster is a stand-in."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.advice.scenes import Scene, local_scene
from tests.commands.status.pods import model_pod, succeeded
from tests.support import certificates
from tests.support.command import Exit
from tests.support.proxy import ALWAYS, Call, FaultProxy
from tests.support.tools import free_port
from tests.support.webhook import kubeconfig
from tests.support.wire import Reply, Request

CONFIG, DENIED, UNAVAILABLE = Exit.BAD_CONFIG, Exit.DENIED, Exit.UNAVAILABLE
POD = model_pod(succeeded())
USABLE = "to a kubeconfig that kubectl can use"
# A credential plugin that prints what the last login has left.
PLUGIN = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "args": ["$tmp/login"]}}
LOGIN = json.dumps({"status": {"token": "admin"}})


def answer(request: Request) -> Reply:
    """The user `admin` may list all pods, and `member` those in `team`. There is a web page at /console."""
    user = request.headers.get("authorization", "").removeprefix("Bearer ")
    if request.path.startswith("/console"):
        return Reply(body=b"<html>")
    if user == "admin" or (user == "member" and "/namespaces/team/" in request.path):
        return Reply(body=json.dumps({"metadata": {}, "items": [POD]}).encode())
    code = 403 if user == "member" else 401
    status = {"kind": "Status", "code": code, "message": "refused"}
    return Reply(code, {"content-type": "application/json"}, json.dumps(status).encode())


def config(user: dict | None = None, name: str = "config", **cluster: object) -> dict:
    """The change that writes a kubeconfig."""

    def write(scene: Scene) -> None:
        values = {"server": scene.front.tls_url} | cluster
        path = kubeconfig(scene.tmp / name, user={"token": "admin"} if user is None else user, **values)
        path.write_text(scene.filled(path.read_text()))

    return {"DO": write}


def replaced(old: str, new: str) -> dict:
    """The change that edits the kubeconfig."""

    def edit(scene: Scene) -> None:
        path = scene.tmp / "config"
        path.write_text(path.read_text().replace(old, new))

    return {"DO": edit}


def install_plugin(scene: Scene) -> None:
    (scene.tmp / "plugin").write_text(f"#!{sys.executable} -S\nprint({LOGIN!r})")
    (scene.tmp / "plugin").chmod(0o755)


OTHER = config(name="other") | {"KUBECONFIG": "$tmp/other"}
CASES = [
    (CONFIG, "to a namespace's name", {"WORDS": "status -n namespace/team"}, {"WORDS": "status -n team"}),
    (DENIED, "whose pods you may list", config({"token": "member"}), {"WORDS": "status --namespace team"}),
    (CONFIG, f"set KUBECONFIG {USABLE}", {"KUBECONFIG": "$tmp/missing"}, OTHER),
    (CONFIG, f"set KUBECONFIG {USABLE}", {"$tmp/config": "contexts: ["}, OTHER),
    (CONFIG, f"set KUBECONFIG {USABLE}", config({"client-certificate-data": "YQ=="}), OTHER),
    (CONFIG, f"set KUBECONFIG {USABLE}", config({"client-certificate": "missing"}), OTHER),
    (
        CONFIG,
        f"set --kubeconfig (STORAGE_KUBECONFIG) {USABLE}",
        {"WORDS": "status --kubeconfig $tmp/missing"},
        {"WORDS": "status --kubeconfig $tmp/config"},
    ),
    (CONFIG, "one of its contexts: main", {"STORAGE_CONTEXT": "prod"}, {"STORAGE_CONTEXT": "main"}),
    (CONFIG, "one of its users: u", replaced('"user": "u"', '"user": "me"'), replaced('"me"', '"u"')),
    (CONFIG, "log in to the cluster, to get a context", {"$tmp/config": "kind: Config"}, config()),
    (CONFIG, "remove that character", config({"token": "ad\nmin"}), replaced(r"\n", "")),
    (CONFIG, "check the credential's file", config({"tokenFile": "token"}), {"$tmp/token": "admin"}),
    (
        CONFIG,
        "install it",
        config({"exec": PLUGIN["exec"] | {"command": "./plugin"}}),
        {"DO": install_plugin},
    ),
    (DENIED, "log in to the cluster again", config(PLUGIN), {"$tmp/login": LOGIN}),
    (DENIED, "log in to the cluster again", config({"token": "expired"}), replaced("expired", "admin")),
    (
        DENIED,
        "check the cluster's certificate authority",
        config(**{"certificate-authority": ""}),
        config(**{"certificate-authority": str(certificates.loopback().ca)}),
    ),
    (UNAVAILABLE, "can be reached from here", config(server=f"https://127.0.0.1:{free_port()}"), config()),
    (UNAVAILABLE, "check the server's address", config(server="$url/console"), replaced("/console", "")),
    (
        CONFIG,
        "run `kubectl proxy`, and use a context whose server is its address",
        config(**{"proxy-url": "socks5://127.0.0.1:1080"}),
        config({}, server="$kubectl_proxy"),
    ),
]


@pytest.fixture(scope="module")
def api() -> Iterator[FaultProxy]:
    with FaultProxy(answer) as api:
        yield api


@pytest.fixture(scope="module")
def kubectl_proxy(api: FaultProxy) -> Iterator[FaultProxy]:
    """A stand-in for it: plain HTTP, with the user's credential added."""
    with FaultProxy(api.tls_url) as proxy:
        proxy.add(Call(lambda request: request.headers.update(authorization="Bearer admin")), times=ALWAYS)
        yield proxy


@pytest.mark.parametrize(("code", "advice", "broken", "followed"), CASES, ids=[case[1] for case in CASES])
def test_advice_from_status(
    api, kubectl_proxy, tmp_path: Path, capfd, code, advice, broken, followed
) -> None:
    scene = local_scene(tmp_path)
    scene.front, scene.names = api, {"kubectl_proxy": kubectl_proxy.url}
    scene.apply(config() | {"KUBECONFIG": "$tmp/config", "WORDS": "status"})
    scene.apply(broken)

    assert advice in scene.run().fails(code).output.partition(" Fix: ")[2]

    scene.apply(followed)
    scene.run().ok()
    assert POD["metadata"]["name"] in capfd.readouterr().out
