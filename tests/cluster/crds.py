"""The controllers' custom resource definitions.

No package registry has the YAML, but each project publishes a Python client generated from the same API
types. The schemas are read from those, so a misspelt or misplaced field is still refused. Kubernetes' own
types are left open, and are checked when they become a pod.

TEST_CRDS_DIR names a folder of the upstream YAML files to use instead.
"""

import ast
import os
import re
from pathlib import Path

import yaml

from tests.cluster.manifests import Object
from tests.support import tools

_CLIENTS = ("kserve==0.20.0", "kfserving==0.6.1", "seldon-deploy-sdk==2.4.0")
_RESOURCES = [
    ("kserve", "serving.kserve.io/v1beta1", "InferenceService", "Namespaced"),
    ("kserve", "serving.kserve.io/v1alpha1", "ClusterStorageContainer", "Cluster"),
    ("kserve", "serving.kserve.io/v1alpha1", "ClusterServingRuntime", "Cluster"),
    ("kserve", "serving.kserve.io/v1alpha1", "LocalModelCache", "Cluster"),
    ("kserve", "serving.kserve.io/v1alpha1", "LocalModelNodeGroup", "Cluster"),
    ("kfserving", "serving.kubeflow.org/v1beta1", "InferenceService", "Namespaced"),
    ("seldon_deploy_sdk", "machinelearning.seldon.io/v1", "SeldonDeployment", "Namespaced"),
]
_SCALARS = {"str": "string", "int": "integer", "bool": "boolean", "float": "number"}
_OPEN = {"x-kubernetes-preserve-unknown-fields": True}
# Seldon's client has its own, older copies of these.
_CORE_TYPES = ("PodSpec", "ObjectMeta")

Fields = dict[str, str]


def definitions() -> list[Object]:
    if folder := os.environ.get("TEST_CRDS_DIR"):
        return [yaml.safe_load(file.read_text()) for file in Path(folder).glob("*.yaml")]
    (packages,) = tools.python_env(*_CLIENTS, options=["--no-deps"]).glob("lib/*/site-packages")
    models = {client: _read_models(packages / client) for client in {row[0] for row in _RESOURCES}}
    return [_definition(models[client], *rest) for client, *rest in _RESOURCES]


def _read_models(package: Path) -> dict[str, Fields]:
    """Each class's field types by JSON name. Parsed, since importing would need every dependency."""
    models = {}
    for file in package.glob("models/*.py"):
        for model in (node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)):
            tables = {node.targets[0].id: node.value for node in model.body if isinstance(node, ast.Assign)}
            if types := tables.get("openapi_types") or tables.get("swagger_types"):
                names = ast.literal_eval(tables["attribute_map"])
                models[model.name] = {names[field]: kind for field, kind in ast.literal_eval(types).items()}
    return models


def _schema(models: dict[str, Fields], name: str, within: tuple[str, ...] = ()) -> Object:
    if name in _SCALARS:
        return {"type": _SCALARS[name]}
    if match := re.fullmatch(r"list\[(.*)]", name):
        return {"type": "array", "items": _schema(models, match[1], within)}
    if not models.get(name) or name in within or name in _CORE_TYPES:
        return _OPEN
    fields = {field: _schema(models, kind, (*within, name)) for field, kind in models[name].items()}
    return {"type": "object", "properties": fields}


def _definition(models: dict[str, Fields], api_version: str, kind: str, scope: str) -> Object:
    group, version = api_version.split("/")
    fields = models.get(f"{version.capitalize()}{kind}") or models[kind]
    schema = {"type": "object", "properties": {"spec": _schema(models, fields["spec"])}}
    plural = f"{kind.lower()}s"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
            ],
        },
    }
