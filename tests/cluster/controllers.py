"""The pod that each controller would make of a resource.

The controllers are Go programs that ship only as images, so this restates the parts that touch the init
container: KServe 0.20, KFServing 0.6.1 and Seldon Core 1.18.

In KServe, pkg/webhook/admission/pod/storage_initializer_injector.go chooses and merges the init container,
pkg/controller/v1alpha2/llmisvc/workload_storage.go writes an LLMInferenceService's, and
pkg/controller/v1alpha1/localmodelnode/controller.go starts the cache's job. KFServing's injector has the same
path. Seldon's are model_initializer_injector.go and seldondeployment_prepackaged_servers.go, in
operator/controllers.
"""

from tests.cluster import stock
from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import Object

MODELS = "/mnt/models"
_VOLUME = "provision-location"
# The controller would choose the server's image, and nothing here pulls it.
_SERVER_IMAGE = "server.example/server:1"


def from_deployment(deployment: Object) -> Object:
    template = deployment["spec"]["template"]
    return _pod(deployment, template["spec"], template["metadata"].get("annotations"))


def from_kserve(cluster: Cluster, service: Object) -> Object:
    predictor = service["spec"]["predictor"]
    several = {item["mountPath"]: item["uri"] for item in predictor.get("storageUris", [])}
    pairs = several or {MODELS: predictor["model"]["storageUri"]}
    # The chart's ClusterStorageContainer named default has this context.
    context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True}
    initializer = stock.initializer("storage-initializer", stock.KSERVE_INITIALIZER, pairs, _VOLUME)
    server = {"name": "kserve-container", "image": _SERVER_IMAGE}
    server["securityContext"] = predictor["model"]["securityContext"]
    return _serving_pod(cluster, service, server, initializer | {"securityContext": context})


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


def from_kfserving(cluster: Cluster, service: Object) -> Object:
    model = service["spec"]["predictor"]["pytorch"]
    context, pairs = {"securityContext": model["securityContext"]}, {MODELS: model["storageUri"]}
    initializer = stock.initializer("storage-initializer", stock.KFSERVING_INITIALIZER, pairs, _VOLUME)
    server = {"name": "kfserving-container", **stock.pytorchserver(model["modelClassName"])}
    return _serving_pod(cluster, service, server | context, initializer | context)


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


def _serving_pod(cluster: Cluster, service: Object, server: Object, initializer: Object) -> Object:
    predictor, group = service["spec"]["predictor"], service["apiVersion"].partition("/")[0]
    env = _account_variables(cluster, _namespace(service), predictor, group)
    spec = {
        "serviceAccountName": predictor["serviceAccountName"],
        "securityContext": predictor.get("securityContext"),
        "initContainers": [initializer | {"env": env}],
        "containers": [server | {"volumeMounts": [initializer["volumeMounts"][0] | {"readOnly": True}]}],
        "volumes": [{"name": _VOLUME, "emptyDir": {}}],
    }
    pod = _pod(service, spec, service["metadata"].get("annotations"))
    name = service["metadata"]["name"]
    pod["metadata"]["labels"] = {"component": "predictor", f"{group}/inferenceservice": name}
    return pod


def _namespace(resource: Object) -> str:
    return resource["metadata"]["namespace"]


def _pod(owner: Object, spec: Object, annotations: Object | None = None) -> Object:
    metadata = {"name": owner["metadata"]["name"], "namespace": _namespace(owner), "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
