"""What can be checked of the manifests, the workflow and the compose file with no cluster or engine."""

import json
import re
from dataclasses import fields

import pytest

from initializer.core.settings import Settings, variable_for
from initializer.discovery.images import ImageTable
from tests.cluster.advice import advised_options
from tests.cluster.controllers import supports
from tests.cluster.manifests import BASES, IMAGE, K8S, load, only, render
from tests.support import tools

TEXT = "\n".join(file.read_text() for file in K8S.rglob("*") if file.is_file())


@pytest.mark.parametrize("base", BASES)
def test_a_base_builds_and_pins_every_image(base):
    objects = render(base)
    assert objects
    for image in re.findall(r'"(?:image|storageInitializerImage)": "([^"]+)"', json.dumps(objects)):
        assert re.search(r":[^/:]*\d[^/:]*$", image), f"{image} has no version"


def test_one_name_at_this_version_stands_for_our_image():
    pages = [(tools.ROOT / "docs" / name).read_text() for name in ("kubernetes.md", "image.md")]
    assert set(re.findall(r"[\w./]*/storage-initializer:[\w.]*\w", "\n".join([TEXT, *pages]))) == {IMAGE}
    assert "latest" not in TEXT


def test_every_variable_is_a_real_option():
    options = {variable_for(option.name) for option in fields(Settings)}
    gate = {f"STORAGE_POLICY_{name}" for name in ("ALLOW_SOURCES", "PICKLES", "PICKLE_IMPORTS")}
    facts = {f"STORAGE_SERVER_{name}" for name in ("IMAGE", "ROLE", "SERVICE")}
    assert {"STORAGE_SERVER"} < set(re.findall(r"STORAGE_[A-Z0-9_]+", TEXT)) <= options | gate | facts


def test_every_option_that_a_message_advises_has_an_annotation():
    assert {"allow_broken", "ignore_patterns", "max_files", "version_policy"} < advised_options()
    env = only(render("kserve"), "ClusterStorageContainer")["spec"]["container"]["env"]
    paths = {variable["name"]: variable["valueFrom"]["fieldRef"]["fieldPath"] for variable in env}
    for name in advised_options():
        annotation = f"storage-initializer/{name.replace('_', '-')}"
        assert paths.get(variable_for(name)) == f"metadata.annotations['{annotation}']"


def test_the_policy_names_our_image_once_and_has_a_stable_variant():
    files = [file for base in ("auto", "auto-1.36", "components") for file in (K8S / base).rglob("*.yaml")]
    assert "".join(file.read_text() for file in files).count("registry.example") == 1
    stable = {"apiVersion": "admissionregistration.k8s.io/v1"}
    assert render("auto-1.36") == [item | stable for item in render("auto")]


def test_each_annotated_runtime_is_in_the_image_table():
    for patch in load("kserve-runtimes/patches.yaml"):
        assert ImageTable(None).find(patch["spec"]["annotations"]["storage-initializer/server-image"]).server


def test_kserve_is_offered_the_registries_names():
    containers = [
        only(render(base), "ClusterStorageContainer") for base in ("kserve", "kserve-local-model-cache")
    ]
    uris = ("models:/a@b", "runs:/a/b", "mlflow-artifacts:/a", "mlflow://a/1", "model-registry://a/b")
    for container in (*containers, *load("components/registries/storage-container.yaml")):
        assert all(supports(container, uri) for uri in uris)


@pytest.mark.parametrize("base", ["kserve", "kserve-local-model-cache"])
def test_kserve_is_offered_every_kind_of_uri(base):
    container = only(render(base), "ClusterStorageContainer")
    schemes = ("s3", "gs", "hf", "modelscope", "oci", "hdfs", "webhdfs", "file", "http", "https")
    assert all(supports(container, f"{scheme}://a/b") for scheme in schemes)
    assert not supports(container, "pvc://claim/model")


def test_the_workflow_passes_actionlint():
    programs = tools.conda("actionlint==1.7.12", "shellcheck==0.11.0") / "bin"
    workflows = list((tools.ROOT / ".github/workflows").iterdir())
    assert workflows
    assert tools.call(programs / "actionlint", "-shellcheck", programs / "shellcheck", *workflows) == ""


def test_the_compose_file_is_valid(compose_services):
    assert compose_services["download"]["build"]["context"] == str(tools.ROOT)
    assert (
        compose_services["verify"]["depends_on"]["download"]["condition"] == "service_completed_successfully"
    )
    assert [port["host_ip"] for port in compose_services["minio"]["ports"]] == ["127.0.0.1"]
