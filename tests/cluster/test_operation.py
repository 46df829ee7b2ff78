"""Pods that the webhook has changed, run against MinIO: discovery, a gradual roll-out, and the gate."""

import json
import signal

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.cluster import controllers, models, stock
from tests.cluster.installation import DIGEST
from tests.cluster.manifests import only, render
from tests.cluster.node import report_status
from tests.cluster.stock import annotated
from tests.cluster.uncertain import UNCERTAIN, uncertain_pod
from tests.layout.samples import SAVED_MODEL, TRANSFORMER, under
from tests.support import tools
from tests.support.command import MANIFEST, Exit, manifest, published, run, start, tree, write_tree
from tests.support.samples import zip_of

pytestmark = pytest.mark.cluster

IRIS = "s3://models/iris"


@pytest.fixture
def iris(store):
    """A model under a name that only some servers open."""
    store.put("models/iris", files := {"iris.joblib": models.joblib_file()})
    return files


def test_each_node_of_a_graph_gets_its_own_layout(auto, cluster, store, node, iris):
    store.put("models/triton", {"1/model.py": b"class TritonPythonModel: ..."})
    custom = stock.GraphNode({"name": "custom", "image": "team/model:1"}, IRIS)
    pod = stock.seldon(stock.mlserver_node("a", IRIS), stock.triton_node("b", "s3://models/triton"), custom)
    first, second, third = node.run_all(cluster.admit(pod))
    assert [one.summary["server"] for one in (first, second, third)] == ["mlserver", "triton", None]
    assert ("model.joblib" in tree(first.folder), "b/1/model.py" in tree(second.folder)) == (True, True)
    assert tree(third.folder) == iris


def test_the_log_and_manifest_say_what_was_found_and_hold_no_argument(auto, node, iris):
    server = stock.sklearnserver()
    server["args"] += ["--api-key", "hunter2"]
    result, folder, message = node.initialize(annotated(stock.kserve(server, IRIS), log_level="debug"))
    result.ok("kserve/sklearnserver:v0.20.0", "using --server sklearnserver", "scikit-learn==1.5.2")
    found = {one["name"]: one for one in manifest(folder)["discovered"]["settings"]}
    assert found["model_name"] == {
        "name": "model_name",
        "value": "iris",
        "evidence": "the argument --model_name",
    }
    assert "hunter2" not in result.output + message + (folder / MANIFEST).read_text()


@pytest.mark.parametrize("case", UNCERTAIN)
def test_nothing_is_moved_on_a_guess(auto, node, iris, case):
    finished = node.initialize(uncertain_pod(case, IRIS))
    finished.result.ok(UNCERTAIN[case])
    assert tree(finished.folder) == iris


@pytest.mark.parametrize(
    ("server", "files"),
    [
        (
            {
                "image": "vllm/vllm-openai:v0.23.0",
                "args": ["--model=$(STORAGE_URI)/awq"],
                "env": stock.variables(STORAGE_URI=stock.MODELS),
            },
            under("awq", TRANSFORMER),
        ),
        (
            {
                "image": "tensorflow/serving:2.19.0",
                "env": stock.variables(MODEL_BASE_PATH=stock.MODELS, MODEL_NAME="ranker"),
            },
            under("ranker/1", SAVED_MODEL),
        ),
    ],
    ids=["vllm", "tfserving"],
)
def test_the_directory_that_a_variable_leads_the_server_to_stays(auto, store, node, server, files):
    store.put("models/nested", files)
    finished = node.initialize(stock.kserve(server, "s3://models/nested"))
    finished.result.ok("the server is given a path inside")
    assert (finished.summary["warnings"], tree(finished.folder)) == ([], files)


def test_a_transformer_gets_a_plain_copy_whatever_its_service_says(auto, node, iris):
    pod = annotated(stock.kserve(stock.sklearnserver("v0.8.0"), IRIS, "transformer"), server="triton")
    finished = node.initialize(pod)
    assert (finished.summary["server"], tree(finished.folder)) == (None, iris)


def test_an_llm_is_checked_and_its_tokenizer_is_not(auto, store, node):
    files = {"config.json": b'{"model_type": "gpt2"}', "tokenizer.json": b"{}"}
    store.put("models/chat", files | {"README.md": b"The weights were never uploaded."})
    node.initialize(stock.llm("s3://models/chat")).result.fails(Exit.BAD_LAYOUT, "safetensors")
    finished = node.initialize(stock.llm_scheduler("s3://models/chat"))
    assert (finished.summary["server"], tree(finished.folder)) == (None, files)


def test_seldons_rclone_remote_and_its_packed_file_survive_the_swap(auto, store, node):
    archive = zip_of({"a.txt": b"a"})
    store.put("models/packed", {"model.zip": archive})
    custom = stock.GraphNode({"name": "custom", "image": "team/model:1"}, "s3://models/packed")
    by_scheme = stock.seldon(custom)
    by_remote = stock.seldon(custom._replace(uri="store:models/packed"))
    remote = {"TYPE": "s3", "PROVIDER": "minio", "ENV_AUTH": "true", "ENDPOINT": f"http://{store.address}"}
    by_remote["spec"]["initContainers"][0]["env"] = stock.variables(
        **{f"RCLONE_CONFIG_STORE_{name}": value for name, value in remote.items()}
    )
    for result, folder, _ in map(node.initialize, (by_scheme, by_remote)):
        result.ok()
        assert tree(folder) == {"model.zip": archive}


def test_an_operator_adds_an_image(installer, node, iris):
    installer.install(imageTable="[\"team/ranker\"]\nserver = 'seldon-sklearn'\n")
    finished = node.initialize(stock.kserve({"image": "mirror.example/team/ranker:3"}, IRIS))
    assert (finished.summary["server"], list(tree(finished.folder))) == ("seldon-sklearn", ["model.joblib"])


def test_replicas_share_the_node_cache(cluster, installer, node, iris):
    cluster.add_namespace("cached", "baseline")
    installer.install(nodeCache={"namespaces": ["cached"]}, options={"only-needed": True})
    secret = cluster.get("secret", "model-store", stock.NAMESPACE)
    cluster.apply([secret | {"metadata": {"name": "model-store", "namespace": "cached"}}])
    for server, name in (({"image": "team/unknown:1"}, "iris.joblib"), (stock.sklearnserver(), None)):
        pod = stock.kserve(server, IRIS)
        pod["metadata"]["namespace"] = "cached"
        finished = node.initialize(pod)
        assert finished.summary["server"] == (None if name else "sklearnserver")
        assert list(tree(finished.folder).values()) == [models.joblib_file()]
    assert (
        list(tree(node.folder / "claims/storage-initializer-cache").values()).count(models.joblib_file()) == 1
    )


def test_a_plain_deployment_asks_for_a_model_under_restricted(auto, cluster, node, iris):
    pod = controllers.from_deployment(only(render("triton"), "Deployment"))
    del pod["spec"]["initContainers"], pod["spec"]["volumes"]
    pod["spec"]["containers"][0] |= stock.sklearnserver() | {"volumeMounts": []}
    pod["metadata"]["annotations"] = {}
    pod = cluster.admit(annotated(pod, uri=IRIS, secret="model-store"))
    (finished,) = node.run_all(pod)
    assert finished.summary["server"] == "sklearnserver"
    assert tree(node.mounts(pod, pod["spec"]["containers"][0])[stock.MODELS]) == iris


@pytest.mark.parametrize("controller", ["kserve", "llm", "seldon"])
def test_a_wrong_pin_stops_each_controllers_pod(auto, cluster, node, iris, controller):
    pod = cluster.admit(annotated(stock.PODS[controller](), expect_digest=DIGEST, enforce="false"))
    finished = node.run_all(pod)
    assert finished
    for result, folder, _ in finished:
        result.fails(Exit.MISMATCH).left_unpublished(folder)


def test_a_pinned_model_on_a_claim_is_checked_in_place(auto, cluster, node, iris):
    digest = node.initialize(stock.kserve({"image": "team/server:1"}, IRIS)).summary["digest"]
    write_tree(node.folder / "claims/models/iris", iris)

    def check(pin):
        pod = annotated(stock.kserve(stock.sklearnserver(), "pvc://models/iris"), expect_digest=pin)
        return node.initialize(pod).result

    check(digest).ok()
    check(DIGEST).fails(Exit.MISMATCH)


@pytest.mark.parametrize("controller", ["kserve", "seldon"])
def test_an_annotation_adds_a_sidecar_that_follows_the_bucket(auto, cluster, store, node, iris, controller):
    server = {"name": "custom", "image": "team/model:1"}
    pod = stock.seldon(stock.GraphNode(server, IRIS))
    if controller == "kserve":
        pod = stock.kserve({"image": server["image"]}, IRIS)
    pod = cluster.create(annotated(pod, watch="true", interval="0.2", settle="0"), "dryRun=All")
    download, sidecar = pod["spec"]["initContainers"]
    assert (download.get("restartPolicy"), sidecar["restartPolicy"]) == (None, "Always")
    arguments, env = node.invocation(pod, download)
    run(*arguments, env=env).ok()
    folder = node.mounts(pod, pod["spec"]["containers"][0])[stock.MODELS]
    arguments, env = node.invocation(pod, sidecar)
    with start(*arguments, env=env) as running:
        store.put("models/iris", iris | {"labels.txt": b"setosa"})
        tools.wait_until(lambda: running.finished or (folder / "labels.txt").exists(), "the new version")
        running.send(signal.SIGTERM)
        running.wait().ok()
    assert published(folder) == iris | {"labels.txt": b"setosa"}


def test_the_gate_requires_a_signature(installer, node, iris):
    key = ec.generate_private_key(ec.SECP256R1()).public_key()
    text = key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    installer.install(gate={"signatureKey": text.replace("\n", "\r\n")})
    result, folder, _ = node.initialize(stock.kserve(stock.sklearnserver(), IRIS))
    result.fails(Exit.MISMATCH, "model.sig").left_unpublished(folder)


def test_a_week_of_watching_lists_what_would_fail(cluster, installer, node, iris):
    installer.install(options={"enforce": False})
    summaries = {}
    for tag in ("v0.8.0", "v0.20.0"):
        (pod,) = cluster.apply([stock.kserve(stock.sklearnserver(tag), IRIS)])
        (finished,) = node.run_all(pod)
        summaries[pod["metadata"]["name"]] = finished.summary
        report_status(cluster, pod, finished.termination_message)
    report_status(cluster, *cluster.apply([stock.llm(IRIS)]), "not our message")

    status = run("status", "--json", "-n", stock.NAMESPACE, env={"KUBECONFIG": cluster.kubeconfig}).ok()
    listed = {pod["name"]: pod["models"][0] for pod in json.loads(status.stdout)["pods"]}
    for name, summary in summaries.items():
        assert (listed[name]["server"], listed[name]["digest"]) == ("sklearnserver", summary["digest"])
    old, new = (listed[name]["warnings"] for name in summaries)
    assert any("joblib 1.1.0" in warning for warning in old) and new == []

    enforced = annotated(stock.kserve(stock.sklearnserver("v0.8.0"), IRIS), enforce="true")
    node.initialize(enforced).result.fails(Exit.BAD_LAYOUT, "joblib 1.1.0")


LOOSER = {"allow_sources": "s3://", "pickles": "allow", "pickle_imports": "posix.system"}
LOOSER |= {f"policy_{name}": value for name, value in LOOSER.items()}


@pytest.mark.parametrize("route", ["annotation", "secret", "variable", "opting out"])
def test_no_model_loosens_the_gate(cluster, installer, store, node, iris, route):
    installer.install(gate={"allowSources": ["s3://models/iris", "s3://models/odd"], "pickles": "known"})
    store.put("models/iris-2", iris)
    store.put("models/odd", {"model.pkl": b"\x80\x02cposix\nsystem\nq\x00."})
    variables = {f"STORAGE_{name.upper()}": value for name, value in LOOSER.items()}
    metadata = {"name": "looser", "namespace": stock.NAMESPACE}
    cluster.apply([{"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": variables}])

    def attempt(uri):
        pod = stock.seldon(stock.GraphNode({"name": "custom", "image": "team/model:1"}, uri))
        (own,) = pod["spec"]["initContainers"]
        match route:
            case "annotation":
                annotated(annotated(pod, **LOOSER), "custom", **LOOSER)
            case "secret":
                own["envFrom"].append({"secretRef": {"name": "looser"}})
            case "variable":
                own["env"] = stock.variables(**variables)
            case "opting out":
                annotated(pod, enabled="false")
        (finished,) = node.run_all(cluster.create(pod, "dryRun=All"))
        return finished.result

    attempt(IRIS).ok()
    attempt("s3://models/iris-2").fails(Exit.UNSAFE_CONTENT, "s3://models/iris-2")
    attempt("s3://models/odd").fails(Exit.UNSAFE_CONTENT, "posix.system")
