"""Runs `storage-initializer webhook`, and talks to it as the API server does.

with Webhook(mount(tmp_path / "settings", SETTINGS), *loopback_certificate()) as webhook:
    assert webhook.review(pod)["allowed"]
"""

import base64
import contextlib
import copy
import http.client
import json
import shutil
import ssl
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jsonpatch
from prometheus_client.parser import text_string_to_metric_families

from tests.support import certificates, tools
from tests.support.command import COMMAND, Variables, start

Object = dict[str, Any]

IMAGE = "registry.example/storage-initializer:1"
SETTINGS = {"image": IMAGE}


def mount(directory: Path, files: Mapping[str, str | bytes]) -> Path:
    """Write or update a ConfigMap's or a Secret's volume in the kubelet's steps."""
    directory.mkdir(exist_ok=True)
    data = directory / "..data"
    old, new = data.resolve(), Path(tempfile.mkdtemp(prefix="..", dir=directory))
    for name, content in files.items():
        (new / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (directory / "..data_tmp").symlink_to(new.name)
    (directory / "..data_tmp").replace(data)
    visible = {path.name for path in directory.iterdir() if not path.name.startswith("..")}
    for name in files.keys() - visible:
        (directory / name).symlink_to(f"..data/{name}")
    for name in visible - files.keys():
        (directory / name).unlink()
    if old.name != "..data":
        shutil.rmtree(old)
    return directory


def loopback_certificate() -> tuple[object, ...]:
    tls = certificates.loopback()
    return ("--tls-cert", tls.certificate, "--tls-key", tls.key)


def kubeconfig(path: Path, server: str, user: Object, namespace: str = "default", **cluster: object) -> Path:
    cluster = {"server": server, "certificate-authority": str(certificates.loopback().ca), **cluster}
    document = {
        "current-context": "main",
        "contexts": [{"name": "main", "context": {"cluster": "c", "user": "u", "namespace": namespace}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    }
    path.write_text(json.dumps(document))
    return path


def envelope(pod: object, **request: object) -> bytes:
    defaults = {
        "uid": "705ab4f5",
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "operation": "CREATE",
        "namespace": "team",
        "object": pod,
    }
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": defaults | request}
    return json.dumps(review).encode()


def patched(pod: Object, response: Object) -> Object:
    """The pod as the API server would store it."""
    assert response["allowed"], response
    patch = json.loads(base64.b64decode(response.get("patch", "W10=")))
    return jsonpatch.apply_patch(copy.deepcopy(pod), patch)


def unverified() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Webhook:
    """One replica on a port of its own. Entering the `with` block waits until it listens."""

    def __init__(
        self,
        settings: Path,
        *options: object,
        env: Variables | None = None,
        command: Sequence[object] = COMMAND,
        port: int | None = None,
    ) -> None:
        self.port = port or tools.free_port()
        words = ("webhook", "--settings", settings, "--listen", f"127.0.0.1:{self.port}", *options)
        self.running = start(*words, env=env, command=command)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.running)
            self.wait_for("listening on")
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.running.__exit__()

    def wait_for(self, phrase: str, times: int = 1) -> None:
        def is_logged() -> bool:
            return self.running.output.count(phrase) >= times

        with contextlib.suppress(TimeoutError):
            tools.wait_until(lambda: self.running.finished or is_logged(), repr(phrase), 60)
        assert is_logged(), f"{phrase!r} is not in:\n{self.running.output}"

    @contextlib.contextmanager
    def connect(self) -> Iterator[http.client.HTTPSConnection]:
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=unverified())
        with contextlib.closing(connection):
            connection.connect()
            yield connection

    def request(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        with self.connect() as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def review(self, pod: object, **request: object) -> Object:
        status, text = self.request("POST", "/mutate?timeout=10s", envelope(pod, **request))
        assert status == 200, text
        return json.loads(text)["response"]

    def is_ready(self) -> bool:
        return self.request("GET", "/ready")[0] == 200

    def certificate(self) -> str:
        """The one that a new connection gets, in PEM."""
        return ssl.get_server_certificate(("127.0.0.1", self.port), timeout=60)

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.request("GET", "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        wanted = (f"storage_initializer_webhook_{name}", labels)
        return next(sample.value for sample in samples if (sample.name, sample.labels) == wanted)
