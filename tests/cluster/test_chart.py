"""What Helm and kustomize make of the chart and of k8s/auto, with no cluster."""

import json

import pytest
import yaml

from initializer.admission.options import PINS
from initializer.core.version import __version__
from tests.cluster.installation import overlay
from tests.cluster.manifests import CHART, IMAGE, NAMESPACE, helm_program, only, render, template
from tests.support import tools

KEY = "-----BEGIN PUBLIC KEY-----\nAAAA\n-----END PUBLIC KEY-----\n"


def pod_of(objects):
    return only(objects, "Deployment")["spec"]["template"]


def test_the_chart_has_this_version_and_passes_lint():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)
    tools.call(helm_program(), "lint", "--strict", CHART, f"--set=image={IMAGE}")


def test_the_chart_and_the_webhook_know_the_same_pins():
    names = "|".join(PINS).replace("_", ".")
    assert f"\n{names}\n" in (CHART / "templates/_expressions.tpl").read_text()


def test_every_render_is_the_same():
    values = {"image": IMAGE, "options": {"wait": 5, "enforce": False}, "nodeCache": {"namespaces": ["a"]}}
    assert template(values) == template(values) == template(values, "--is-upgrade")


def test_the_defaults_survive_a_node_and_leave_the_uid_to_the_cluster():
    objects = template({"image": IMAGE})
    assert only(objects, "Deployment")["spec"]["replicas"] == 2
    assert only(objects, "PodDisruptionBudget")["spec"]["maxUnavailable"] == 1
    assert not any(field in json.dumps(objects) for field in ("runAsUser", "runAsGroup", "fsGroup"))


@pytest.mark.parametrize(("host_network", "port"), [(False, 10250), (True, 10270)])
def test_the_port_passes_gkes_firewall_unless_the_kubelet_has_it(host_network, port):
    spec = pod_of(template({"image": IMAGE, "hostNetwork": host_network}))["spec"]
    (container,) = spec["containers"]
    assert spec.get("hostNetwork", False) == host_network
    assert (container["ports"][0]["containerPort"], container["args"][-1]) == (port, f":{port}")


def test_values_become_the_text_of_the_settings():
    options = {"max-files": 1_000_000, "enforce": False, "allow-patterns": ["a,b", "*.json"], "wait": 0}
    gate = {"allowSources": ["s3://a/", "hf://b/"], "signatureKey": KEY}
    objects = template(
        {"image": IMAGE, "options": options, "gate": gate, "imagePullSecrets": [{"name": "a"}]}
    )
    data = only(objects, "ConfigMap")["data"]
    lines = ['allow-patterns=["a,b","*.json"]', "enforce=false", "max-files=1000000", "wait=0"]
    assert data["options"].splitlines() == lines
    assert (json.loads(data["allow-sources"]), data["signature-key"]) == (gate["allowSources"], KEY)
    assert (data["image-pull-secrets"], pod_of(objects)["spec"]["imagePullSecrets"]) == ("a", [{"name": "a"}])


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"image": ""}, "--set image=YOUR_IMAGE"),
        ({"allow-sources": "s3://a/"}, "allow-sources"),
        ({"gate": {"allowSource": ["s3://a/"]}}, "allowSource"),
        ({"gate": {"allowSources": [""]}}, "allowSources"),
        ({"gate": {"pickles": "know"}}, "pickles"),
        ({"gate": {"signatureKey": "key.pem"}}, "signatureKey"),
        ({"options": {"wait": "5\nlock=x"}}, "wait"),
        ({"nodeCache": {"path": "/"}}, "path"),
    ],
    ids=str,
)
def test_a_mistake_in_the_values_is_refused(values, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        template({"image": IMAGE} | values)


def comparable(objects):
    """The objects by kind, without what only says how they were rendered."""
    pod_of(objects)["metadata"]["annotations"].pop("checksum/settings")
    for item in objects:
        if item["kind"].startswith(("ValidatingAdmissionPolicy", "FlowSchema")):
            # Kustomize does not know that these have none. The API server drops it.
            item["metadata"].pop("namespace", None)
    # An unset rule leaves a space in kustomize's text of the gate.
    return {item["kind"]: json.dumps(item, sort_keys=True).replace(" ", "") for item in objects}


@pytest.mark.parametrize("way", ["a patch", "images"])
def test_an_overlay_of_auto_gives_what_the_same_values_give(tmp_path, way):
    image, gate = "mirror.example/team/init:7", {"allowSources": "s3://a/, hf://b/", "signatureKey": KEY}
    settings = {"allow-sources": gate["allowSources"], "signature-key": KEY, "options": "wait=5\n"}
    images = [{"name": IMAGE.rpartition(":")[0], "newName": "mirror.example/team/init", "newTag": "7"}]
    if way == "a patch":
        folder = overlay(tmp_path, settings | {"image": image})
    else:
        folder = overlay(tmp_path, settings, images=images)
    found = comparable(render(folder))
    assert NAMESPACE in found.pop("Namespace")
    assert found == comparable(template({"image": image, "gate": gate, "options": {"wait": 5}}))


@pytest.mark.parametrize("settings", [{"allow-sources": ["s3://a/"]}, {"options": {"wait": "5"}}], ids=str)
def test_a_setting_that_is_no_text_stops_the_build(tmp_path, settings):
    with pytest.raises(RuntimeError, match="expected ScalarNode"):
        render(overlay(tmp_path, settings))


def test_an_overlay_moves_auto_to_another_namespace(tmp_path):
    text = json.dumps(render(overlay(tmp_path, namespace="platform")))
    assert '"namespace": "platform"' in text and f'"namespace": "{NAMESPACE}"' not in text


def test_a_settings_file_with_few_keys_that_is_marked_as_local_is_applied(tmp_path):
    folder = overlay(tmp_path).parent / "auto"
    metadata = {"name": "settings", "annotations": {"config.kubernetes.io/local-config": "true"}}
    settings = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        "data": {"image": "team/init:7"},
    }
    (folder / "settings.yaml").write_text(yaml.safe_dump(settings))
    objects = render(folder)
    assert only(objects, "ConfigMap")["data"]["image"] == "team/init:7"
    assert pod_of(objects)["spec"]["containers"][0]["image"] == "team/init:7"
