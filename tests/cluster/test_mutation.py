"""What the webhook does to pods on a real API server, and what it leaves alone."""

import copy
import re

import pytest

from initializer.core.environment import Environment
from initializer.core.settings import OPTIONS, Settings, variable_for
from tests.cluster import stock
from tests.cluster.manifests import IMAGE
from tests.cluster.stock import PODS, URI, annotated

pytestmark = pytest.mark.cluster


def settings_of(container):
    """Its variables with a value of their own, without the prefix."""
    names = [variable["name"] for variable in container["env"]]
    assert len(names) == len(set(names))
    plain = (variable for variable in container["env"] if "valueFrom" not in variable)
    return {variable["name"].removeprefix("STORAGE_"): variable.get("value", "") for variable in plain}


@pytest.fixture
def initializers(cluster):
    return lambda pod: cluster.admit(pod)["spec"]["initContainers"]


@pytest.fixture
def is_untouched(initializers):
    def check(pod):
        admitted = initializers(pod)
        return not any(own["image"] == IMAGE or "STORAGE_" in str(own.get("env")) for own in admitted)

    return check


def test_only_the_image_and_variables_of_the_init_container_change(cluster, installer):
    def admitted(pod):
        pod = copy.deepcopy(pod)
        pod["spec"]["automountServiceAccountToken"] = False
        return cluster.admit(pod)["spec"]

    pods = [make() for make in PODS.values()]
    installer.remove()
    originals = list(map(admitted, pods))
    installer.install()
    for before, after in zip(originals, map(admitted, pods), strict=True):
        for old, new in zip(before["initContainers"], after["initContainers"], strict=True):
            assert (new.pop("image"), settings_of(new)["SERVER_INITIALIZER"]) == (IMAGE, old.pop("image"))
            assert [v for v in new.pop("env") if not v["name"].startswith("STORAGE_")] == old.pop("env", [])
        assert after == before


def test_each_node_of_a_large_graph_learns_its_own_server(auto, initializers):
    names = [*(f"node-{number}" for number in range(30)), "n" * 50, "m" * 56]
    nodes = [(stock.mlserver_node, stock.triton_node)[n % 2](name, URI) for n, name in enumerate(names)]
    told = [settings_of(own) for own in initializers(annotated(stock.seldon(*nodes), wait="5", unpack="no"))]
    assert [one["SERVER_IMAGE"] for one in told] == [node.container["image"] for node in nodes]
    assert all(f'"{name}"' in one["SERVER_CONCLUSIONS"] for name, one in zip(names, told, strict=True))


def test_a_worker_is_a_server_too(auto, initializers):
    pod = PODS["kserve with several URIs"]()
    pod["spec"]["containers"][0]["name"] = "worker-container"
    assert settings_of(initializers(pod)[0])["SERVER_IMAGE"] == stock.tritonserver()["image"]


def test_no_argument_or_variable_of_the_server_arrives_and_options_are_not_expanded(auto, cluster, node):
    server = stock.sklearnserver() | {"env": stock.variables(API_KEY="hunter2")}
    server["args"] += ["--api-key=hunter2", "$(AWS_SECRET_ACCESS_KEY)"]
    pod = cluster.admit(annotated(stock.kserve(server, URI), model_name="$(AWS_SECRET_ACCESS_KEY)"))
    (own,) = pod["spec"]["initContainers"]
    assert "hunter2" not in str(own) + str(pod["metadata"])
    assert node.invocation(pod, own)[1]["STORAGE_MODEL_NAME"] == "$(AWS_SECRET_ACCESS_KEY)"


def test_huge_arguments_leave_what_a_process_can_be_given(auto, initializers):
    (own,) = initializers(stock.kserve(stock.sklearnserver() | {"command": ["é" * 100_000] * 2}, URI))
    assert own["image"] == IMAGE
    assert all(len(value.encode()) < 2**17 for value in settings_of(own).values())


@pytest.mark.parametrize(
    "change",
    [
        {"image": "team.example/our-storage-initializer:1"},
        {"image": "team.example/kserve/storage-initializer-fork:1"},
        {"image": "registry.example/storage-initializer-fork:1"},
        {"command": ["sh", "-c", "rclone sync $0 $1"]},
        {"args": ["--transfers=8", URI, stock.MODELS]},
        {"name": "fetch-labels"},
    ],
    ids=str,
)
@pytest.mark.parametrize("controller", ["llm", "seldon"])
def test_a_custom_initializer_is_left_alone(auto, is_untouched, controller, change):
    pod = PODS[controller]()
    pod["spec"]["initContainers"] = [pod["spec"]["initContainers"][0] | change]
    assert is_untouched(pod)


@pytest.mark.parametrize(
    "change",
    [
        {"image": f"mirror.example:5000/hub/kserve/storage-initializer@sha256:{'a' * 64}"},
        {"image": "kserve/storage-initializer"},
        {"image": "quay.io/opendatahub/kserve-storage-initializer:v0.15"},
        {"image": "registry.redhat.io/rhoai/odh-kserve-storage-initializer-rhel9:v2.25"},
        {"image": "charmedkubeflow/storage-initializer:0.15.2"},
        {"image": "mirror.example/kserve-storage-initializer:v0.20.0"},
        {"image": IMAGE},
        {"command": ["/storage-initializer/scripts/initializer-entrypoint"]},
    ],
    ids=str,
)
def test_a_stock_initializer_is_known_through_a_mirror(auto, initializers, change):
    pod = PODS["llm"]()
    pod["spec"]["initContainers"][0] |= change
    (own,) = initializers(pod)
    assert (own["image"], settings_of(own)["SERVER_ROLE"]) == (IMAGE, "predictor")


@pytest.mark.parametrize("labels", [None, {"app": "web"}, {"app.kubernetes.io/part-of": "shop"}], ids=str)
def test_a_pod_of_no_controller_is_left_alone(auto, is_untouched, labels):
    pod = PODS["llm"]()
    pod["metadata"]["labels"] = labels
    assert is_untouched(pod)


def test_odd_pods_are_still_admitted(auto, cluster):
    mounted = stock.kserve(stock.sklearnserver(), URI)
    del mounted["metadata"]["annotations"]
    assert "initContainers" not in cluster.admit(mounted)["spec"]
    pod = annotated(PODS["llm"](), server="mine", lock="")
    odd = (
        "storage-initializer/A.b",
        "storage-initializer/9",
        "storage-initializer",
        "main.storage-initializer",
    )
    pod["metadata"]["annotations"] |= dict.fromkeys(odd, "x")
    by_reference = {"name": "STORAGE_SERVER", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
    pod["spec"]["initContainers"][0]["env"].append(by_reference)
    (own,) = cluster.create(pod, "dryRun=All")["spec"]["initContainers"]
    assert (own["image"], settings_of(own)["SERVER"]) == (IMAGE, "mine")
    assert "x" not in settings_of(own).values()


def test_a_fork_is_replaced_on_request(installer, initializers):
    installer.install(replaces="^team.example/fork:")
    pod = PODS["llm"]()
    pod["spec"]["initContainers"][0]["image"] = "team.example/fork:1"
    assert [initializers(one)[0]["image"] for one in (pod, PODS["llm"]())] == [IMAGE, IMAGE]


def test_a_mistake_outside_the_gate_blocks_no_pod(installer, is_untouched):
    installer.remove()
    installer.upgrade(replaces="(not a pattern")
    with pytest.raises(ChildProcessError, match="exited with 2"):
        installer.start(1)
    assert all(is_untouched(make()) for make in PODS.values())


def test_a_model_or_a_namespace_opts_out(auto, cluster, is_untouched):
    cluster.add_namespace("opted-out", "baseline", {"storage-initializer/enabled": "false"})
    for make in PODS.values():
        elsewhere = make()
        elsewhere["metadata"]["namespace"] = "opted-out"
        assert is_untouched(elsewhere)
        assert is_untouched(annotated(make(), enabled="false"))
        assert not is_untouched(annotated(make(), enabled="true"))


def test_every_option_can_be_set_by_annotation(auto, cluster):
    pod = annotated(PODS["kserve"](), **{name: f"for {name}" for name in OPTIONS})
    (own,) = cluster.create(pod, "dryRun=All")["spec"]["initContainers"]
    assert {name: settings_of(own)[name.upper()] for name in OPTIONS} == {n: f"for {n}" for n in OPTIONS}


@pytest.mark.parametrize(
    ("pod", "role"),
    [
        (stock.kserve({"image": "team/transformer:1"}, URI, "transformer"), "transformer"),
        (stock.kserve({"image": "kserve/art-explainer:v0.20.0"}, URI, "explainer"), "explainer"),
        (stock.seldon(stock.mlserver_node("a", URI), roles=["explainer"]), "explainer"),
        (stock.seldon(stock.mlserver_node("a", URI), roles=["output-transformer"]), "transformer"),
        (stock.llm(URI, "tokenizer"), "tokenizer"),
        (stock.llm_scheduler(URI), "tokenizer"),
    ],
)
def test_what_describes_the_predictor_does_not_reach_other_roles(auto, initializers, pod, role):
    pod = annotated(copy.deepcopy(pod), server="triton", version_policy="all", wait="5")
    told = settings_of(initializers(pod)[0])
    assert (told["SERVER_ROLE"], told["SERVER"], told["WAIT"]) == (role, "", "5")
    assert "VERSION_POLICY" not in told
    assert settings_of(initializers(annotated(pod, role, server="mlflow"))[0])["SERVER"] == "mlflow"


def test_a_seldon_model_with_an_explainer_is_still_a_predictor(auto, initializers):
    (own,) = initializers(stock.seldon(stock.mlserver_node("a", URI), roles=["model", "explainer"]))
    assert settings_of(own)["SERVER_ROLE"] == "predictor"


def test_the_narrowest_setting_wins(cluster, installer, initializers):
    names = ("wait", "connections", "max_files", "max_depth", "read_timeout")
    installer.install(options={name.replace("_", "-"): 1 for name in names})
    notes = {f"storage-initializer/{name.replace('_', '-')}": "2" for name in names[1:]}
    cluster.add_namespace("with-defaults", "baseline", annotations=notes)
    pod = annotated(annotated(PODS["seldon"](), **dict.fromkeys(names[3:], "4")), "a", read_timeout="5")
    pod["metadata"]["namespace"] = "with-defaults"
    pod["spec"]["initContainers"][0]["env"] = stock.variables(
        **{variable_for(name): "3" for name in names[2:]}
    )
    first, second = ([settings_of(own)[name.upper()] for name in names] for own in initializers(pod))
    assert (first, second) == (list("12345"), list("12244"))


def test_a_variable_that_copies_an_absent_annotation_hides_no_default(cluster, installer, node):
    installer.install(options={"enforce": False})
    pod = annotated(stock.kserve(stock.sklearnserver(), {stock.MODELS: URI}), wait="5")
    for name in ("enforce", "wait", "lock"):
        source = {"fieldRef": {"fieldPath": f"metadata.annotations['storage-initializer/{name}']"}}
        pod["spec"]["initContainers"][0]["env"].append({"name": variable_for(name), "valueFrom": source})
    pod = cluster.admit(pod)
    env = Environment(node.invocation(pod, pod["spec"]["initContainers"][0])[1])
    image = stock.sklearnserver()["image"]
    assert Settings.from_environment(env) == Settings(enforce=False, wait=5, server_image=image)


def test_the_image_is_named_in_one_place(installer, initializers):
    installer.install(image="mirror.example:5000/team/init:7")
    for make in PODS.values():
        assert {own["image"] for own in initializers(make())} == {"mirror.example:5000/team/init:7"}


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        (
            {
                "requests": {"cpu": "8", "memory": "64Gi"},
                "limits": {"cpu": "16", "memory": "64Gi", "nvidia.com/gpu": "1"},
            },
            {"requests": {"cpu": "8", "memory": "64Gi"}, "limits": {"cpu": "16", "memory": "64Gi"}},
        ),
        (
            {"limits": {"cpu": "50m", "memory": "512Mi"}},
            {"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        ),
        (
            {"requests": {"cpu": "4"}, "limits": {"memory": "2G"}},
            {"requests": {"cpu": "4", "memory": "2G"}, "limits": {"memory": "2G"}},
        ),
        ({}, {"requests": {"cpu": "100m", "memory": "100Mi"}}),
    ],
)
def test_the_download_gets_the_servers_cpu_and_memory(installer, initializers, server, expected):
    installer.install(serverLimits=True)
    (own,) = initializers(stock.kserve(stock.sklearnserver() | {"resources": server}, URI))
    assert own["resources"] == expected


def test_the_values_combine(cluster, installer, initializers):
    secrets = [{"name": "registry"}]
    installer.install(
        options={"only-needed": True}, registries=True, serverLimits=True, imagePullSecrets=secrets
    )
    cluster.add_namespace("with-cache", "baseline", {"storage-initializer/cache-claim": "model-cache"})
    for make in PODS.values():
        pod = make()
        assert all("CACHE" not in settings_of(own) for own in initializers(pod))
        pod["metadata"]["namespace"] = "with-cache"
        spec = cluster.admit(pod)["spec"]
        (cache,) = (volume["name"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume)
        assert spec["imagePullSecrets"] == secrets
        assert not re.search(cache, str(spec["containers"]))
        for own in spec["initContainers"]:
            assert {"name": cache, "mountPath": settings_of(own)["CACHE"]} in own["volumeMounts"]
            assert settings_of(own)["ONLY_NEEDED"] == "true"
            assert "limits" not in own["resources"]
    (own,) = initializers(annotated(PODS["kserve"](), only_needed="false"))
    assert settings_of(own)["ONLY_NEEDED"] == "false"
