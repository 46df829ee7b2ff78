"""Pods with the status that a kubelet reports."""

import json

from tests.cluster import stock
from tests.support.webhook import IMAGE

OLD, NEW = "sha256:" + "a" * 64, "sha256:" + "b" * 64
URI = "s3://models/iris"
WAITING = {"state": {"waiting": {"reason": "PodInitializing"}}}
RUNNING = {"state": {"running": {}}}


def ended(message="", code=0, reason="Completed"):
    return {"state": {"terminated": {"exitCode": code, "message": message, "reason": reason}}}


def succeeded(digest=OLD, **fields):
    """With no `fields`, this is the message of release 0.2."""
    return ended(json.dumps({"digest": digest, "revision": None, "server": None, "warnings": []} | fields))


def crash_looping(message, code):
    last = ended(message, code, "Error")["state"]
    return {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": last, "restartCount": 4}


def model_pod(*statuses, image=IMAGE, uri=URI, service="iris", then=()):
    """A KServe pod. `then` has the name and the arguments of each further init container of ours."""
    pod = stock.kserve(stock.sklearnserver(), {stock.MODELS: uri})
    pod["metadata"]["labels"]["serving.kserve.io/inferenceservice"] = service
    (own,) = containers = pod["spec"]["initContainers"]
    own["image"] = image
    for name, *arguments in then:
        sidecar = {"restartPolicy": "Always"} if arguments[0] == "watch" else {}
        containers.append(own | {"name": name, "image": IMAGE, "args": arguments} | sidecar)
    return with_statuses(pod, *statuses)


def with_statuses(pod, *statuses):
    required = {"imageID": "", "ready": False, "restartCount": 0}
    pod["status"] = {
        "initContainerStatuses": [
            required | {"name": own["name"], "image": own["image"]} | status
            for own, status in zip(pod["spec"].get("initContainers", []), statuses, strict=False)
        ]
    }
    return pod


def watching(*statuses, **options):
    return model_pod(*statuses, then=[("storage-initializer-watch", "watch", URI, stock.MODELS)], **options)


def owned(pod, deployment, template="5d9c"):
    owner = {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "name": f"{deployment}-{template}",
        "uid": template,
    }
    pod["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    pod["metadata"]["labels"]["pod-template-hash"] = template
    return pod
