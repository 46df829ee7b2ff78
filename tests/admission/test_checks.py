"""A pin or the gate holds where we do not fetch the model, or else the pod is refused."""

import json

import pytest

from initializer.core.manifest import model_digest
from tests.admission.admitting import (
    DIGEST,
    INTERNAL,
    MODELS,
    Refused,
    admit,
    claim,
    in_local_model_cache,
    mount,
    namespace,
)
from tests.cluster import stock
from tests.cluster.manifests import IMAGE
from tests.cluster.stock import URI, annotated
from tests.commands.test_verify_in_place import HARMFUL, MODEL, hashes
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, tree, write_tree

CHECK = "storage-initializer-verify"


def served(uri, component="predictor"):
    return stock.kserve(stock.sklearnserver(), uri, component)


def own_initializer(**change):
    pod = stock.llm(URI)
    pod["spec"]["initContainers"][0] |= {"image": "team/fetch:1", **change}
    return pod


def with_later(pod, **container):
    mounts = pod["spec"]["initContainers"][0]["volumeMounts"]
    pod["spec"]["initContainers"].append(
        {"name": "convert", "image": "team/a", "volumeMounts": mounts, **container}
    )
    return pod


def no_model(component="predictor"):
    pod = served(URI, component)
    pod["metadata"]["annotations"].clear()
    return pod


# Each with the source that the pod shows.
NOT_FETCHED = {
    "claim": (lambda: served("pvc://store/iris"), "pvc://store/iris"),
    "image volume": (lambda: served("oci+native://r.example/iris:1"), "oci://r.example/iris:1"),
    "local model cache": (lambda: in_local_model_cache(served(URI), URI), URI),
    "own initializer": (own_initializer, URI),
    "stock image with flags": (
        lambda: own_initializer(image=stock.RCLONE_INITIALIZER, args=["--transfers=8", URI, MODELS]),
        URI,
    ),
    "seldon": (lambda: stock.seldon(stock.mlserver_node("a", URI), image="team/fetch:1"), URI),
}


@pytest.mark.parametrize("kind", NOT_FETCHED)
def test_with_no_pin_nothing_is_added(kind):
    admitted = admit(NOT_FETCHED[kind][0]())
    assert CHECK not in admitted.names and admitted.status.startswith("skipped: ")


@pytest.mark.parametrize("kind", NOT_FETCHED)
def test_the_files_are_checked_in_place(node, kind):
    make, source = NOT_FETCHED[kind]
    node.secret = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"), "")
    digest = model_digest(hashes(MODEL))
    admitted = admit(annotated(make(), expect_digest=digest), allow_sources=source, pickles="known")
    assert (admitted.names[-1], admitted.status) == (CHECK, "checked: /mnt/models is checked in place")
    assert all(one["readOnly"] for one in admitted.containers[-1]["volumeMounts"])
    folder = write_tree(node.folder(admitted), MODEL)
    node.run(admitted).ok()
    message = json.loads(node.termination_log.read_text())
    assert (message["digest"], message["source"], tree(folder)) == (digest, source, MODEL)
    write_tree(folder, HARMFUL)
    node.run(admitted).fails(Exit.MISMATCH)
    node.run(admit(make(), pickles="known")).fails(Exit.UNSAFE_CONTENT, "posix.system")
    with pytest.raises(Refused, match="not among the allowed sources"):
        admit(annotated(make(), allow_sources=source, source="gs://a"), allow_sources="gs://a")


def test_a_pin_may_come_from_a_namespace_a_variable_or_the_cluster():
    variable = {"name": "STORAGE_LOCK", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}
    assert variable in admit(own_initializer(env=[variable])).containers[-1]["env"]
    assert admit(own_initializer(), namespace(pickles="none")).options()["PICKLES"] == "none"
    assert admit(own_initializer(), options="pickles=none").options()["PICKLES"] == "none"


def test_a_script_around_our_initializer_enforces_its_own_variables():
    pod = own_initializer(image=IMAGE, command=["sh", "-c", "..."], env=stock.variables(STORAGE_LOCK="a"))
    assert CHECK not in admit(pod).names
    assert "LOCK" not in admit(pod, pickles="none").options()


def test_a_plain_pod_pins_its_own_volume_with_a_lock_file_of_its_own(node):
    pod = mount(
        stock.plain({"image": "team/a"}), MODELS, "data", claim("data"), mountPropagation="Bidirectional"
    )
    admitted = admit(annotated(mount(pod, "/etc/pins", "pins", {"configMap": {}}), lock="/etc/pins/sums"))
    assert "Propagation" not in json.dumps(admitted.containers)
    write_tree(node.folder(admitted), MODEL)
    sums = "".join(f"{sha256}  {path}\n" for path, sha256 in hashes(MODEL).items())
    write_tree(node.folder(admitted, "/etc/pins"), {"sums": sums.encode()})
    node.run(admitted).ok()


@pytest.mark.parametrize(
    ("pod", "gate", "reason"),
    [
        (served("oci://r.example/iris:1"), {"pickles": "known"}, "modelcar.*oci\\+native"),
        (annotated(served("oci://r.example/iris:1"), expect_digest=DIGEST), {}, "modelcar"),
        (served("oci://r.example/iris:1"), {"allow_sources": "oci://other"}, "not among the allowed"),
        (no_model(), {"pickles": "none"}, "gets no model"),
        (mount(no_model(), MODELS, "scratch", {"emptyDir": {}}), {"pickles": "none"}, "gets no model"),
        (annotated(stock.plain({}), expect_digest=DIGEST), {}, "gets no model"),
        (annotated(no_model("transformer"), "transformer", lock="a"), {}, "gets no model"),
        (own_initializer(command=["sh", "-c", "fetch"]), {"allow_sources": "s3://"}, "does not show"),
        (own_initializer(image=IMAGE, args=["inspect", URI]), {"allow_sources": "s3://"}, "does not show"),
        (own_initializer(restartPolicy="Always"), {"pickles": "none"}, "at any time"),
        (mount(no_model(), MODELS, "a", {"nfs": {}}), {"allow_sources": "s3://"}, "does not show"),
        (with_later(stock.llm(URI)), {"allow_sources": "s3://"}, "convert gets /mnt/models"),
        (with_later(stock.llm(URI), name=f"{CHECK}-9"), {"allow_sources": "s3://"}, "does not show"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_checked_is_refused_with_the_reason(pod, gate, reason):
    with pytest.raises(Refused, match=reason):
        admit(pod, **gate)


def test_a_modelcar_from_an_allowed_repository_is_admitted():
    admitted = admit(served("oci://r.example/iris:1"), allow_sources="oci://r.example/iris")
    assert (admitted.names, admitted.status.split(":")[0]) == (["modelcar-init"], "checked")
    assert admit(served("oci://r.example/iris:1")).status == "skipped: the model is in a modelcar"


def test_a_pod_that_needs_no_model_is_admitted_with_its_services_pins():
    transformer = mount(no_model("transformer"), "/mnt", "data", claim("data"))
    assert admit(annotated(transformer, expect_digest=DIGEST), pickles="none").containers == []
    assert admit(annotated(stock.plain({}), watch="false"), pickles="none").status.startswith("skipped")
    graph = stock.seldon(stock.mlserver_node("a", URI))
    graph["spec"]["containers"].append({"name": "router", "image": "team/router"})
    assert admit(annotated(graph, expect_digest=DIGEST), pickles="none").names == ["a-model-initializer"]
    with pytest.raises(Refused, match="router gets no model"):
        admit(annotated(graph, "router", expect_digest=DIGEST))


def test_annotations_do_not_make_a_claim_a_local_model_cache():
    pod = mount(
        annotated(stock.plain({}), pickles="none"), MODELS, "a", claim("iris-workers"), subPath="models/a"
    )
    forged = served("pvc://iris-workers/models/a")
    forged["metadata"]["annotations"] |= {f"{INTERNAL}/localmodel-sourceuri": URI}
    forged["metadata"]["annotations"] |= {f"{INTERNAL}/localmodel-pvc-name": "iris-workers"}
    for one in (in_local_model_cache(pod, URI), forged):
        with pytest.raises(Refused, match="pvc://iris-workers/models/a is not among"):
            admit(one, allow_sources=URI)


def test_a_container_with_the_checks_name_is_not_taken_for_it():
    pod = own_initializer()
    fake = {
        "name": CHECK,
        "image": "team/a",
        "command": ["true"],
        "env": stock.variables(STORAGE_PICKLE_IMPORTS="a"),
    }
    pod["spec"]["initContainers"].insert(
        0, fake | {"volumeMounts": [{"name": "a", "mountPath": f"{MODELS}/a"}]}
    )
    real, admitted = admit(own_initializer(), pickles="known").containers[-1], admit(pod, pickles="known")
    assert admitted.names == ["storage-initializer", CHECK]
    for key in ("image", "command", "args", "env", "volumeMounts"):
        assert admitted.containers[-1].get(key) == real.get(key)


def test_the_gate_is_checked_again_after_a_later_init_container():
    pod = annotated(with_later(stock.llm(URI)), expect_digest=DIGEST)
    pinned, gated = admit(pod), admit(pod, pickles="none")
    assert CHECK not in pinned.names and "convert may change the model" in pinned.warnings
    assert gated.options() == {"POLICY_PICKLES": "none", "POLICY_PICKLE_IMPORTS": ""}


def test_a_second_run_of_ours_gets_the_gate_and_not_the_pins():
    pod = with_later(stock.llm(URI), image=IMAGE, args=["s3://labels", "--no-unpack", "--wait", "5"])
    admitted = admit(annotated(pod, expect_digest=DIGEST), allow_sources="s3://")
    assert (len(admitted.names), admitted.options()) == (2, {"POLICY_ALLOW_SOURCES": "s3://"})


def test_a_digest_is_about_the_main_model_and_the_gate_about_all():
    pod = mount(annotated(stock.llm(URI), expect_digest=DIGEST), "/mnt/lora/a", "lora-pvc-a", claim("a"))
    mount(pod, f"{MODELS}/chat.jinja", "template", {"configMap": {}}, subPath="chat.jinja")
    admitted = admit(pod, pickles="none")
    assert [own["args"][-1] for own in admitted.containers] == [MODELS, "/mnt/lora/a"]
    assert [admitted.options(index)["EXPECT_DIGEST"] for index in (0, 1)] == [DIGEST, ""]
    assert "does not cover /mnt/lora/a" in admitted.warnings and "chat.jinja" in admitted.warnings
    assert admit(pod).names == ["storage-initializer"]

    pod = mount(stock.kserve(stock.sklearnserver(), {"/mnt/lora/a": URI}), MODELS, "base", claim("base"))
    assert admit(pod, pickles="none").containers[-1]["args"][-1] == MODELS
    with pytest.raises(Refused, match="cannot describe both"):
        admit(annotated(pod, expect_digest=DIGEST))


def test_a_download_does_not_vouch_for_another_part_of_a_claim():
    pod = stock.llm(URI)
    pod["spec"]["volumes"] = [{"name": "kserve-provision-location", **claim("store")}]
    assert CHECK not in admit(pod, pickles="none").names
    pod["spec"]["initContainers"][0]["volumeMounts"][0]["subPath"] = "a"
    pod["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "b"
    assert "--source=pvc://store/b" in admit(pod, pickles="none").containers[-1]["args"]


@pytest.mark.parametrize("route", ["annotation", "secret", "variable"])
def test_nothing_loosens_a_gate_that_requires_a_signature(
    tmp_path, bucket, node_with_store, model_signer, route
):
    team, other = make_identity(tmp_path), make_identity(tmp_path)
    key = other.public.read_text()
    looser = {"signature_key": key, "policy_signature_key": key, "enforce": "false", "allow_broken": "true"}
    variables = {f"STORAGE_{name.upper()}": value for name, value in looser.items()}
    model_signer.with_key(source := write_tree(tmp_path / "source", MODEL), other)
    bucket.put(tree(source), "m")
    pod = stock.seldon(stock.GraphNode({"name": "a", "image": "team/a"}, bucket.uri("m")))
    if route == "annotation":
        annotated(pod, **looser, enabled="false")
    elif route == "secret":
        node_with_store.secret |= variables
    else:
        pod["spec"]["initContainers"][0]["env"] = stock.variables(**variables)
    refused = node_with_store.run(admit(pod, signature_key=team.public.read_text()))
    refused.fails(Exit.MISMATCH, "STORAGE_POLICY_SIGNATURE_KEY")
    node_with_store.run(admit(pod, signature_key=team.public.read_text() + key)).ok("signature verified")
