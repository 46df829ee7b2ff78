"""A real kube-apiserver and etcd on loopback. With no kubelet, it validates and admits but runs nothing."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.cluster import network
from tests.cluster.manifests import Object, helm_program
from tests.support import certificates, tools

# The newest release that conda-forge has, and the oldest that the chart supports.
VERSION = "1.34.3"
OLDEST_VERSION = "1.30.3"


class Refused(Exception):
    """kubectl or Helm failed; the text is what it printed."""


class Cluster:
    def __init__(self, folder: Path, port: int, token: str, services: network.Services) -> None:
        program = tools.conda(f"kubernetes-client=={VERSION}") / "bin/kubectl"
        self.port = port
        self.services = services
        self._token = token
        self._tls = ssl.create_default_context(cafile=certificates.loopback().ca)
        self.kubeconfig = self.write_kubeconfig(folder / "kubeconfig", token)
        self.command = [program, f"--kubeconfig={self.kubeconfig}"]
        self._env = {"HOME": str(folder)}

    def write_kubeconfig(self, file: Path, token: str) -> Path:
        server = f"https://127.0.0.1:{self.port}"
        address = {"server": server, "certificate-authority": str(certificates.loopback().ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": address}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        file.touch(0o600)
        file.write_text(json.dumps(config))
        return file

    def kubectl(self, *arguments: object, objects: list[Object] | None = None) -> str:
        text = "\n---\n".join(map(json.dumps, objects or []))
        return self._run([*self.command, *arguments, *(["--filename=-"] if objects else [])], text)

    def helm(self, *arguments: object) -> str:
        return self._run([helm_program(), f"--kubeconfig={self.kubeconfig}", *arguments], "")

    def _run(self, command: list[object], text: str) -> str:
        words = list(map(str, command))
        done = subprocess.run(
            words, input=text, env=self._env, capture_output=True, text=True, check=False, timeout=120
        )
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def apply(self, objects: list[Object], *options: str) -> list[Object]:
        """The objects as stored. An unknown field or any warning, such as Pod Security's, is a refusal."""
        strict = ("--server-side", "--validate=strict", "--warnings-as-errors")
        stored = json.loads(self.kubectl("apply", *strict, "--output=json", *options, objects=objects))
        return stored.get("items", [stored])

    def admit(self, pod: Object) -> Object:
        return self.apply([pod], "--dry-run=server")[0]

    def create(self, pod: Object, query: str = "", user: str = "") -> Object:
        """Store a pod, whatever the warnings. It starts no process, so many can be sent at once."""
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=120)
        headers = {"authorization": f"Bearer {self._token}", "content-type": "application/json"}
        headers |= {"impersonate-user": user} if user else {}
        with contextlib.closing(connection):
            path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods?{query}"
            connection.request("POST", path, json.dumps(pod), headers)
            answer = json.load(connection.getresponse())
        if answer["kind"] != "Pod":
            raise Refused(answer["message"])
        return answer

    def get(self, kind: str, name: str, namespace: str) -> Object:
        return json.loads(self.kubectl("get", kind, name, "--namespace", namespace, "--output=json"))

    def add_resource_types(self, definitions: list[Object]) -> None:
        self.kubectl("create", objects=definitions)
        names = {definition["metadata"]["name"] for definition in definitions}

        # `kubectl wait` fails on a definition that has no conditions yet.
        def are_served() -> bool:
            with contextlib.suppress(Refused):
                return names <= set(self.kubectl("api-resources", "--output=name").split())
            return False

        tools.wait_until(are_served, "the custom resource types")

    def add_namespace(
        self, name: str, profile: str, labels: Object | None = None, **metadata: Object
    ) -> None:
        labels = {"pod-security.kubernetes.io/enforce": profile, **(labels or {})}
        described = {"name": name, "labels": labels, **metadata}
        self.apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": described}])
        self.add_default_account(name)

    def add_default_account(self, namespace: str) -> None:
        """The controller manager's job, and none runs here."""
        self.kubectl("create", "serviceaccount", "default", "--namespace", namespace)

    def is_ready(self) -> bool:
        with contextlib.suppress(Refused):
            return self.kubectl("get", "--raw=/readyz") == "ok"
        return False


@contextlib.contextmanager
def serve(folder: Path, *flags: str, version: str = OLDEST_VERSION) -> Iterator[Cluster]:
    store_port, peer_port, port = (tools.free_port() for _ in range(3))
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    token, tls = secrets.token_hex(16), certificates.loopback()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    etcd = [
        tools.conda("etcd==3.4.16") / "bin/etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver = [
        tools.conda(f"kubernetes-server=={version}") / "bin/kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={tls.certificate}",
        f"--tls-private-key-file={tls.key}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={tls.key}",
        f"--service-account-signing-key-file={tls.key}",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--egress-selector-config-file={folder / 'egress.json'}",
        # Its finalizers would wait for a controller manager.
        "--disable-admission-plugins=StorageObjectInUseProtection",
        *flags,
    ]
    with (
        network.serve(folder / "egress.json") as services,
        tools.Server(etcd, port=store_port, log=folder / "etcd.log", health="/health"),
    ):
        cluster = Cluster(folder, port, token, services)
        with tools.Server(apiserver, port=port, log=folder / "apiserver.log", ready=cluster.is_ready):
            yield cluster
