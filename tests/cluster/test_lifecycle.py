"""Installing, upgrading, rolling back and uninstalling with real Helm, and the webhook under load."""

import os
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster import apiserver, stock, webhook
from tests.cluster.apiserver import Refused
from tests.cluster.installation import DIGEST, Installer, overlay
from tests.cluster.manifests import CHART, IMAGE, NAME, NAMESPACE
from tests.cluster.stock import PODS, annotated, images
from tests.support import tools

pytestmark = pytest.mark.cluster

NEXT_IMAGE = "registry.example/next:2"
ACCOUNT = f"system:serviceaccount:{NAMESPACE}:{NAME}"


def pinned():
    """A pod that is refused unless the webhook answers."""
    return annotated(PODS["kserve"](), expect_digest=DIGEST)


def test_every_model_serves_through_an_upgrade_a_rollback_and_an_uninstall(cluster, installer):
    installer.remove()
    cluster.add_namespace("serving", "baseline")
    installer.helm("install", NAME, CHART, "--create-namespace", "--set", f"image={IMAGE}")
    installer.start()
    assert len(installer.replicas.running) == 2
    (serving,) = cluster.apply([stock.within("serving", pinned())])
    assert images(serving) == [IMAGE]

    values = ("--set", f"image={NEXT_IMAGE}", "--set", "nodeCache.namespaces={serving}")
    installer.helm("upgrade", NAME, CHART, *values)
    assert images(cluster.admit(pinned())) == [IMAGE]
    installer.start()
    (cached,) = cluster.apply([stock.within("serving", pinned())])
    assert images(cached) == [NEXT_IMAGE]

    installer.helm("rollback", NAME)
    assert images(cluster.admit(pinned())) == [NEXT_IMAGE]
    installer.start()
    assert images(cluster.admit(pinned())) == [IMAGE]

    installer.remove()
    assert images(cluster.admit(pinned())) == [stock.KSERVE_INITIALIZER]
    for pod in (serving, cached):
        assert cluster.get("pod", pod["metadata"]["name"], "serving")["spec"] == pod["spec"]
    (claim,) = (v["persistentVolumeClaim"] for v in cached["spec"]["volumes"] if "persistentVolumeClaim" in v)
    assert "deletionTimestamp" not in cluster.get("pvc", claim["claimName"], "serving")["metadata"]

    installer.install(nodeCache={"namespaces": ["serving"]})
    assert images(cluster.admit(pinned())) == [IMAGE]


def test_it_installs_into_a_namespace_that_enforces_restricted(cluster, installer):
    installer.install()
    installer.remove()
    levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    cluster.kubectl("label", "namespace", NAMESPACE, *levels)
    installer.install(nodeCache={"namespaces": ["models"]}, registries=True)
    assert images(cluster.admit(pinned())) == [IMAGE]
    assert cluster.get("clusterstoragecontainer", "model-registries", "default")
    template = cluster.get("daemonset", "storage-initializer-cache", "kube-system")["spec"]["template"]
    volume = cluster.get("pv", "storage-initializer-cache-models", "default")
    assert [item["hostPath"] for item in template["spec"]["volumes"]] == [volume["spec"]["hostPath"]]


def test_the_daemon_set_opens_each_directory(cluster, installer, node):
    installer.install(nodeCache={"namespaces": ["models"]}, registries=True)
    pod = cluster.get("daemonset", "storage-initializer-cache", "kube-system")["spec"]["template"]
    pod["metadata"]["name"] = "prepare"
    (container,) = pod["spec"]["containers"]
    (folder,) = node.mounts(pod, container).values()
    command = [*container["command"], *node.invocation(pod, container)[0]]
    with tools.Server(command, port=0, log=node.folder / "log", ready=lambda: folder.stat().st_mode & 0o002):
        assert folder.stat().st_mode & 0o7777 == 0o777


@pytest.mark.parametrize(
    "request_",
    [
        "get secrets/model-store -n models",
        f"get secrets/sh.helm.release.v1.{NAME}.v1 -n {NAMESPACE}",
        f"list secrets -n {NAMESPACE}",
        f"update configmaps/settings -n {NAMESPACE}",
        "list pods -A",
        "patch namespaces/models",
        "patch mutatingwebhookconfigurations/the-inferenceservice",
        f"delete validatingadmissionpolicies/{NAME}",
    ],
)
def test_the_webhook_may_do_nothing_else(auto, cluster, request_):
    assert cluster.kubectl("auth", "can-i", "get", "namespaces/models", f"--as={ACCOUNT}") == "yes\n"
    with pytest.raises(Refused, match=r"^(Warning: .*\s*)?$"):
        cluster.kubectl("auth", "can-i", *request_.split(), f"--as={ACCOUNT}")


def test_no_pod_is_refused_while_the_certificate_rotates_or_a_replica_dies(cluster, installer):
    installer.install()
    installer.start()

    def served():
        assert images(cluster.admit(pinned())) == [IMAGE]
        addresses = (("127.0.0.1", replica.ports["https"]) for replica in installer.replicas.running)
        return set(map(ssl.get_server_certificate, addresses))

    old = served()
    cluster.kubectl("delete", "secret", f"{NAME}-tls", "-n", NAMESPACE)
    tools.wait_until(lambda: not served() & old, "the new certificate", 60)
    # The API server's open connections end with their replica, so it must trust the new certificate.
    installer.replicas.kill(installer.replicas.running[0])
    served()
    installer.replicas.roll_out(NAMESPACE, 1)
    assert not served() & old


def test_200_pods_at_once(cluster, installer):
    installer.install()
    installer.start()
    cluster.add_namespace("burst", "baseline")
    # An administrator's requests would be exempt from the API server's queues, which a controller's are not.
    user = "system:serviceaccount:burst:default"
    cluster.kubectl(
        "create", "rolebinding", "pods", "-n", "burst", "--clusterrole=cluster-admin", f"--user={user}"
    )
    makers = list(PODS.values())
    pods = [stock.within("burst", makers[number % len(makers)]()) for number in range(200)]
    with ThreadPoolExecutor(len(pods)) as pool:
        created = list(pool.map(lambda pod: cluster.create(pod, user=user), pods))
    assert [set(images(pod)) for pod in created] == [{IMAGE}] * len(pods)
    cluster.kubectl("delete", "--raw", "/api/v1/namespaces/burst/pods")


def test_pods_that_serve_no_model_never_reach_the_webhook(auto, cluster):
    def calls():
        lines = cluster.kubectl("get", "--raw=/metrics").splitlines()
        return [line for line in lines if line.startswith("apiserver_admission_webhook_request_total")]

    before = calls()
    cluster.admit(stock.plain({"image": "web:1"}))
    assert calls() == before
    cluster.admit(PODS["llm"]())
    assert calls() != before


def test_the_documented_steps_give_kserve_its_objects_back(cluster, apply, tmp_path):
    def resource(kind, name, spec):
        return {
            "apiVersion": "serving.kserve.io/v1alpha1",
            "kind": kind,
            "metadata": {"name": name},
            "spec": spec,
        }

    container = {"name": "storage-initializer", "image": IMAGE}
    variables = {"env": stock.variables(STORAGE_WAIT="5"), "envFrom": [{"secretRef": {"name": "a"}}]}
    theirs, ours = {"prometheus.kserve.io/port": "8080"}, {"storage-initializer/server-image": "a/b"}
    runtimes = [
        resource("ClusterServingRuntime", n, {"annotations": theirs | ours}) for n in ("kserve-a", "own")
    ]
    apply([resource("ClusterStorageContainer", "default", {"container": container | variables}), *runtimes])

    (script,) = re.findall(r"```sh\n(kubectl patch [^`]*)```", (tools.ROOT / "docs/migrating.md").read_text())
    path = os.pathsep.join([str(cluster.command[0].parent), os.defpath])
    tools.call(
        "sh", "-ec", script, env={"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(cluster.kubeconfig)}
    )

    assert cluster.get("clusterstoragecontainer", "default", "default")["spec"]["container"] == container
    left = [
        cluster.get("clusterservingruntime", n, "default")["spec"]["annotations"] for n in ("kserve-a", "own")
    ]
    assert left == [theirs, theirs | ours]


@pytest.fixture(scope="module")
def newer_cluster(tmp_path_factory):
    flags = (
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    )
    with (
        apiserver.serve(tmp_path_factory.mktemp("newer"), *flags, version=apiserver.VERSION) as cluster,
        closing(Installer(cluster, tmp_path_factory.mktemp("upgrades"))) as installer,
    ):
        cluster.add_namespace(stock.NAMESPACE, "baseline")
        with webhook.serve(cluster):
            yield cluster, installer


@pytest.mark.parametrize("route", ["helm", "kustomize"])
def test_an_upgrade_from_the_policy_leaves_no_second_mutator(newer_cluster, tmp_path, route):
    cluster, installer = newer_cluster
    installer.remove()
    cluster.kubectl("apply", "-f", Path(__file__).with_name("samples") / "admission-policy.yaml")
    tools.wait_until(lambda: images(cluster.admit(PODS["kserve"]())) == [IMAGE], "the policy", 30)

    if route == "helm":
        installer.upgrade(image=NEXT_IMAGE)
    else:
        installer.apply(overlay(tmp_path, {"image": NEXT_IMAGE}))
    assert images(cluster.admit(PODS["kserve"]())) == [IMAGE]
    installer.start(1)

    kinds = "mutatingadmissionpolicies,mutatingadmissionpolicybindings"
    tools.wait_until(lambda: not cluster.kubectl("get", kinds, "-o=name"), "the policy to be deleted", 30)
    tools.wait_until(lambda: images(cluster.admit(pinned())) == [NEXT_IMAGE], "the webhook alone", 30)
    installer.replicas.kill_all()
    assert images(cluster.admit(PODS["kserve"]())) == [stock.KSERVE_INITIALIZER]
    installer.wait_for_policy()
