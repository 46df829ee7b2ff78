"""MLServer's pods in which the server may open another path than the destination."""

from tests.cluster import stock
from tests.cluster.manifests import Object

# What the log says of each.
UNCERTAIN = {
    "valueFrom": "the server's variable MLSERVER_MODEL_URI is not known",
    "envFrom": "the server's variable MLSERVER_MODELS_DIR is not known",
    "subPath": "mounts the model's volume at another path",
    "a later init container": "a later init container mounts",
}


def uncertain_pod(case: str, uri: str) -> Object:
    pod = stock.seldon(stock.mlserver_node("a", uri))
    (own,), server = pod["spec"]["initContainers"], pod["spec"]["containers"][0]
    if case == "valueFrom":
        pod["metadata"]["annotations"]["model"] = f"{stock.MODELS}/iris.joblib"
        source = {"fieldRef": {"fieldPath": "metadata.annotations['model']"}}
        server["env"][-1] = {"name": "MLSERVER_MODEL_URI", "valueFrom": source}
    elif case == "envFrom":
        server["envFrom"] = [{"secretRef": {"name": "server-settings", "optional": True}}]
    elif case == "subPath":
        server["volumeMounts"][0]["subPath"] = "export"
    else:
        later = {"name": "convert", "image": "team/convert:1", "volumeMounts": own["volumeMounts"]}
        pod["spec"]["initContainers"].append(later)
    return pod
