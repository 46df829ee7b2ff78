"""`status` on the real API server. The tests write each pod's status and serve its log."""

import json

import pytest

from initializer import Settings
from initializer.commands.status import fleet
from initializer.core.environment import Environment
from tests.cluster import stock
from tests.commands.status.pods import (
    NEW,
    OLD,
    RUNNING,
    URI,
    crash_looping,
    ended,
    model_pod,
    owned,
    succeeded,
    watching,
)
from tests.support.command import Exit, manifest, run, write_tree
from tests.support.proxy import FaultProxy
from tests.support.webhook import kubeconfig
from tests.support.wire import Reply

pytestmark = pytest.mark.cluster

NAMESPACE = "listed"
LOG = f'2026-01-01T00:00:00.000Z INFO result: {{"digest": "{NEW}", "server": "triton"}}\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("status")


@pytest.fixture(scope="module", autouse=True)
def pods(cluster, folder):
    """A namespace that no webhook mutates, with pods of every kind."""
    log = write_tree(folder, {"log": b"", "m/a": b"123"}) / "log"
    run(folder / "m", folder / "dest", env={"STORAGE_TERMINATION_LOG": log}).ok()
    run(
        folder / "typo",
        folder / "dest",
        env={"STORAGE_TERMINATION_LOG": write_tree(folder, {"e": b""}) / "e"},
    )
    pods = {
        "fresh": model_pod(ended(log.read_text()), service="fresh"),
        "typo": model_pod(crash_looping((folder / "e").read_text(), 3), service="typo"),
        "stock": model_pod(ended(), image=stock.KSERVE_INITIALIZER, service="stock"),
        "iris-1": owned(model_pod(succeeded(OLD)), "iris"),
        "iris-2": owned(watching(succeeded(OLD), RUNNING), "iris"),
        "web": {"apiVersion": "v1", "kind": "Pod", "metadata": {}, "status": {}},
    }
    pods["web"]["spec"] = {"containers": [{"name": "web", "image": "web:1"}]}
    pods["iris-2"]["spec"]["nodeName"] = NAMESPACE
    for name, pod in pods.items():
        pod["metadata"] |= {"name": name, "namespace": NAMESPACE}
    cluster.add_namespace(NAMESPACE, "baseline", {"storage-initializer/enabled": "false"})
    with FaultProxy(lambda _: Reply(body=LOG.encode())) as logs:
        cluster.services.endpoints[f"127.0.0.1:{logs.port}"] = [logs.port]
        address = {"type": "InternalIP", "address": "127.0.0.1"}
        status = {"addresses": [address], "daemonEndpoints": {"kubeletEndpoint": {"Port": logs.port}}}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NAMESPACE}, "status": status}
        cluster.kubectl("create", objects=[node, *pods.values()])
        for name, pod in pods.items():
            patch = json.dumps({"status": pod["status"]})
            cluster.kubectl("patch", "pod", name, "-n", NAMESPACE, "--subresource=status", "--patch", patch)
        yield
        cluster.kubectl("delete", "--force", objects=[node, *pods.values()])


def user(cluster, folder, name, *resources, everywhere=False, namespace=NAMESPACE):
    """The variables of a user who may read only these resources."""
    kind, account = "clusterrole" if everywhere else "role", f"--serviceaccount={NAMESPACE}:{name}"
    for words in (
        ("serviceaccount", name),
        (kind, name, "--verb=get,list", f"--resource={','.join(resources)}"),
        (f"{kind}binding", name, f"--{kind}={name}", account),
    ):
        cluster.kubectl("create", *words, "-n", NAMESPACE)
    login = {"token": cluster.kubectl("create", "token", name, "-n", NAMESPACE)}
    return {
        "KUBECONFIG": str(kubeconfig(folder / name, f"https://127.0.0.1:{cluster.port}", login, namespace))
    }


def by_name(listing):
    return {pod["name"]: pod for pod in listing["pods"] if pod["namespace"] == NAMESPACE}


def test_every_model_pod_is_listed(cluster, folder, monkeypatch):
    env = user(cluster, folder, "auditor", "pods", "pods/log", everywhere=True)

    listing = run("status", "--json", env=env).ok().json()

    pods, digest = by_name(listing), manifest(folder / "dest")["digest"]
    rows = {
        name: (p["models"][0]["state"], p["models"][0]["digest"], p["replicas_differ"])
        for name, p in pods.items()
    }
    assert rows == {
        "fresh": ("ready", digest, False),
        "iris-1": ("ready", OLD, True),
        "iris-2": ("watching", NEW, True),
        "stock": ("unhandled", None, False),
        "typo": ("failed", None, False),
    }
    assert listing["namespace"] is None and not pods["stock"]["handled"]
    assert {"source_digest": digest, "bytes": 3, "cache_hits": 0}.items() <= pods["fresh"]["models"][
        0
    ].items()
    assert {"source": URI, "exit_code": 3, "restarts": 4}.items() <= pods["typo"]["models"][0].items()
    assert pods["typo"]["models"][0]["cause"] == (folder / "e").read_text().strip()

    monkeypatch.setattr(fleet, "PAGE_PODS", 2)
    paged = fleet.read_fleet(Settings(namespace=NAMESPACE), Environment(env))
    assert [pod.name for pod in paged.pods] == list(pods)


def test_a_user_who_may_list_one_namespace_and_read_no_log(cluster, folder):
    env = user(cluster, folder, "developer", "pods")

    run("status", env=env).ok(
        f"shows only {NAMESPACE}", "5 model pods", "the digest is not known", "pods/log"
    )
    run("status", "-n", "default", env=env).fails(Exit.DENIED, "forbidden", "--namespace")


def test_a_wrong_token_is_refused(cluster, folder):
    config = kubeconfig(folder / "stranger", f"https://127.0.0.1:{cluster.port}", {"token": "ZZTOKEN"})

    assert "ZZTOKEN" not in run("status", "--kubeconfig", config).fails(Exit.DENIED, "log in").output
