"""Runs an admitted pod's container as a plain process, with what a kubelet would give it.

Volumes become folders, and the store's name in the cluster becomes its address on loopback.
"""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import IMAGE, Object
from tests.support.command import Result, run

STORE = "minio.models.svc:9000"


@dataclass
class Node:
    cluster: Cluster
    folder: Path
    # Text of the manifests, and what stands for it here.
    addresses: dict[str, str] = field(default_factory=dict)

    def initialize(self, pod: Object) -> tuple[Result, Path]:
        """Admit the pod and run our container. The folder is what it saw as /mnt/models."""
        pod = self.cluster.admit(pod)
        containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
        (container,) = (item for item in containers if item["image"] == IMAGE)
        assert "command" not in container
        arguments, env = self.invocation(pod, container)
        return run(*arguments, env=env), self._mounts(pod, container)["/mnt/models"]

    def invocation(self, pod: Object, container: Object) -> tuple[list[str], dict[str, str]]:
        mounts = self._mounts(pod, container)

        def localise(text: str) -> str:
            for path, folder in mounts.items():
                if text == path or text.startswith(f"{path}/"):
                    return f"{folder}{text.removeprefix(path)}"
            for name, address in self.addresses.items():
                text = text.replace(name, address)
            return text

        env = {name: localise(value) for name, value in self._environment(pod, container).items()}
        return [localise(word) for word in container["args"]], env

    def _mounts(self, pod: Object, container: Object) -> dict[str, Path]:
        """A claim is shared by the pods on this node. Any other volume is the pod's own."""
        volumes, mounts = {volume["name"]: volume for volume in pod["spec"]["volumes"]}, {}
        for mount in container["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim", {}).get("claimName")
            volume = f"claims/{claim}" if claim else f"pods/{pod['metadata']['name']}/{mount['name']}"
            mounts[mount["mountPath"]] = folder = self.folder / volume / mount.get("subPath", "")
            folder.mkdir(parents=True, exist_ok=True)
        return mounts

    def _environment(self, pod: Object, container: Object) -> dict[str, str]:
        env: dict[str, str] = {}
        for source in container.get("envFrom", []):
            env |= self._secret(pod, source["secretRef"]["name"])
        for variable in container.get("env", []):
            match variable.get("valueFrom"):
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = self._secret(pod, name)[key]
                case {"fieldRef": {"fieldPath": "status.hostIP"}}:
                    value = "127.0.0.1"
                case {"fieldRef": {"fieldPath": path}}:
                    key = re.fullmatch(r"metadata\.annotations\['(.+)']", path)[1]
                    value = pod["metadata"].get("annotations", {}).get(key, "")
                case _:
                    value = re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], variable["value"])
            env[variable["name"]] = value
        return env

    def _secret(self, pod: Object, name: str) -> dict[str, str]:
        data = self.cluster.get("secret", name, pod["metadata"]["namespace"])["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}
