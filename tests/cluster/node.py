"""Runs an admitted pod's container as a plain process, with what a kubelet would give it.

Volumes become folders, and the store's name in the cluster becomes its address on loopback.
"""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.cluster.apiserver import Cluster, Refused
from tests.cluster.manifests import IMAGE, Object
from tests.support.command import Result, run

STORE = "minio.models.svc:9000"


class Finished(NamedTuple):
    result: Result
    # What the container saw as /mnt/models.
    folder: Path
    termination_message: str

    @property
    def summary(self) -> Object:
        self.result.ok()
        return json.loads(self.termination_message)


@dataclass
class Node:
    cluster: Cluster
    folder: Path
    # Text of the manifests, and what stands for it here.
    addresses: dict[str, str] = field(default_factory=dict)

    def initialize(self, pod: Object) -> Finished:
        """Admit the pod and run our one container."""
        (finished,) = self.run_all(self.cluster.admit(pod))
        return finished

    def run_all(self, pod: Object, **extra: object) -> list[Finished]:
        """Run each container of an admitted pod that has our image."""
        containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
        return [self._run(pod, item, extra) for item in containers if item["image"] == IMAGE]

    def _run(self, pod: Object, container: Object, extra: Object) -> Finished:
        assert "command" not in container
        arguments, env = self.invocation(pod, container)
        message = self.folder / f"{pod['metadata']['name']}.termination-log"
        message.write_text("")
        result = run(*arguments, env=env | extra | {"STORAGE_TERMINATION_LOG": message})
        return Finished(result, self.mounts(pod, container)["/mnt/models"], message.read_text())

    def invocation(self, pod: Object, container: Object) -> tuple[list[str], dict[str, str]]:
        mounts = self.mounts(pod, container)
        any_mount = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, mounts))})(?![\w.-])")

        def localise(text: str) -> str:
            for name, address in self.addresses.items():
                text = text.replace(name, address)
            return any_mount.sub(lambda found: str(mounts[found[1]]), text)

        env = {name: localise(value) for name, value in self._environment(pod, container).items()}
        return [localise(word) for word in container.get("args", [])], env

    def mounts(self, pod: Object, container: Object) -> dict[str, Path]:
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
            env |= self._secret(pod, source["secretRef"])
        for variable in container.get("env", []):
            match variable.get("valueFrom"):
                case {"secretKeyRef": reference}:
                    value = self._secret(pod, reference)[reference["key"]]
                case {"fieldRef": {"fieldPath": "status.hostIP"}}:
                    value = "127.0.0.1"
                case {"fieldRef": {"fieldPath": path}} if "[" not in path:
                    value = pod["metadata"][path.removeprefix("metadata.")]
                case {"fieldRef": {"fieldPath": path}}:
                    kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)']", path).groups()
                    value = pod["metadata"].get(kind, {}).get(key, "")
                case _:
                    value = _expand(variable.get("value", ""), env)
            env[variable["name"]] = value
        return env

    def _secret(self, pod: Object, reference: Object) -> dict[str, str]:
        try:
            data = self.cluster.get("secret", reference["name"], pod["metadata"]["namespace"])["data"]
        except Refused:
            if not reference.get("optional"):
                raise
            data = {}
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


def report_status(cluster: Cluster, pod: Object, message: str) -> None:
    """Record, as the kubelet would, that the pod's one init container ended well with this message."""
    (own,), metadata = pod["spec"]["initContainers"], pod["metadata"]
    status = {"name": own["name"], "image": own["image"], "imageID": "", "ready": True, "restartCount": 0}
    status["state"] = {"terminated": {"exitCode": 0, "message": message}}
    patch = json.dumps({"status": {"initContainerStatuses": [status]}})
    cluster.kubectl(
        "patch", "pod", metadata["name"], "-n", metadata["namespace"], "--subresource=status", "-p", patch
    )


def _expand(text: str, env: dict[str, str]) -> str:
    """As a kubelet does: `$(NAME)` is an earlier variable, and `$$` is a dollar."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)
