"""What can be checked of the manifests, the workflow and the compose file with no cluster or engine."""

import json
import re
from dataclasses import fields

import pytest

from initializer.core.settings import Settings, variable_for
from tests.cluster import generated
from tests.cluster.controllers import supports
from tests.cluster.manifests import BASES, IMAGE, K8S, only, render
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
    webhook = {"STORAGE_WEBHOOK_NAME", "STORAGE_WEBHOOK_METRICS"}
    assert {"STORAGE_SERVER"} < set(re.findall(r"STORAGE_[A-Z0-9_]+", TEXT)) <= options | webhook


def test_the_files_that_are_made_from_the_chart_are_current():
    for path, text in generated.files().items():
        assert (K8S / path).read_text() == text, "run python -m tests.cluster.generated"


@pytest.mark.parametrize("base", ["registries", "kserve-local-model-cache"])
def test_kserve_is_offered_the_registries_names(base):
    uris = ("models:/a@b", "runs:/a/b", "mlflow-artifacts:/a", "mlflow://a/1", "model-registry://a/b")
    assert all(supports(only(render(base), "ClusterStorageContainer"), uri) for uri in uris)


def test_the_local_model_cache_is_offered_every_kind_of_uri():
    container = only(render("kserve-local-model-cache"), "ClusterStorageContainer")
    schemes = ("s3", "gs", "hf", "modelscope", "oci", "hdfs", "webhdfs", "file", "http", "https")
    assert all(supports(container, f"{scheme}://a/b") for scheme in schemes)
    assert not supports(container, "pvc://claim/model")


def test_the_workflows_pass_actionlint():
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
