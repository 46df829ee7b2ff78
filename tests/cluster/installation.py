"""Installs the webhook as an operator would, with Helm or with an overlay of k8s/auto."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import yaml

from tests.cluster import stock
from tests.cluster.apiserver import Cluster, Refused
from tests.cluster.manifests import CHART, IMAGE, K8S, NAME, NAMESPACE, Object
from tests.cluster.replicas import Replicas
from tests.support import tools

STAMP = "storage-initializer/admitted"
DIGEST = "sha256:" + "0" * 64
PIN = {"storage-initializer/expect-digest": DIGEST}
# A namespace with a pin. Only the chart's policy can refuse its pods while the webhook is down.
PINNED_NAMESPACE = "pinned"


def overlay(folder: Path, settings: Object | None = None, **fields: object) -> Path:
    """Write a kustomization on k8s/auto that patches `settings`, and has these other fields."""
    shutil.copytree(K8S / "auto", folder / "auto", dirs_exist_ok=True)
    patch = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "settings"},
        "data": settings or {},
    }
    kustomization = {"resources": ["../auto"], "patches": [{"patch": yaml.safe_dump(patch)}], **fields}
    (folder / "overlay").mkdir(exist_ok=True)
    (folder / "overlay/kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return folder / "overlay"


class Installer:
    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        self.replicas = Replicas(cluster, folder)
        self._uninstall: Callable[[], object] | None = None
        self._current: object = None
        cluster.add_namespace(PINNED_NAMESPACE, "baseline", annotations=PIN)

    def install(self, **values: object) -> None:
        """Have the chart serve with these values, in place of the installation before."""
        if self._current == values and self.replicas.running:
            return
        self.upgrade(**values)
        self.start(1)
        self._current = values

    def upgrade(self, **values: object) -> None:
        """Run Helm, and leave the replicas as they are."""
        if self._uninstall != self._helm_uninstall:
            self.remove()
        (self._folder / "values.json").write_text(json.dumps({"image": IMAGE} | values))
        self.helm(
            "upgrade", "--install", NAME, CHART, "--create-namespace", "-f", self._folder / "values.json"
        )

    def helm(self, *arguments: object) -> str:
        self._current, self._uninstall = None, self._helm_uninstall
        return self._cluster.helm(*arguments, "-n", NAMESPACE)

    def apply(self, kustomization: Path) -> None:
        """Run `kubectl apply -k`, and leave the replicas as they are."""
        if self._uninstall == self._helm_uninstall:
            self.remove()
        self._current, self._uninstall = None, self._kubectl_delete
        self._cluster.kubectl("apply", "--warnings-as-errors", "--kustomize", kustomization)

    def start(self, count: int | None = None) -> None:
        """Roll the Deployment out, and return once the API server calls it and accepts its answers."""
        self.replicas.roll_out(NAMESPACE, count)
        tools.wait_until(lambda: self._probe() == "stamped", "the webhook to take effect", 60)

    def wait_for_policy(self) -> None:
        """A policy takes effect about a second after it is stored. The webhook must be down."""
        tools.wait_until(
            lambda: "ValidatingAdmissionPolicy" in self._probe(), "the policy to take effect", 60
        )

    def remove(self) -> None:
        self.replicas.kill_all()
        if self._uninstall:
            self._uninstall()
            tools.wait_until(lambda: self._probe() == "untouched", "the policy to be gone", 60)
        self._current = self._uninstall = None

    def close(self) -> None:
        self.replicas.kill_all()

    def _helm_uninstall(self) -> None:
        self._cluster.helm("uninstall", NAME, "-n", NAMESPACE)

    def _kubectl_delete(self) -> None:
        """All of k8s/auto but its namespace, whose deletion would wait for a controller manager."""
        selector = f"--selector=app.kubernetes.io/name={NAME}"
        self._cluster.kubectl("delete", "--ignore-not-found", selector, "--kustomize", K8S / "auto")

    def _probe(self) -> str:
        pod = stock.within(PINNED_NAMESPACE, stock.seldon(stock.mlserver_node("node", "s3://models/m")))
        try:
            admitted = self._cluster.admit(pod)
        except Refused as error:
            return str(error)
        return "stamped" if STAMP in admitted["metadata"].get("annotations", {}) else "untouched"
