"""A real API server stores each base, and is strict enough for that to mean something."""

import json
import shutil

import pytest
import yaml

from tests.cluster import controllers
from tests.cluster.apiserver import Refused
from tests.cluster.manifests import BASES, IMAGE, K8S, POLICY_BASES, load, only, render

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("base", [base for base in BASES if base not in POLICY_BASES])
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
        ("kserve", "supportsMultiModelDownload"),
        ("kserve-several-models", "storageUris"),
        ("incidents/4-pytorch-class-file", "modelClassName"),
        ("seldon", "modelUri"),
    ],
)
def test_a_misspelt_field_is_refused(cluster, base, field):
    misspelt = json.loads(json.dumps(render(base)).replace(field, f"{field}x"))
    with pytest.raises(Refused, match=f"{field}x"):
        cluster.apply(misspelt, "--dry-run=server")


INSTALLED = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "inferenceservice-config", "namespace": "default"},
    "data": {"predictors": "{}", "storageInitializer": '{"image": "other:1"}'},
}


def assert_only_the_initializer_changed(config_map):
    assert config_map["data"]["predictors"] == "{}"
    assert json.loads(config_map["data"]["storageInitializer"])["image"] == IMAGE


def test_kfservings_config_is_patched_in_place(cluster, apply):
    apply([INSTALLED])
    target = ("configmap", "inferenceservice-config")
    cluster.kubectl("patch", *target, "--patch-file", K8S / "kfserving/patch.yaml")
    assert_only_the_initializer_changed(cluster.get(*target, "default"))


def test_kfservings_config_is_patched_as_a_component(apply, tmp_path):
    shutil.copytree(K8S / "kfserving", tmp_path / "initializer")
    (tmp_path / "installed.yaml").write_text(yaml.safe_dump(INSTALLED))
    (tmp_path / "kustomization.yaml").write_text("resources: [installed.yaml]\ncomponents: [initializer]\n")
    assert_only_the_initializer_changed(only(apply(render(tmp_path)), "ConfigMap"))


def test_seldons_own_init_container_cannot_pass_restricted(cluster):
    deployment = only(render("seldon"), "SeldonDeployment")
    del deployment["spec"]["predictors"][0]["componentSpecs"][0]["spec"]["initContainers"]
    with pytest.raises(Refused, match=r"violates PodSecurity.*classifier-model-initializer"):
        cluster.admit(controllers.from_seldon(deployment, *load("seldon/values.yaml")))
