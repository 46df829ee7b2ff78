"""Runs the installed Deployment's pods as plain processes, as its controller and a kubelet would.

Each pod is created on the API server, so Pod Security judges it. Its process gets the pod's own arguments,
variables and ConfigMap, and a token of its service account, so the chart's RBAC is all that it has.
"""

import contextlib
import itertools
import os
from pathlib import Path

from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import NAME, Object
from tests.cluster.node import Node
from tests.support import tools
from tests.support.command import COMMAND, clean_environment, write_tree

_numbers = itertools.count()


class Replica(tools.Server):
    """One pod. It is ready once constructed; if it exits first, the ChildProcessError holds its log."""

    def __init__(self, cluster: Cluster, folder: Path, deployment: Object) -> None:
        self._cluster, self._namespace = cluster, deployment["metadata"]["namespace"]
        self.template = deployment["spec"]["template"]
        name = f"{NAME}-{next(_numbers)}"
        metadata = self.template["metadata"] | {"name": name, "namespace": self._namespace}
        (pod,) = cluster.apply([self.template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}])
        (container,) = pod["spec"]["containers"]

        ports = {port["name"]: tools.free_port() for port in container["ports"]}
        addresses = {f":{p['containerPort']}": f"127.0.0.1:{ports[p['name']]}" for p in container["ports"]}
        node = Node(cluster, folder, addresses)
        arguments, env = node.invocation(pod, container)
        self._settings = node.mounts(pod, container)[container["volumeMounts"][0]["mountPath"]]
        self.mount_settings()
        token = cluster.kubectl("create", "token", pod["spec"]["serviceAccountName"], "-n", self._namespace)
        env["KUBECONFIG"] = str(cluster.write_kubeconfig(folder / f"{name}.kubeconfig", token.strip()))

        self.ports = ports
        probe = container["readinessProbe"]["httpGet"]
        variables = [f"{key}={value}" for key, value in clean_environment(env).items()]
        super().__init__(
            ["env", "-i", *variables, *COMMAND, *arguments],
            port=ports[probe["port"]],
            health=probe["path"],
            log=folder / f"{name}.log",
            timeout=60,
        )

    def mount_settings(self) -> None:
        """Show the ConfigMap as it is now. As in a pod, each key is a link through `..data`."""
        (name,) = (v["configMap"]["name"] for v in self.template["spec"]["volumes"] if "configMap" in v)
        data = self._cluster.get("configmap", name, self._namespace)["data"]
        version = f"..{next(_numbers)}"
        write_tree(self._settings / version, {key: text.encode() for key, text in data.items()})
        (self._settings / "..data_tmp").symlink_to(version)
        os.replace(self._settings / "..data_tmp", self._settings / "..data")
        for key in data:
            with contextlib.suppress(FileExistsError):
                (self._settings / key).symlink_to(f"..data/{key}")


class Replicas:
    """The running pods of the Deployment, and the endpoints of its Service."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        self.running: list[Replica] = []

    def roll_out(self, namespace: str, count: int | None = None) -> None:
        """Replace each pod with a new one. `count` stands for the Deployment's own number."""
        deployment = self._cluster.get("deployment", NAME, namespace)
        service = self._cluster.get("service", NAME, namespace)["spec"]
        old = list(self.running)
        for _ in range(count or deployment["spec"]["replicas"]):
            self.running.append(Replica(self._cluster, self._folder, deployment))
        assert service["selector"].items() <= deployment["spec"]["template"]["metadata"]["labels"].items()
        for port in service["ports"]:
            targets = [replica.ports[port["targetPort"]] for replica in self.running[len(old) :]]
            self._cluster.services.endpoints[f"{service['clusterIP']}:{port['port']}"] = targets
        self.kill(*old)

    def kill(self, *replicas: Replica) -> None:
        for replica in replicas:
            endpoints = self._cluster.services.endpoints
            for address, ports in endpoints.items():
                endpoints[address] = [port for port in ports if port not in replica.ports.values()]
            replica.stop()
            self.running.remove(replica)
            assert "Traceback" not in replica.output(), replica.output()

    def kill_all(self) -> None:
        self.kill(*self.running)
