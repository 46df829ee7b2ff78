"""A mutating webhook that injects the stock initializer, as KServe's and KFServing's do."""

import base64
import contextlib
import json
import ssl
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.cluster import stock
from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import Object
from tests.support import certificates, tools

# By API group: the server's container, and the image in the controller's ConfigMap.
_CONTROLLERS = {
    "serving.kserve.io": ("kserve-container", stock.KSERVE_INITIALIZER),
    "serving.kubeflow.org": ("kfserving-container", stock.KFSERVING_INITIALIZER),
}


def _mutate(pod: Object, group: str) -> Object:
    spec, (name, image) = pod["spec"], _CONTROLLERS[group]
    uri = pod["metadata"].get("annotations", {}).get(f"internal.{group}/storage-initializer-sourceuri")
    if uri and not any(own["name"] == "storage-initializer" for own in spec.get("initContainers", [])):
        server = next(container for container in spec["containers"] if container["name"] == name)
        if uri.startswith("pvc://"):
            stock.mount_claim(spec, server, uri)
        else:
            stock.inject(spec, server, image, {stock.MODELS: uri})
    return spec


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = review.pop("request")
        spec = _mutate(request["object"], self.path.strip("/").partition("?")[0])
        patch = base64.b64encode(json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode())
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch.decode()}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": response}).encode())

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


def _configuration(port: int) -> Object:
    authority = base64.b64encode(Path(certificates.loopback().ca).read_bytes()).decode()
    webhooks = [
        {
            "name": f"pod-mutator.{group}",
            "clientConfig": {"url": f"https://127.0.0.1:{port}/{group}", "caBundle": authority},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
            ],
            "objectSelector": {
                "matchExpressions": [{"key": f"{group}/inferenceservice", "operator": "Exists"}]
            },
            "reinvocationPolicy": "IfNeeded" if group == "serving.kserve.io" else "Never",
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1beta1"],
        }
        for group in _CONTROLLERS
    ]
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        # Webhooks are called in the order of these names. Ours has the harder task if it comes first.
        "metadata": {"name": "the-inferenceservice"},
        "webhooks": webhooks,
    }


@contextlib.contextmanager
def serve(cluster: Cluster) -> Iterator[None]:
    tls, context = certificates.loopback(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.certificate, tls.key)
    with _Server(("127.0.0.1", tools.free_port()), _Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            cluster.apply([_configuration(server.server_port)])
            probe = stock.kserve(stock.sklearnserver(), "s3://models/m")
            tools.wait_until(lambda: "initContainers" in cluster.admit(probe)["spec"], "the webhook")
            yield
        finally:
            server.shutdown()
