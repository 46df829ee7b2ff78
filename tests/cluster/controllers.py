"""The pod that each controller would make of a resource.

The controllers are Go programs that ship only as images, so this restates the parts that touch the init
container: KServe 0.20, KFServing 0.6.1 and Seldon Core 1.18.

In KServe, pkg/webhook/admission/pod/storage_initializer_injector.go chooses and merges the init container,
pkg/controller/v1alpha2/llmisvc/workload_storage.go writes an LLMInferenceService's, and
pkg/controller/v1alpha1/localmodelnode/controller.go starts the cache's job. KFServing's injector has the same
path. Seldon's are model_initializer_injector.go and seldondeployment_prepackaged_servers.go, in
operator/controllers.
"""

import json
import os

from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import Object

MODELS = "/mnt/models"
# The controller would choose the server's image, and nothing here pulls it.
_SERVER_IMAGE = "server.example/server:1"


def from_deployment(deployment: Object) -> Object:
    template = deployment["spec"]["template"]
    return _pod(deployment, template["spec"])


def from_kserve(cluster: Cluster, service: Object, storage_container: Object) -> Object:
    predictor, settings = service["spec"]["predictor"], storage_container["spec"]
    if several := predictor.get("storageUris"):
        assert settings["supportsMultiModelDownload"]
        pairs = [(item["uri"], item["mountPath"]) for item in several]
    else:
        pairs = [(predictor["model"]["storageUri"], MODELS)]
    assert settings["workloadType"] == "initContainer"
    assert supports(storage_container, pairs[0][0])
    env = _account_variables(cluster, _namespace(service), predictor, "serving.kserve.io")
    initializer = settings["container"] | {
        "args": [word for pair in pairs for word in pair],
        "env": env + settings["container"].get("env", []),
    }
    mount = os.path.commonpath([dest for _, dest in pairs])
    pod = _serving_pod(service, predictor["model"], initializer, mount)
    name = service["metadata"]["name"]
    pod["metadata"]["labels"] = {"component": "predictor", "serving.kserve.io/inferenceservice": name}
    return pod


def from_local_model_cache(cluster: Cluster, cache: Object, storage_container: Object) -> Object:
    settings, namespace = storage_container["spec"], "kserve-localmodel-jobs"
    assert settings["workloadType"] == "localModelDownloadJob"
    assert supports(storage_container, cache["spec"]["sourceModelUri"])
    env = _account_variables(cluster, namespace, cache["spec"], "serving.kserve.io")
    job = settings["container"] | {
        "args": [cache["spec"]["sourceModelUri"], MODELS],
        "env": settings["container"].get("env", []) + env,
        "volumeMounts": [{"name": "kserve-pvc-source", "mountPath": MODELS, "subPath": "models/key"}],
    }
    spec = {
        "containers": [job],
        "restartPolicy": "Never",
        "securityContext": {"fsGroup": 1000},
        "volumes": [{"name": "kserve-pvc-source", "persistentVolumeClaim": {"claimName": "download"}}],
    }
    return _pod({"metadata": {"name": cache["metadata"]["name"], "namespace": namespace}}, spec)


def from_kfserving(cluster: Cluster, service: Object, config_map: Object) -> Object:
    predictor, config = service["spec"]["predictor"], json.loads(config_map["data"]["storageInitializer"])
    server = predictor["pytorch"]
    initializer = {
        "name": "storage-initializer",
        "image": config["image"],
        "args": [server["storageUri"], MODELS],
        "env": _account_variables(cluster, _namespace(service), predictor, "serving.kubeflow.org"),
        "resources": {
            "requests": {"cpu": config["cpuRequest"], "memory": config["memoryRequest"]},
            "limits": {"cpu": config["cpuLimit"], "memory": config["memoryLimit"]},
        },
        "securityContext": server.get("securityContext"),
    }
    return _serving_pod(service, server, initializer, MODELS)


def from_seldon(deployment: Object, helm_values: Object) -> Object:
    (predictor,) = deployment["spec"]["predictors"]
    unit = predictor["graph"]
    volume, name = f"{unit['name']}-provision-location", f"{unit['name']}-model-initializer"
    mount = {"name": volume, "mountPath": MODELS}
    spec = {"securityContext": {"runAsUser": 8888}, "containers": [{"name": unit["name"]}]}
    spec |= predictor["componentSpecs"][0]["spec"] if "componentSpecs" in predictor else {}
    if not any(container["name"] == name for container in spec.get("initContainers", [])):
        secret = unit.get("envSecretRefName") or helm_values["predictiveUnit"]["defaultEnvSecretRefName"]
        initializer = {
            "name": name,
            "image": unit.get("storageInitializerImage") or helm_values["storageInitializer"]["image"],
            "args": [unit["modelUri"], MODELS],
            "envFrom": [{"secretRef": {"name": secret}}],
            "volumeMounts": [mount],
        }
        spec |= {"initContainers": [initializer], "volumes": [{"name": volume, "emptyDir": {}}]}
    (server,) = spec["containers"]
    assert server["name"] == unit["name"]
    containers = [{"image": _SERVER_IMAGE, "volumeMounts": [mount | {"readOnly": True}]} | server]
    if predictor.get("annotations", {}).get("seldon.io/no-engine") != "true":
        context = {"runAsUser": 8888, "allowPrivilegeEscalation": False}
        containers += [
            {"name": "seldon-container-engine", "image": _SERVER_IMAGE, "securityContext": context}
        ]
    return _pod(deployment, spec | {"containers": containers})


def supports(storage_container: Object, uri: str) -> bool:
    return any(uri.startswith(form["prefix"]) for form in storage_container["spec"]["supportedUriFormats"])


def _account_variables(cluster: Cluster, namespace: str, spec: Object, prefix: str) -> list[Object]:
    (reference,) = cluster.get("serviceaccount", spec["serviceAccountName"], namespace)["secrets"]
    notes = cluster.get("secret", reference["name"], namespace)["metadata"]["annotations"]
    endpoint, https = notes[f"{prefix}/s3-endpoint"], notes[f"{prefix}/s3-usehttps"]
    return [
        *(
            {"name": key, "valueFrom": {"secretKeyRef": {"name": reference["name"], "key": key}}}
            for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        ),
        {"name": "S3_USE_HTTPS", "value": https},
        {"name": "S3_ENDPOINT", "value": endpoint},
        {"name": "AWS_ENDPOINT_URL", "value": f"{'http' if https == '0' else 'https'}://{endpoint}"},
    ]


def _serving_pod(service: Object, server: Object, initializer: Object, folder: str) -> Object:
    predictor, mount = service["spec"]["predictor"], {"name": "provision-location", "mountPath": folder}
    container = {"name": "server", "image": _SERVER_IMAGE, "securityContext": server.get("securityContext")}
    spec = {
        "serviceAccountName": predictor["serviceAccountName"],
        "securityContext": predictor.get("securityContext"),
        "initContainers": [initializer | {"volumeMounts": [mount]}],
        "containers": [container | {"volumeMounts": [mount | {"readOnly": True}]}],
        "volumes": [{"name": mount["name"], "emptyDir": {}}],
    }
    return _pod(service, spec, service["metadata"].get("annotations"))


def _namespace(resource: Object) -> str:
    return resource["metadata"]["namespace"]


def _pod(owner: Object, spec: Object, annotations: Object | None = None) -> Object:
    metadata = {"name": owner["metadata"]["name"], "namespace": _namespace(owner), "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
