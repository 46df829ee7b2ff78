"""The files in k8s/, as kustomize renders them."""

import functools
from pathlib import Path
from typing import Any

import yaml

from initializer.core.version import __version__
from tests.support import tools

K8S = tools.ROOT / "k8s"
IMAGE = f"registry.example/storage-initializer:{__version__}"
BASES = sorted(
    str(file.parent.relative_to(K8S))
    for file in K8S.rglob("kustomization.yaml")
    if yaml.safe_load(file.read_text())["kind"] == "Kustomization"
)
# These hold the admission policy, which would change the pods of other tests.
POLICY_BASES = ("auto", "auto-1.36")

Object = dict[str, Any]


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
