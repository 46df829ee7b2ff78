"""From `helm install` to running pods, on a whole cluster and with no step by hand."""

import json
from collections.abc import Iterator

import pytest

from tests.cluster import stock
from tests.node.cluster import NODE_ADDRESS, Cluster
from tests.node.guest import Guest
from tests.node.images import BUSYBOX, OURS, Engines
from tests.support import tools
from tests.support.command import tree
from tests.support.minio import ADMIN

FILES = {"config.txt": b"layers=2\n", "sub/weights.dat": b"the first weights\n"}
INSTALL = "helm install storage-initializer /tmp/chart -n storage-initializer --create-namespace"
READY = "kubectl -n storage-initializer rollout status deployment/storage-initializer --timeout 10m"
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 4321,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# It prints its weights over and over.
SERVER = {
    "name": "server",
    "image": BUSYBOX,
    "command": ["sh", "-c", "while cat /mnt/models/sub/weights.dat; do sleep 5; done"],
    "securityContext": RESTRICTED,
}


@pytest.fixture(scope="module")
def cluster(guest: Guest, engines: Engines) -> Iterator[Cluster]:
    guest.start_minio()
    engines.start_containerd()
    running = Cluster(guest)
    guest.write_tree("/tmp/chart", tree(tools.ROOT / "k8s/chart"))
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    running.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "models", "labels": restricted}},
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "store", "namespace": "models"},
            "stringData": {"AWS_ENDPOINT_URL": f"http://{NODE_ADDRESS}:9000"} | ADMIN.env(),
        },
    )
    running.sh(f"{INSTALL} --set image={OURS} --set 'nodeCache.namespaces={{models}}' && {READY}")
    yield running
    running.stop()


def deployment(name, spec, annotations, labels=None):
    labels = {"app": name, **(labels or {})}
    template = {
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": {"terminationGracePeriodSeconds": 1, **spec},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": "models"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def status(cluster, name):
    pods = json.loads(cluster.sh("storage-initializer status --json").stdout)["pods"]
    return next(pod["models"][0] for pod in pods if pod["name"].startswith(name))


def test_pods_get_their_models_and_keep_them_after_uninstalling(guest: Guest, cluster: Cluster):
    uri = guest.upload(FILES)

    # A plain Deployment asks for a model, and for updates.
    options = {"uri": uri, "secret": "store", "watch": "true", "interval": "5", "settle": "0"}
    annotations = {f"storage-initializer/{name}": value for name, value in options.items()}
    cluster.apply(deployment("plain", {"containers": [SERVER]}, annotations))
    cluster.log("plain", "server", "the first weights")

    # A pod as Seldon writes it. The guest has no stock image, so only ours can fetch its model.
    mounts = [{"name": "models", "mountPath": "/mnt/models"}]
    initializer = {
        "name": "server-model-initializer",
        "image": stock.RCLONE_INITIALIZER,
        "args": [uri, "/mnt/models"],
        "envFrom": [{"secretRef": {"name": "store"}}],
        "securityContext": RESTRICTED | {"runAsUser": 8888},
        "volumeMounts": mounts,
    }
    spec = {
        "initContainers": [initializer],
        "containers": [SERVER | {"volumeMounts": mounts}],
        "volumes": [{"name": "models", "emptyDir": {}}],
    }
    cluster.apply(deployment("seldon", spec, {}, {"seldon-deployment-id": "iris", "seldon.io/model": "true"}))
    cluster.log("seldon", "server", "the first weights")

    seldon = status(cluster, "seldon")
    assert (seldon["source"], seldon["cache_hits"]) == (uri, len(FILES))
    assert seldon["digest"] == status(cluster, "plain")["digest"]

    cluster.sh("helm uninstall storage-initializer -n storage-initializer")
    guest.upload({"sub/weights.dat": b"the second weights\n"}, uri)
    cluster.log("plain", "server", "the second weights")
    pods = json.loads(cluster.sh("kubectl get pods -n models -o json").stdout)["items"]
    assert [(c["ready"], c["restartCount"]) for pod in pods for c in pod["status"]["containerStatuses"]] == [
        (True, 0),
        (True, 0),
    ]
