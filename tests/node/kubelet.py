"""A real kubelet on containerd in the guest. It runs static pods, or joins `cluster.py`'s API server."""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from tests.node.guest import TIMEOUT, Guest

_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "staticPodPath": "/etc/kubernetes/pods",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    # Images cannot be pulled again, so none may be collected.
    "imageGCHighThresholdPercent": 100,
    "runtimeRequestTimeout": "10m",
    # Pods' status is read from this port. The other one would need an API server to ask about each caller.
    "address": "127.0.0.1",
    "readOnlyPort": 10255,
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}
_PODS = "curl -sf http://127.0.0.1:10255/pods"
_START = f"""
mkdir -p {_CONFIG["staticPodPath"]}
kubelet --config /etc/kubernetes/kubelet.json $FLAGS > /var/log/kubelet.log 2>&1 &
echo $! > /run/kubelet.pid
until {_PODS}; do kill -0 $! || {{ tail -20 /var/log/kubelet.log; exit 1; }}; sleep 1; done
"""


class Kubelet:
    def __init__(self, guest: Guest, *flags: str) -> None:
        self._guest = guest
        guest.write_tree("/etc/kubernetes", {"kubelet.json": json.dumps(_CONFIG).encode()})
        guest.sh(_START, {"FLAGS": " ".join(flags)}).ok()

    def start(self, spec: Mapping[str, Any]) -> "Pod":
        return Pod(self._guest, spec)

    def stop(self) -> None:
        """Once its pods are gone. Even an idle kubelet takes much of an emulated CPU."""
        containers = "ctr --namespace k8s.io tasks list --quiet"
        self._guest.sh(
            f'while test -n "$({containers})"; do sleep 1; done; kill "$(cat /run/kubelet.pid)"'
        ).ok()


class Pod:
    """It shares the guest's loopback, so no network plugin is needed. Leaving the `with` block deletes it."""

    def __init__(self, guest: Guest, spec: Mapping[str, Any]) -> None:
        self._guest = guest
        self._name = f"pod-{secrets.token_hex(4)}"
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self._name},
            "spec": {"hostNetwork": True, "terminationGracePeriodSeconds": 1, **spec},
        }
        guest.write_tree("/tmp", {self._name: json.dumps(pod).encode()})
        guest.sh(f"mv /tmp/{self._name} {_CONFIG['staticPodPath']}").ok()

    def log(self, container: str = "*") -> str:
        """The output of a container, without the runtime's prefix on each line."""
        files = f"/var/log/pods/default_{self._name}-*/{container}/*.log"
        return self._guest.sh(f"cut -d ' ' -f 4- {files}").stdout

    def status(self) -> dict[str, Any]:
        pods = self._guest.sh(_PODS).ok().json()["items"] or []
        return next((pod["status"] for pod in pods if pod["metadata"]["name"].startswith(self._name)), {})

    def exits(self) -> list[dict[str, Any]]:
        """How each init container ended, as `kubectl describe` would show it."""
        states = (
            container["state"].get("terminated") or container["lastState"].get("terminated")
            for container in self.status().get("initContainerStatuses", [])
        )
        return [state for state in states if state]

    def failure(self) -> dict[str, Any]:
        """Wait for an init container to fail, and return how it ended."""
        return self._wait(lambda: [one for one in self.exits() if one["exitCode"]], "a failure")[0]

    def wait_for_log(self, container: str, phrase: str) -> str:
        """Return the container's output once it holds the phrase. Fail if an init container does."""

        def has_phrase() -> bool:
            failures = [ended for ended in self.exits() if ended["exitCode"]]
            assert not failures, f"{failures}\n{self.log()}"
            return phrase in self.log(container)

        self._wait(has_phrase, repr(phrase))
        return self.log(container)

    def _wait(self, condition: Callable[[], Any], what: str) -> Any:
        deadline = time.monotonic() + TIMEOUT / 2
        while not (result := condition()):
            if time.monotonic() > deadline:
                kubelet = self._guest.sh("tail -20 /var/log/kubelet.log").stdout
                raise TimeoutError(f"waited for {what}:\n{self.status()}\n{self.log()}\n{kubelet}")
            time.sleep(2)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._guest.sh(f"rm {_CONFIG['staticPodPath']}/{self._name}").ok()
