"""The files in k8s/, as kustomize and Helm render them."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import yaml

from initializer.core.version import __version__
from tests.support import tools

K8S = tools.ROOT / "k8s"
CHART = K8S / "chart"
IMAGE = f"registry.example/storage-initializer:{__version__}"
# The name of the Helm release, and of nearly all that it installs.
NAME = NAMESPACE = "storage-initializer"
BASES = sorted(
    str(file.parent.relative_to(K8S))
    for file in K8S.rglob("kustomization.yaml")
    if yaml.safe_load(file.read_text())["kind"] == "Kustomization"
)

Object = dict[str, Any]


def helm_program() -> Path:
    return tools.conda("kubernetes-helm==4.2.0") / "bin/helm"


def template(values: Object, *options: str) -> list[Object]:
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(values, file)
        file.flush()
        text = tools.call(helm_program(), "template", NAME, CHART, "-n", NAMESPACE, "-f", file.name, *options)
    return list(filter(None, yaml.safe_load_all(text)))


@functools.cache
def _kustomize(folder: Path) -> str:
    return tools.call(tools.conda("kustomize==5.8.1") / "bin/kustomize", "build", folder)


def render(base: str | Path) -> list[Object]:
    return list(yaml.safe_load_all(_kustomize(K8S / base)))


def load(path: str) -> list[Object]:
    return list(yaml.safe_load_all((K8S / path).read_text()))


def only(objects: list[Object], kind: str) -> Object:
    (found,) = (item for item in objects if item["kind"] == kind)
    return found
