"""The annotations `uri` and `watch`."""

import json

import pytest

from initializer.admission import review
from tests.admission.admitting import MODELS, Refused, admit, claim, mount, namespace, settings
from tests.cluster import models, stock
from tests.cluster.stock import URI, annotated
from tests.layout.samples import GGUF, PICKLE, TRANSFORMER, under
from tests.support.command import manifest, published, tree, write_tree
from tests.support.proxy import FaultProxy, Reply

VLLM = {"image": "vllm/vllm-openai:v0.23.0", "args": [MODELS]}
EXPLICIT = ["tritonserver", f"--model-store={MODELS}", "--model-control-mode=explicit", "--load-model=*"]


def asking(server=VLLM, **options):
    return annotated(stock.plain(server), **{"uri": URI, **options})


@pytest.mark.parametrize(
    ("server", "stored", "delivered", "name"),
    [
        (VLLM, under("export", TRANSFORMER), TRANSFORMER, "vllm"),
        (
            {"image": "ghcr.io/ggml-org/llama.cpp:server", "args": ["-m", f"{MODELS}/chat.gguf"]},
            {"chat.gguf": GGUF},
            {"chat.gguf": GGUF},
            "llamacpp",
        ),
    ],
)
def test_a_plain_pod_gets_its_model(bucket, node_with_store, server, stored, delivered, name):
    bucket.put(stored, "chat")
    admitted = admit(asking(server, uri=bucket.uri("chat"), secret="model-store"))
    node_with_store.run(admitted).ok()
    folder = node_with_store.folder(admitted)
    assert (tree(folder), manifest(folder)["layout"]["server"]) == (delivered, name)
    assert admitted.status.startswith("added: ")
    assert "secret" not in json.dumps(admitted.pod["spec"]["containers"])


def test_a_namespace_may_name_the_secret_but_no_uri():
    admitted = admit(asking(), namespace(secret="store", uri="s3://other"))
    (own,) = admitted.containers
    assert (own["envFrom"], own["args"]) == ([{"secretRef": {"name": "store"}}], [URI, MODELS])
    assert "the namespace's annotation storage-initializer/uri" in admitted.warnings


def test_a_claim_is_linked_to(node):
    admitted = admit(asking({"image": "team/server"}, uri="pvc://store/iris"))
    write_tree(node.folder(admitted, "/mnt/pvc") / "iris", {"a.txt": b"a"})
    node.run(admitted).ok()
    assert tree(node.folder(admitted)) == {"a.txt": b"a"}


def test_the_container_is_restricted_and_runs_as_its_server_does():
    restricted = {"allowPrivilegeEscalation": False, "runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}}
    profile = {"seccompProfile": {"type": "RuntimeDefault"}}
    assert admit(asking()).containers[0]["securityContext"] == restricted | profile
    pod = asking(VLLM | {"securityContext": {"runAsUser": 1000680000, "privileged": True}})
    pod["metadata"]["annotations"]["openshift.io/scc"] = "anyuid"
    assert admit(pod).containers[0]["securityContext"] == restricted | {"runAsUser": 1000680000}
    pod = asking()
    pod["spec"]["securityContext"] = {"runAsUser": 0} | profile
    assert admit(pod).containers[0]["securityContext"] == {"allowPrivilegeEscalation": False}


def test_a_guaranteed_pod_stays_so():
    sizes = {"cpu": "8", "memory": "8Gi"}
    for own in admit(
        asking(VLLM | {"resources": {"requests": sizes, "limits": sizes}}, watch="true")
    ).containers:
        assert own["resources"]["requests"] == own["resources"]["limits"]


def test_the_pods_own_volume():
    pod = asking(volume="data")
    pod["spec"]["volumes"] = [{"name": "data", **claim("data")}]
    admitted = admit(pod)
    assert admitted.pod["spec"]["volumes"] == pod["spec"]["volumes"]
    assert admitted.containers[0]["volumeMounts"] == [{"name": "data", "mountPath": MODELS}]

    variable = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    pod = mount(
        asking(VLLM | {"env": [variable]}, volume="data"), "/mnt", "data", claim("data"), subPathExpr="$(POD)"
    )
    admitted = admit(pod)
    assert admitted.pod["spec"]["containers"] == pod["spec"]["containers"]
    assert admitted.containers[0]["volumeMounts"] == pod["spec"]["containers"][0]["volumeMounts"]
    assert variable in admitted.containers[0]["env"]


def test_the_server_among_several_containers():
    def chosen(*containers, **options):
        pod = asking(**options)
        pod["spec"]["containers"] = [{"image": "team/a", **container} for container in containers]
        return [one["name"] for one in admit(pod).pod["spec"]["containers"] if "volumeMounts" in one]

    assert chosen({"name": "log"}, {"name": "llm", **VLLM}) == ["llm"]
    assert chosen({"name": "log"}, {"name": "own", "args": [f"--dir={MODELS}"]}) == ["own"]
    assert chosen({"name": "istio-proxy"}, {"name": "own"}, {"name": "log"}) == ["own"]
    assert chosen({"name": "llm", **VLLM}, {"name": "own"}, container="own") == ["own"]


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (asking(uri="--help"), "is not one URI"),
        (asking(uri="verify"), "is not one URI"),
        (asking(uri="s3://a\ns3://b"), "is not one URI"),
        (asking(uri="pvc:///iris"), "names no claim"),
        (asking(secret="other/store"), "is not a Secret's name"),
        (asking(volume="data"), "names no volume"),
        (asking(container="llm"), "set it to one of server"),
        (asking(watch="often"), "set it to true or false"),
        (mount(asking(), MODELS, "data", claim("data")), "set storage-initializer/volume to data"),
        (mount(asking(volume="data"), "/data", "data", {"configMap": {"name": "a"}}), "is read-only"),
        (annotated(stock.kserve(VLLM, "s3://other"), uri=URI), "also a model from its controller"),
        (annotated(stock.llm("s3://other"), uri=URI), "also a model from its controller"),
        (annotated(stock.seldon(stock.triton_node("a", "s3://other")), uri=URI), "also a model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_met_is_refused(pod, reason):
    with pytest.raises(Refused, match=reason):
        admit(pod)


def test_a_uri_stays_text_and_its_secrets_stay_out_of_the_status():
    admitted = admit(asking(uri=' "https://me:hunter2@host/$(A)?sig=hunter2"\n'))
    assert admitted.containers[0]["args"][0] == "https://me:hunter2@host/$$(A)?sig=hunter2"
    assert "hunter2" not in admitted.status + admitted.warnings


def test_what_other_plugins_add_to_our_containers_is_kept():
    pod = admit(asking(watch="true")).pod
    for own in pod["spec"]["initContainers"]:
        own["env"].append({"name": "AWS_ROLE_ARN", "value": "arn"})
        own["volumeMounts"].append({"name": "token", "mountPath": "/var/run/secrets/eks", "readOnly": True})
        own["securityContext"]["runAsUser"] = 1000680000
        own["imagePullPolicy"] = "IfNotPresent"
    for own in admit(pod).containers:
        assert {"name": "AWS_ROLE_ARN", "value": "arn"} in own["env"]
        assert own["volumeMounts"][-1]["name"] == "token"
        assert own["securityContext"]["runAsUser"] == 1000680000


def mlserver(port):
    node = stock.mlserver_node("churn", URI)
    node.container["env"] += stock.variables(MLSERVER_HTTP_PORT=str(port))
    return node


@pytest.mark.parametrize("kind", ["seldon", "kserve", "plain"])
def test_the_sidecar_follows_the_store_and_reloads_the_server(bucket, node_with_store, kind):
    first, second = models.triton(add=1), models.triton(add=2)
    if kind == "seldon":
        first, second = {"model.joblib": PICKLE}, {"model.joblib": PICKLE, "labels.txt": b"a"}
    bucket.put(first, "m")
    with FaultProxy(lambda _: Reply(200)) as server:
        port, uri = server.url.rpartition(":")[2], bucket.uri("m")
        triton = stock.tritonserver() | {"args": [*EXPLICIT, "--http-port", port]}
        pod = {
            "seldon": stock.seldon(mlserver(port)._replace(uri=uri)),
            "kserve": stock.kserve(triton, uri),
            "plain": asking(triton, uri=uri, secret="model-store"),
        }[kind]
        admitted = admit(annotated(pod, watch="true", interval="0.01"))
        assert [own.get("restartPolicy") for own in admitted.containers] == [None, "Always"]
        assert admitted.warnings == ""
        node_with_store.run(admitted, 0).ok()
        node_with_store.run(admitted, rounds=1).ok("up to date")
        bucket.put(second, "m")
        node_with_store.run(admitted, rounds=3).ok()
        name = "churn" if kind == "seldon" else "add"
        assert {request.path for request in server.seen()} == {f"/v2/repository/models/{name}/load"}
    assert published(node_with_store.folder(admitted)) == second


@pytest.mark.parametrize(
    ("server", "notify", "warning"),
    [
        (VLLM, "http://127.0.0.1:8000", "--enable-lora"),
        (
            VLLM
            | {"args": [MODELS, "--enable-lora", "--port=$(P)"]}
            | {"env": stock.variables(P="81", VLLM_ALLOW_RUNTIME_LORA_UPDATING="True")},
            "http://127.0.0.1:81",
            "",
        ),
        (VLLM | {"args": [MODELS, "--port=$(HIDDEN)"]}, None, "port is not known"),
        (VLLM | {"args": [MODELS, "--api-key=hunter2"]}, None, "needs its API key"),
        (stock.tritonserver(), "http://127.0.0.1:8080", "--model-control-mode=explicit"),
        (stock.tritonserver() | {"args": ["tritonserver", "--model-control-mode=poll"]}, None, ""),
        (stock.sklearnserver(), None, "no known reload call"),
    ],
)
def test_the_reload_call(server, notify, warning):
    admitted = admit(asking(server, watch="true"))
    assert admitted.options().get("NOTIFY") == notify
    assert warning in admitted.warnings if warning else not admitted.warnings
    assert "hunter2" not in json.dumps(admitted.containers)
    own = admit(asking(server, watch="true", notify="http://127.0.0.1:1/hook"))
    assert (own.options()["NOTIFY"], own.warnings) == ("http://127.0.0.1:1/hook", "")


def test_the_sidecar_has_the_gate_and_costs_little():
    server = VLLM | {"resources": {"requests": {"cpu": "8"}, "limits": {"cpu": "16"}}}
    admitted = admit(annotated(stock.kserve(server, URI), watch="true"), pickles="none", server_limits="true")
    assert [own["resources"]["requests"]["cpu"] for own in admitted.containers] == ["8", "100m"]
    assert admitted.options(0).items() <= admitted.options(1).items()
    assert admitted.options()["POLICY_PICKLES"] == "none"


def test_a_sidecar_for_each_source_that_asks():
    several = stock.kserve(stock.tritonserver("/mnt/a", "/mnt/b"), {"/mnt/a": "s3://a", "/mnt/b": "s3://b"})
    assert [own["args"] for own in admit(annotated(several, watch="true")).containers[1:]] == [
        ["watch", "s3://a", "/mnt/a"],
        ["watch", "s3://b", "/mnt/b"],
    ]
    graph = stock.seldon(stock.mlserver_node("a", "s3://a"), stock.triton_node("b", "s3://b"))
    assert admit(annotated(graph, "b", watch="true")).containers[2]["args"] == ["watch", "s3://b", MODELS]


@pytest.mark.parametrize("uri", ["pvc://claim/iris", {MODELS: "s3://a", f"{MODELS}/b": "s3://b"}], ids=str)
def test_what_cannot_be_watched_gets_a_warning(uri):
    admitted = admit(annotated(stock.kserve(VLLM, uri), watch="true"))
    assert "watch is ignored" in admitted.warnings
    assert "storage-initializer-watch" not in admitted.names


def test_a_pod_with_no_namespace_object_and_null_fields():
    pod = asking()
    pod["spec"] |= {"initContainers": None, "volumes": None}
    assert len(review(pod, None, settings()).patch) == 4
