"""Admits a pod as an API server would, with no server, and runs its init containers as plain processes."""

import copy
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import jsonpatch

from initializer.admission import AdmissionSettings, review
from tests.cluster import stock
from tests.cluster.manifests import IMAGE, Object
from tests.support.command import Result
from tests.support.warm import forked

MODELS = stock.MODELS
DIGEST = "sha256:" + "0" * 64
INTERNAL = "internal.serving.kserve.io"


def settings(**values: str) -> AdmissionSettings:
    return AdmissionSettings.model_validate(
        {"image": IMAGE} | {k.replace("_", "-"): v for k, v in values.items()}
    )


def namespace(labels: Object | None = None, **options: str) -> Object:
    metadata = {"name": stock.NAMESPACE, "labels": labels, "annotations": {}}
    return stock.annotated({"metadata": metadata}, **options)


class Admitted(NamedTuple):
    pod: Object
    warnings: str

    @property
    def containers(self) -> list[Object]:
        return self.pod["spec"].get("initContainers", [])

    @property
    def names(self) -> list[str]:
        return [container["name"] for container in self.containers]

    @property
    def status(self) -> str:
        return self.pod["metadata"]["annotations"]["storage-initializer/status"]

    def options(self, index: int = -1) -> dict[str, str]:
        """An init container's variables that have a value of their own, without their prefix."""
        env = self.containers[index].get("env", [])
        assert len({variable["name"] for variable in env}) == len(env)
        return {v["name"].removeprefix("STORAGE_"): v.get("value", "") for v in env if "valueFrom" not in v}


class Refused(Exception):
    pass


def admit(pod: Object, space: Object | None = None, **values: str) -> Admitted:
    """Call us before KServe's webhook and after it. Neither that order nor a further call may matter."""
    config, results = settings(**values), []
    for first_call in (True, False):
        current = copy.deepcopy(pod)
        if first_call:
            current, _ = _call(current, space, config)
        kserve_webhook(current)
        current, warnings = _call(current, space, config)
        assert review(current, space, config).patch == []
        results.append(Admitted(current, "\n".join(warnings)))
    assert results[0] == results[1]
    return results[0]


def _call(pod: Object, space: Object | None, config: AdmissionSettings) -> tuple[Object, tuple[str, ...]]:
    given = copy.deepcopy(pod)
    decision = review(given, space, config)
    assert given == pod
    if decision.refusal:
        assert decision.patch == []
        raise Refused(decision.refusal)
    return jsonpatch.apply_patch(pod, json.loads(json.dumps(decision.patch))), decision.warnings


def mount(pod: Object, path: str, name: str, source: Object, index: int = 0, **fields: object) -> Object:
    """Give the pod a volume, and one of its containers a mount of it."""
    pod["spec"].setdefault("volumes", []).append({"name": name, **source})
    own = {"name": name, "mountPath": path, **{key: value for key, value in fields.items() if value}}
    pod["spec"]["containers"][index].setdefault("volumeMounts", []).append(own)
    return pod


def claim(name: str) -> Object:
    return {"persistentVolumeClaim": {"claimName": name}}


def in_local_model_cache(pod: Object, source: str) -> Object:
    pod["metadata"]["labels"][f"{INTERNAL}/localmodel"] = "iris"
    notes = {f"{INTERNAL}/localmodel-sourceuri": source, f"{INTERNAL}/localmodel-pvc-name": "iris-workers"}
    pod["metadata"]["annotations"] |= notes
    return pod


def kserve_webhook(pod: Object) -> None:
    """Restates pkg/webhook/admission/pod/storage_initializer_injector.go and pkg/utils/storage.go of 0.20."""
    notes, spec = pod["metadata"].get("annotations") or {}, pod["spec"]
    uri = next((value for key, value in notes.items() if key.endswith("storage-initializer-sourceuri")), None)
    if not uri or any(own["name"] == "storage-initializer" for own in spec.get("initContainers", [])):
        return
    if f"{INTERNAL}/localmodel" in pod["metadata"]["labels"]:
        key = hashlib.sha256(notes[f"{INTERNAL}/localmodel-sourceuri"].encode()).hexdigest()[:16]
        uri = f"pvc://{notes[f'{INTERNAL}/localmodel-pvc-name']}/models/{key}/"
    scheme, _, rest = uri.partition("://")
    if scheme == "pvc":
        name, _, path = rest.partition("/")
        mount(pod, MODELS, "kserve-pvc-source", claim(name), subPath=path, readOnly=True)
    elif scheme == "oci+native":
        mount(pod, MODELS, "mnt-models", {"image": {"reference": rest}}, subPath="models", readOnly=True)
    elif scheme == "oci":
        mount(pod, "/mnt", "kserve-provision-location", {"emptyDir": {}})
        car = {"name": "modelcar", "image": rest, "volumeMounts": spec["containers"][0]["volumeMounts"][-1:]}
        spec["containers"].append(car)
        spec.setdefault("initContainers", []).append({"name": "modelcar-init", "image": rest})
    else:
        is_kserve = "serving.kserve.io/inferenceservice" in pod["metadata"]["labels"]
        image = stock.KSERVE_INITIALIZER if is_kserve else stock.KFSERVING_INITIALIZER
        stock.inject(spec, spec["containers"][0], image, {MODELS: uri})


class Node:
    """Each volume is a directory named after it, and the Secret `model-store` holds `secret`."""

    def __init__(self, directory: Path, secret: dict[str, str]) -> None:
        self.directory, self.secret = directory, secret
        self.termination_log = directory / "termination-log"

    def folder(self, admitted: Admitted, path: str = MODELS) -> Path:
        """What the first container has at a mount's path."""
        return self._mounts(admitted.pod["spec"]["containers"][0])[path]

    def run(self, admitted: Admitted, index: int = -1, **options: int) -> Result:
        container = admitted.containers[index]
        assert container["image"] == IMAGE and "command" not in container
        mounts = self._mounts(container)
        any_mount = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, mounts))})(?![\w.-])")

        def local(text: str) -> str:
            return any_mount.sub(lambda found: str(mounts[found[1]]), text.replace("$$", "$"))

        env = dict(self.secret) if container.get("envFrom") else {}
        for variable in container["env"]:
            key = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
            env[variable["name"]] = self.secret[key] if key else local(variable.get("value", ""))
        self.termination_log.write_text("")
        env |= {"STORAGE_TERMINATION_LOG": str(self.termination_log), "STORAGE_PVC_MOUNT": local("/mnt/pvc")}
        return forked(*map(local, container["args"]), env=env, **options)

    def _mounts(self, container: Object) -> dict[str, Path]:
        mounts = {
            m["mountPath"]: self.directory / m["name"] / m.get("subPath", "")
            for m in container["volumeMounts"]
        }
        for folder in mounts.values():
            if not folder.exists():
                folder.mkdir(parents=True)
        return mounts
