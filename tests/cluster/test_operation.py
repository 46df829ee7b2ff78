"""Pods that the webhook has changed, run against MinIO: discovery, a gradual roll-out, and the gate."""

import os
import re
import shlex

import pytest

from tests.cluster import models, stock
from tests.cluster.node import report_status
from tests.cluster.stock import annotated
from tests.cluster.uncertain import UNCERTAIN, uncertain_pod
from tests.layout.samples import SAVED_MODEL, TRANSFORMER, under
from tests.support import tools
from tests.support.command import MANIFEST, Exit, manifest, tree, write_tree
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


def test_a_week_of_watching_lists_what_would_fail(cluster, installer, node, iris):
    installer.install(options={"enforce": False})
    summaries = {}
    for tag in ("v0.8.0", "v0.20.0"):
        (pod,) = cluster.apply([stock.kserve(stock.sklearnserver(tag), IRIS)])
        (finished,) = node.run_all(pod)
        summaries[pod["metadata"]["name"]] = finished.summary
        report_status(cluster, pod, finished.termination_message)
    report_status(cluster, *cluster.apply([stock.llm(IRIS)]), "not our message")
    (old, warned), (new, clean) = summaries.items()

    listed = run_documented(cluster, node.folder, "kubernetes.md")
    assert [row[1:5] for row in listed if row[1] in summaries] == [
        [name, "storage-initializer", "sklearnserver", summaries[name]["digest"]]
        for name in sorted(summaries)
    ]
    assert len(listed) == 2
    assert clean["warnings"] == []
    to_fix = run_documented(cluster, node.folder, "recipes/roll-out.md")
    assert {row[1] for row in to_fix} == {old} != {new}
    assert any("joblib 1.1.0" in row[2] for row in to_fix), warned

    enforced = annotated(stock.kserve(stock.sklearnserver("v0.8.0"), IRIS), enforce="true")
    node.initialize(enforced).result.fails(Exit.BAD_LAYOUT, "joblib 1.1.0")


def run_documented(cluster, home, page):
    """The rows that a page's listing prints."""
    (script,) = re.findall(r"```sh\n(kubectl get pods [^`]*)```", (tools.ROOT / "docs" / page).read_text())
    kubectl = write_tree(
        home, {"kubectl": f'#!/bin/sh\nexec {shlex.join(map(str, cluster.command))} "$@"'.encode()}
    )
    (kubectl / "kubectl").chmod(0o700)
    path = os.pathsep.join([str(home), str(tools.conda("jq==1.8.2") / "bin"), os.defpath])
    output = tools.call("sh", "-ec", script, env={"PATH": path, "HOME": str(home)})
    return [line.split("\t") for line in output.splitlines()]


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
        return node.initialize(pod).result

    attempt(IRIS).ok()
    attempt("s3://models/iris-2").fails(Exit.UNSAFE_CONTENT, "s3://models/iris-2")
    attempt("s3://models/odd").fails(Exit.UNSAFE_CONTENT, "posix.system")
