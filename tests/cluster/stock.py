"""Pods as the controllers write them in a cluster where nothing of ours is configured.

Restated from KServe 0.20 (config/runtimes, config/llmisvcconfig, pkg/controller), KFServing 0.6.1 and
Seldon Core 1.18.2 (operator/controllers). KServe and KFServing leave the init container to `webhook`.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tests.cluster.manifests import Object

NAMESPACE = "team"
MODELS = "/mnt/models"
KSERVE_INITIALIZER = "kserve/storage-initializer:v0.20.0"
KFSERVING_INITIALIZER = "gcr.io/kfserving/storage-initializer:v0.4.0"
RCLONE_INITIALIZER = "seldonio/rclone-storage-initializer:1.18.2"
_TRITON = "nvcr.io/nvidia/tritonserver"
# The template's script is some 9,000 characters, most of which set up the network.
_LLM_SCRIPT = 'VLLM_VERSION=$(vllm --version 2>/dev/null | tail -1)\nHCA="/sys/class/infiniband/$$"\n' * 110
_LLM_SCRIPT += (
    'eval "exec vllm serve /mnt/models \\\n  --served-model-name "org/chat" ${VLLM_ADDITIONAL_ARGS} $@"'
)

_numbers = itertools.count()


def variables(**values: str) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]


def sklearnserver(tag: str = "v0.20.0") -> Object:
    arguments = ["--model_name=iris", f"--model_dir={MODELS}", "--http_port=8080"]
    return {"image": f"kserve/sklearnserver:{tag}", "args": arguments}


def tritonserver(*repositories: str) -> Object:
    stores = [f"--model-store={path}" for path in repositories or [MODELS]]
    return {"image": f"{_TRITON}:20.12-py3", "args": ["tritonserver", *stores, "--http-port=8080"]}


def pytorchserver(class_name: str) -> Object:
    arguments = [f"--model_class_name={class_name}", "--model_name=iris", f"--model_dir={MODELS}"]
    return {"image": "gcr.io/kfserving/pytorchserver:latest", "args": arguments}


def initializer(name: str, image: str, pairs: Mapping[str, str], volume: str) -> Object:
    """`pairs` gives the URI for each destination."""
    return {
        "name": name,
        "image": image,
        "args": [word for dest, uri in pairs.items() for word in (uri, dest)],
        "resources": {
            "requests": {"cpu": "100m", "memory": "100Mi"},
            "limits": {"cpu": "1", "memory": "1Gi"},
        },
        "volumeMounts": [{"name": volume, "mountPath": os.path.commonpath(pairs)}],
    }


def inject(spec: Object, server: Object, image: str, pairs: Mapping[str, str]) -> None:
    """What KServe and KFServing do to a pod, with the variables that they make of k8s/credentials."""
    volume = "kserve-provision-location"
    own = initializer("storage-initializer", image, pairs, volume)
    own["env"] = [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": "model-store", "key": key}}}
        for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
    ]
    own["terminationMessagePolicy"] = "FallbackToLogsOnError"
    spec.setdefault("initContainers", []).append(own)
    spec.setdefault("volumes", []).append({"name": volume, "emptyDir": {}})
    server.setdefault("volumeMounts", []).append(own["volumeMounts"][0] | {"readOnly": True})


def mount_claim(spec: Object, server: Object, uri: str) -> None:
    """What KServe does for pvc://, with no init container."""
    claim, _, path = uri.removeprefix("pvc://").partition("/")
    volume = {"name": "kserve-pvc-source", "persistentVolumeClaim": {"claimName": claim}}
    if volume not in spec.setdefault("volumes", []):
        spec["volumes"].append(volume)
        mount = {"name": volume["name"], "mountPath": MODELS, "subPath": path, "readOnly": True}
        server.setdefault("volumeMounts", []).append(mount)


def kserve(server: Object, uri: str | Mapping[str, str], component: str = "predictor") -> Object:
    """With several URIs, the controller adds the init container itself."""
    labels = {"serving.kserve.io/inferenceservice": "iris", "component": component}
    pod = _pod(labels, [{"name": "kserve-container", **server}, {"name": "queue-proxy", "image": "queue:1"}])
    if isinstance(uri, str):
        pod["metadata"]["annotations"]["internal.serving.kserve.io/storage-initializer-sourceuri"] = uri
    else:
        inject(pod["spec"], pod["spec"]["containers"][0], KSERVE_INITIALIZER, uri)
    return pod


def kfserving(server: Object, uri: str) -> Object:
    labels = {"serving.kubeflow.org/inferenceservice": "iris", "component": "predictor"}
    pod = _pod(labels, [{"name": "kfserving-container", **server}])
    pod["metadata"]["annotations"]["internal.serving.kubeflow.org/storage-initializer-sourceuri"] = uri
    return pod


def llm(uri: str, component: str = "llminferenceservice-workload", container: str = "main") -> Object:
    labels = {"app.kubernetes.io/name": "chat", "app.kubernetes.io/part-of": "llminferenceservice"}
    server = {
        "name": container,
        "image": "ghcr.io/llm-d/llm-d-cuda:v0.9.0",
        "command": ["/bin/bash", "-c", _LLM_SCRIPT, "--"],
    }
    pod = _pod(labels | {"app.kubernetes.io/component": component}, [server])
    inject(pod["spec"], server, KSERVE_INITIALIZER, {MODELS: uri})
    return pod


def llm_scheduler(uri: str) -> Object:
    """Its tokenizer sidecar gets a few of the model's files."""
    pod = llm(uri, "llminferenceservice-router-scheduler", "tokenizer")
    pod["spec"]["containers"].insert(
        0, {"name": "main", "image": "llm-d/llm-d-router-endpoint-picker:v0.10.0"}
    )
    pod["spec"]["initContainers"][0]["env"] += variables(
        STORAGE_ALLOW_PATTERNS='["tokenizer.json", "config.json"]'
    )
    return pod


class GraphNode(NamedTuple):
    container: Object
    uri: str


def mlserver_node(name: str, uri: str, runtime: str = "mlserver_sklearn.SKLearnModel") -> GraphNode:
    env = variables(
        MLSERVER_MODEL_IMPLEMENTATION=runtime, MLSERVER_MODEL_NAME=name, MLSERVER_MODEL_URI=MODELS
    )
    return GraphNode({"name": name, "image": "seldonio/mlserver:1.3.5-sklearn", "env": env}, uri)


def triton_node(name: str, uri: str) -> GraphNode:
    arguments = [
        "/opt/tritonserver/bin/tritonserver",
        f"--model-repository={MODELS}",
        "--strict-model-config=false",
    ]
    return GraphNode({"name": name, "image": f"{_TRITON}:21.08-py3", "args": arguments}, uri)


def seldon(*nodes: GraphNode, image: str = RCLONE_INITIALIZER, roles: Sequence[str] = ("model",)) -> Object:
    labels = {"seldon-deployment-id": "graph", "seldon-app": "graph-default"}
    pod = _pod(labels | {f"seldon.io/{role}": "true" for role in roles}, [])
    spec = pod["spec"] = {
        "securityContext": {"runAsUser": 8888},
        "initContainers": [],
        "containers": [],
        "volumes": [],
    }
    for container, uri in nodes:
        name, volume = (
            f"{container['name']}-{suffix}"[:63].removesuffix("-")
            for suffix in ("model-initializer", "provision-location")
        )
        own = initializer(name, image, {MODELS: uri}, volume)
        spec["initContainers"].append(own | {"envFrom": [{"secretRef": {"name": "model-store"}}]})
        spec["containers"].append(container | {"volumeMounts": [own["volumeMounts"][0] | {"readOnly": True}]})
        spec["volumes"].append({"name": volume, "emptyDir": {}})
    spec["containers"].append(
        {"name": "seldon-container-engine", "image": "seldonio/seldon-core-executor:1.18.2"}
    )
    return pod


def plain(server: Object) -> Object:
    """A pod of a Deployment that no controller knows."""
    return _pod({"app": "chat"}, [{"name": "server", **server}])


def within(namespace: str, pod: Object) -> Object:
    pod["metadata"]["namespace"] = namespace
    return pod


def annotated(pod: Object, scope: str = "", **options: str) -> Object:
    prefix = f"{scope}.storage-initializer" if scope else "storage-initializer"
    pod["metadata"]["annotations"] |= {f"{prefix}/{name.replace('_', '-')}": v for name, v in options.items()}
    return pod


def images(pod: Object) -> list[str]:
    return [own["image"] for own in pod["spec"].get("initContainers", [])]


def _pod(labels: Object, containers: list[Object]) -> Object:
    metadata = {"name": f"pod-{next(_numbers)}", "namespace": NAMESPACE, "labels": labels, "annotations": {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}}


URI = "s3://models/iris"
# A new pod of each controller.
PODS = {
    "kserve": lambda: kserve(sklearnserver(), URI),
    "kserve with several URIs": lambda: kserve(tritonserver(), {"/mnt/a": URI, "/mnt/b": URI}),
    "kfserving": lambda: kfserving(pytorchserver("Net"), URI),
    "llm": lambda: llm(URI),
    "seldon": lambda: seldon(mlserver_node("a", URI), triton_node("b", URI)),
}
