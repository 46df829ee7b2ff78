"""Discovery in a cluster without the webhook, where the pod reads itself."""

import shutil

import pytest

from tests.cluster import models, stock
from tests.cluster.manifests import IMAGE, K8S
from tests.cluster.uncertain import UNCERTAIN, uncertain_pod
from tests.support import certificates, tools
from tests.support.command import Exit, manifest, tree, write_tree

pytestmark = pytest.mark.cluster

IRIS = "s3://models/iris"


@pytest.fixture
def run_with_auto(cluster, installer, store, node):
    """Creates a pod, and runs its initializers with a token for that pod and this test's API server."""
    installer.remove()
    store.put("models/iris", {"iris.joblib": models.joblib_file()})

    def run(pod, **extra):
        # The API server must name the folders that stand for the volumes here.
        pod = pod | {"spec": cluster.admit(pod)["spec"]}
        for container in pod["spec"]["containers"]:
            container["args"], variables = node.invocation(pod, container)
            referenced = [variable for variable in container.get("env", []) if "valueFrom" in variable]
            for variable in referenced:
                variables.pop(variable["name"], None)
            container["env"] = stock.variables(**variables) + referenced
        (pod,) = cluster.apply([pod])
        for own in pod["spec"]["initContainers"]:
            if own["name"].endswith("initializer") or len(own["name"]) >= 62:
                own["image"] = IMAGE
        binding = ("--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}")
        token = cluster.kubectl("create", "token", "default", "--namespace", stock.NAMESPACE, *binding)
        account = write_tree(node.folder / "account", {"token": token.encode()})
        shutil.copy(certificates.loopback().ca, account / "ca.crt")
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": cluster.port}
        env |= {"STORAGE_SERVER": "auto", "STORAGE_SERVER_ACCOUNT_DIR": account, "STORAGE_LOG_LEVEL": "debug"}
        finished = node.run_all(pod, **env | extra)
        assert not any(token.strip() in one.result.output for one in finished)
        return finished

    return run


@pytest.fixture
def role(cluster):
    def is_granted():
        account = f"--as=system:serviceaccount:{stock.NAMESPACE}:default"
        return "\npods " in cluster.kubectl(
            "auth", "can-i", "--list", account, "--namespace", stock.NAMESPACE
        )

    target = ("--kustomize", K8S / "self-discovery", "--namespace", stock.NAMESPACE)
    cluster.kubectl("apply", *target)
    tools.wait_until(is_granted, "the Role")
    yield
    cluster.kubectl("delete", *target)
    tools.wait_until(lambda: not is_granted(), "the Role to be gone")


def test_a_pod_reads_itself(run_with_auto, role):
    server = stock.sklearnserver()
    server["args"] += ["--api-key=hunter2"]
    proxy = {"HTTPS_PROXY": f"http://127.0.0.1:{tools.free_port()}"}
    (finished,) = run_with_auto(stock.kserve(server, IRIS), **proxy)
    assert finished.summary["server"] == "sklearnserver"
    assert manifest(finished.folder)["discovered"]["read_from"] == "pod"
    assert "hunter2" not in finished.result.output + str(manifest(finished.folder))
    (old,) = run_with_auto(stock.kserve(stock.sklearnserver("v0.8.0"), IRIS))
    old.result.fails(Exit.BAD_LAYOUT, "joblib 1.1.0")


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (stock.kserve(stock.sklearnserver(), IRIS, "transformer"), "transformer"),
        (stock.kfserving(stock.pytorchserver("Net"), IRIS), "predictor"),
        (stock.llm(IRIS), "predictor"),
        (stock.llm(IRIS, "tokenizer"), "tokenizer"),
        (stock.seldon(stock.mlserver_node("a", IRIS), roles=["explainer"]), "explainer"),
        (stock.seldon(stock.mlserver_node("a", IRIS), roles=["transformer"]), "transformer"),
        (stock.seldon(stock.mlserver_node("a" * 60, IRIS), roles=["model", "explainer"]), "predictor"),
    ],
)
def test_it_finds_the_same_container_and_role_as_the_webhook(run_with_auto, role, pod, expected):
    (finished,) = run_with_auto(pod, STORAGE_ENFORCE="false")
    finished.result.ok()
    found = manifest(finished.folder)["discovered"]
    assert (found["image"], found["role"]) == (pod["spec"]["containers"][0]["image"], expected)


def test_each_node_of_a_graph_finds_itself_by_its_uri(run_with_auto, role, store):
    store.put("models/triton", models.triton(add=1))
    nodes = (stock.mlserver_node("a", IRIS), stock.triton_node("b", "s3://models/triton"))
    assert [one.summary["server"] for one in run_with_auto(stock.seldon(*nodes))] == ["mlserver", "triton"]
    for twin in run_with_auto(stock.seldon(nodes[0], stock.triton_node("b", IRIS))):
        twin.result.ok("does not show which of its containers")
        assert twin.summary["server"] is None


def test_an_annotated_runtime_with_auto_learns_the_arguments_from_the_pod(run_with_auto, role):
    told = {"STORAGE_SERVER_IMAGE": "seldonio/mlserver", "STORAGE_SERVER_SERVICE": "churn-v2"}
    (finished,) = run_with_auto(stock.seldon(stock.mlserver_node("churn", IRIS)), **told)
    assert (finished.summary["warnings"], list(tree(finished.folder))) == ([], ["model.joblib"])


@pytest.mark.parametrize("case", UNCERTAIN)
def test_a_pod_that_reads_itself_moves_nothing_on_a_guess(run_with_auto, role, case):
    (finished,) = run_with_auto(uncertain_pod(case, IRIS))
    finished.result.ok(UNCERTAIN[case])
    assert list(tree(finished.folder)) == ["iris.joblib"]


@pytest.mark.parametrize("fault", ["no role", "no answer"])
def test_a_failure_is_a_warning(run_with_auto, fault):
    extra = {"KUBERNETES_SERVICE_PORT": tools.free_port()} if fault == "no answer" else {}
    (finished,) = run_with_auto(stock.kserve(stock.sklearnserver("v0.8.0"), IRIS), **extra)
    finished.result.ok("no server was discovered", "k8s/self-discovery" if fault == "no role" else "gave up")
    assert list(tree(finished.folder)) == ["iris.joblib"]
