"""A real API server stores each base, and is strict enough for that to mean something."""

import json

import pytest

from tests.cluster import controllers
from tests.cluster.apiserver import Refused
from tests.cluster.manifests import BASES, load, only, render

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("base", [base for base in BASES if base != "auto"])
def test_a_base_is_stored_and_its_pods_are_admitted(cluster, apply, base):
    stored = apply(base)
    assert [item["kind"] for item in stored] == [item["kind"] for item in render(base)]
    for deployment in (item for item in stored if item["kind"] == "Deployment"):
        assert cluster.admit(controllers.from_deployment(deployment))["metadata"]["namespace"] == "models"


def test_the_namespace_refuses_a_host_path(cluster):
    pod = controllers.from_deployment(only(render("triton"), "Deployment"))
    pod["spec"]["volumes"].append({"name": "cache", "hostPath": {"path": "/var/cache"}})
    with pytest.raises(Refused, match=r'violates PodSecurity "restricted.*hostPath'):
        cluster.admit(pod)


@pytest.mark.parametrize(
    ("base", "field"),
    [
        ("registries", "supportsMultiModelDownload"),
        ("kserve-several-models", "storageUris"),
        ("incidents/4-pytorch-class-file", "modelClassName"),
        ("seldon", "modelUri"),
    ],
)
def test_a_misspelt_field_is_refused(cluster, base, field):
    misspelt = json.loads(json.dumps(render(base)).replace(field, f"{field}x"))
    with pytest.raises(Refused, match=f"{field}x"):
        cluster.apply(misspelt, "--dry-run=server")


def test_seldons_own_init_container_cannot_pass_restricted(cluster):
    deployment = only(render("seldon"), "SeldonDeployment")
    del deployment["spec"]["predictors"][0]["componentSpecs"][0]["spec"]["initContainers"]
    with pytest.raises(Refused, match=r"violates PodSecurity.*classifier-model-initializer"):
        cluster.admit(controllers.from_seldon(deployment, *load("seldon/values.yaml")))
