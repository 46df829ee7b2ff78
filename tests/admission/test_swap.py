"""A controller's initializer becomes ours, with the pod's options and what is known of its server."""

import copy
import json

import pytest

from initializer.admission import is_model_pod, is_pinned, review
from initializer.core.environment import Environment
from initializer.core.settings import OPTIONS, Settings, variable_for
from initializer.discovery import discover
from tests.admission.admitting import DIGEST, MODELS, Refused, admit, kserve_webhook, namespace, settings
from tests.cluster import stock
from tests.cluster.manifests import IMAGE
from tests.cluster.stock import PODS, URI, annotated
from tests.cluster.uncertain import UNCERTAIN, uncertain_pod
from tests.layout.samples import PICKLE
from tests.support.command import Exit, tree


def discovered(admitted, index=0, **changed):
    """The settings and the findings of an admitted init container."""
    variables = admitted.options(index) | changed
    env = Environment({f"STORAGE_{name}": value.replace("$$", "$") for name, value in variables.items()})
    words = admitted.containers[index]["args"]
    return discover(Settings.from_environment(env), env, list(zip(words[::2], words[1::2], strict=True)))


def llm_with(**change):
    pod = stock.llm(URI)
    pod["spec"]["initContainers"][0] |= change
    return pod


@pytest.mark.parametrize("controller", PODS)
def test_only_the_image_and_variables_of_the_init_container_change(controller):
    pod = PODS[controller]()
    admitted = admit(pod, stamp="1")
    kserve_webhook(pod)
    assert admitted.status.startswith("replaced: ")
    assert admitted.pod["metadata"]["annotations"]["storage-initializer/admitted"] == "1"
    for old, new in zip(pod["spec"]["initContainers"], admitted.containers, strict=True):
        assert {"name": "STORAGE_SERVER_INITIALIZER", "value": old.pop("image")} in new["env"]
        assert [v for v in new.pop("env") if not v["name"].startswith("STORAGE_")] == old.pop("env", [])
        assert new.pop("image") == IMAGE
    assert admitted.pod["spec"] == pod["spec"]


@pytest.mark.parametrize("uri", [URI, "pvc://claim/iris", "oci://registry.example/iris:1"])
def test_nothing_is_decided_before_kserve_has_added_the_model(uri):
    pod = annotated(stock.kserve(stock.sklearnserver(), uri), expect_digest=DIGEST, admitted="1")
    decision = review(pod, None, settings(pickles="none", stamp="1"))
    (operation,) = decision.patch
    assert operation["value"]["storage-initializer/status"].startswith("pending: ")
    assert "storage-initializer/admitted" not in operation["value"]


@pytest.mark.parametrize(
    "image",
    [
        "kserve/storage-initializer",
        f"mirror.example:5000/hub/kserve/storage-initializer@{DIGEST}",
        "mirror.example/kserve-storage-initializer:v0.20.0",
        "mirror.example/seldonio_rclone-storage-initializer:1.18.2",
        "quay.io/opendatahub/kserve-storage-initializer:latest",
        "mirror.example/opendatahub-kserve-storage-initializer:latest",
        f"quay.io/modh/kserve-storage-initializer@{DIGEST}",
        f"registry.redhat.io/rhoai/odh-kserve-storage-initializer-rhel9@{DIGEST}",
        "charmedkubeflow/storage-initializer:0.14.1-abc",
        "team.example/fork:1",
    ],
)
def test_a_stock_initializer_is_known(image):
    assert stock.images(admit(llm_with(image=image), replaces="/fork:").pod) == [IMAGE]


@pytest.mark.parametrize(
    "change",
    [
        {"image": "team.example/our-storage-initializer:1"},
        {"image": "team.example/our-kserve-storage-initializer:1"},
        {"image": "team.example/kserve/storage-initializer-fork:1"},
        {"command": ["sh", "-c", "rclone sync $0 $1"]},
        {"args": ["--transfers=8", URI, MODELS]},
        {"name": "fetch-labels"},
    ],
    ids=str,
)
def test_a_teams_own_initializer_is_left_alone_and_the_pod_says_so(change):
    admitted = admit(pod := llm_with(**change))
    assert admitted.pod["spec"] == pod["spec"]
    assert admitted.status.startswith(f"skipped: {admitted.names[0]} is not a stock initializer")


def test_our_image_keeps_its_tag():
    admitted = admit(llm_with(image=(older := IMAGE.rpartition(":")[0] + ":0.2.0")))
    assert (stock.images(admitted.pod), admitted.status.split(":")[0]) == ([older], "configured")
    # With this variable, a release that cannot read the conclusions would take the arguments for empty.
    assert "SERVER_INITIALIZER" not in admitted.options()


def test_our_image_is_known_by_its_digest_after_a_webhook_has_moved_it_to_a_mirror():
    pod = llm_with(image=f"mirror.example/init@{DIGEST}")
    assert admit(pod, image=f"{IMAGE}@{DIGEST}").status.startswith("configured")
    assert admit(pod).status.startswith("skipped")


@pytest.mark.parametrize("labels", [None, {"app.kubernetes.io/part-of": "shop"}], ids=str)
def test_a_pod_that_serves_no_model_is_not_touched(labels):
    pod = annotated(stock.llm(URI), wait="5", pickles="allow")
    pod["metadata"]["labels"] = labels
    assert not is_model_pod(pod) and not is_pinned(pod, None, settings(pickles="none"))
    assert review(pod, None, settings(pickles="none")).patch == []


@pytest.mark.parametrize(
    "change",
    [{"spec": None}, {"spec": {"containers": []}}, {"spec": {"containers": [{"name": 1}]}}, {"metadata": []}],
    ids=str,
)
def test_a_malformed_pod_is_refused(change):
    assert "the pod cannot be read" in review(stock.llm(URI) | change, None, settings()).refusal


def test_a_pod_past_the_limits_is_refused():
    nodes = [stock.triton_node(f"node-{number}", URI) for number in range(64)]
    assert len(admit(stock.seldon(*nodes[:30])).containers) == 30
    assert "over 128 containers" in review(stock.seldon(*nodes), None, settings()).refusal


def test_what_counts_as_pinned():
    plain, variable = settings(), {"env": stock.variables(STORAGE_LOCK="s3://a/lock")}
    assert not is_pinned(
        annotated(stock.llm(URI), pickles="Allow", require_checksum="no", lock=""), None, plain
    )
    assert is_pinned(annotated(stock.llm(URI), "main", Expect_Digest="nonsense"), None, plain)
    assert is_pinned(annotated(stock.plain({}), uri=URI), None, plain)
    assert is_pinned(llm_with(**variable), None, plain)
    assert is_pinned(stock.llm(URI), namespace(pickles="known"), plain)
    assert is_pinned(stock.llm(URI), None, settings(options="require-checksum=true"))
    assert is_pinned(stock.llm(URI), None, settings(allow_sources="s3://"))


def test_each_node_of_a_graph_learns_its_own_server():
    names = ["a", "b", "n" * 50, "m" * 56]
    nodes = [(stock.mlserver_node, stock.triton_node)[n % 2](name, URI) for n, name in enumerate(names)]
    admitted = admit(stock.seldon(*nodes))
    found = [discovered(admitted, index)[0] for index in range(4)]
    assert [(one.server, one.model_name, one.compat) for one in found] == [
        ("mlserver", None, "rclone"),
        ("triton", "b", "rclone"),
        ("mlserver", None, "rclone"),
        ("triton", "m" * 56, "rclone"),
    ]


@pytest.mark.parametrize(
    ("path", "server", "is_certain"),
    [
        ("$(DIR)", "vllm", True),
        ("$(DIR)/awq", None, True),
        ("$(HIDDEN)", "vllm", False),
        ("$$(DIR)", "vllm", False),
    ],
)
def test_the_path_is_expanded_and_no_argument_is_passed_on(path, server, is_certain):
    env = [
        *stock.variables(TOKEN="hunter2", BASE="/mnt", DIR="$(BASE)/models"),
        {"name": "a.b", "value": "c"},
    ]
    env.append({"name": "HIDDEN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}})
    container = {"image": "vllm/vllm-openai", "args": [f"--model={path}", "--api-key", "hunter2"], "env": env}
    pod = stock.kserve(container, {MODELS: URI})
    assert "hunter2" not in json.dumps(review(pod, None, settings()).patch)
    found, facts = discovered(admit(pod))
    assert (found.server, facts.uncertain_because is None) == (server, is_certain)


@pytest.mark.parametrize("case", UNCERTAIN)
def test_what_makes_the_path_uncertain_reaches_the_initializer(case):
    _, facts = discovered(admit(uncertain_pod(case, URI)))
    assert UNCERTAIN[case] in (facts.plain_because or facts.uncertain_because)


@pytest.mark.parametrize(
    "changed",
    [
        {"SERVER_IMAGE": "seldonio/mlserver"},
        {"IMAGE_TABLE": '["kserve/sklearnserver"]\nserver = "mlserver"'},
        {"SERVER_CONCLUSIONS": "{"},
    ],
    ids=str,
)
def test_conclusions_about_another_server_move_nothing(changed):
    admitted = admit(PODS["kserve"]())
    assert discovered(admitted)[1].uncertain_because is None
    assert "are not known" in discovered(admitted, **changed)[1].uncertain_because


def test_a_destination_in_a_variable_moves_nothing():
    _, facts = discovered(admit(llm_with(args=[URI, "$(DEST)"])))
    assert "are not known" in facts.uncertain_because


def test_huge_arguments_give_small_conclusions():
    server = stock.sklearnserver()
    server["args"] += ["--model_name=" + "é" * 300_000]
    admitted = admit(stock.kserve(server, URI))
    assert len(json.dumps(admitted.containers)) < 3000
    assert "too long" in discovered(admitted)[1].uncertain_because


def test_the_image_table_and_an_annotation_name_an_unknown_server(tmp_path):
    pod, table = stock.kserve({"image": "team/ranker:3"}, URI), '["team/ranker"]\nserver = "mlserver"'
    for admitted in (
        admit(pod, image_table=table),
        admit(annotated(copy.deepcopy(pod), server_image="mlserver")),
    ):
        found, facts = discovered(admitted)
        assert (found.server, facts.uncertain_because) == ("mlserver", None)
    # The webhook must not open a path that a pod names. The initializer does, and so has no conclusions.
    (file := tmp_path / "images.toml").write_text(table)
    found, facts = discovered(admit(annotated(pod, image_table=str(file))))
    assert found.server == "mlserver" and "are not known" in facts.uncertain_because


def test_every_option_can_be_set_by_annotation_and_stays_text():
    admitted = admit(annotated(PODS["kserve"](), **dict.fromkeys(OPTIONS, "$(AWS_SECRET_ACCESS_KEY)")))
    assert {admitted.options()[name.upper()] for name in OPTIONS} == {"$$(AWS_SECRET_ACCESS_KEY)"}
    assert "storage-initializer/enforce will stop the pod; set it to true or false" in admitted.warnings


def test_no_annotation_sets_the_gate_or_a_fact():
    forged = (
        "policy_pickles",
        "POLICY_ALLOW_SOURCES",
        "server_conclusions",
        "server_role",
        "server_args",
        "a.b",
    )
    pod = annotated(
        annotated(stock.llm(URI), **dict.fromkeys(forged, "x")), "main", **dict.fromkeys(forged, "x")
    )
    admitted = admit(annotated(pod, status="x", admitted="x"), namespace(**dict.fromkeys(forged, "x")))
    assert "x" not in admitted.options().values()
    assert admitted.status.startswith("replaced")
    assert "storage-initializer/policy-pickles is not an option" in admitted.warnings


def test_a_misspelled_pin_is_refused():
    with pytest.raises(Refused, match="name it storage-initializer/expect-digest"):
        admit(annotated(stock.llm(URI), expected_digest=DIGEST))
    assert "the pins for mian do not apply" in admit(annotated(stock.llm(URI), "mian", lock="a")).warnings


def test_the_narrowest_setting_wins():
    names = ("wait", "connections", "max_files", "max_depth", "read_timeout")
    pod = annotated(annotated(PODS["seldon"](), **dict.fromkeys(names[3:], "4")), "a", read_timeout="5")
    pod["spec"]["initContainers"][0]["env"] = stock.variables(**{variable_for(n): "3" for n in names[2:]})
    defaults = "\n".join(f"{name}=1" for name in names)
    admitted = admit(pod, namespace(**dict.fromkeys(names[1:], "2")), options=defaults)
    assert ["".join(admitted.options(i)[name.upper()] for name in names) for i in (0, 1)] == [
        "12345",
        "12244",
    ]


def test_a_reference_to_an_absent_annotation_hides_no_default():
    reference = {"fieldRef": {"fieldPath": "metadata.annotations['storage-initializer/lock']"}}
    env = [{"name": name, "valueFrom": reference} for name in ("STORAGE_LOCK", "STORAGE_SERVER_IMAGE")]
    assert not is_pinned(llm_with(env=env), None, settings())
    options = admit(llm_with(env=env), namespace(lock="s3://a/lock")).options()
    assert (options["LOCK"], options["SERVER_IMAGE"]) == ("s3://a/lock", "ghcr.io/llm-d/llm-d-cuda:v0.9.0")


@pytest.mark.parametrize(
    ("pod", "role"),
    [
        (stock.kserve({"image": "team/transformer:1"}, URI, "transformer"), "transformer"),
        (stock.seldon(stock.mlserver_node("a", URI), roles=["explainer"]), "explainer"),
        (stock.llm_scheduler(URI), "tokenizer"),
    ],
)
def test_what_describes_the_predictor_does_not_reach_other_roles(pod, role):
    pod = annotated(
        copy.deepcopy(pod), server="triton", version_policy="all", wait="5", watch="true", uri=URI
    )
    told = admit(pod).options()
    assert (told["SERVER_ROLE"], told["SERVER"], told["WAIT"]) == (role, "", "5")
    assert "VERSION_POLICY" not in told and len(admit(pod).containers) == 1
    assert admit(annotated(pod, role, server="mlflow")).options()["SERVER"] == "mlflow"


def test_opting_out():
    pod, opted_out = stock.llm(URI), namespace({"storage-initializer/enabled": "false"})
    assert admit(pod, opted_out, pickles="none").status == "skipped: its namespace has opted out"
    annotated(pod, enabled="False")
    assert admit(pod, namespace(pickles="none")).pod["spec"] == pod["spec"]
    gated = admit(pod, pickles="none")
    assert stock.images(gated.pod) == [IMAGE] and "is ignored" in gated.warnings
    pinned = admit(annotated(pod, expect_digest=DIGEST))
    assert stock.images(pinned.pod) == [stock.KSERVE_INITIALIZER, IMAGE]
    ours = admit(annotated(llm_with(image=IMAGE), enabled="false", expect_digest=DIGEST))
    assert ours.options(0)["EXPECT_DIGEST"] == DIGEST


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        (
            {
                "requests": {"cpu": "8", "memory": "64Gi"},
                "limits": {"cpu": "16", "memory": "64Gi", "a/gpu": "1"},
            },
            {"requests": {"cpu": "8", "memory": "64Gi"}, "limits": {"cpu": "16", "memory": "64Gi"}},
        ),
        (
            {"requests": {"cpu": "50m", "memory": "512Mi"}, "limits": {"cpu": "50m", "memory": "1G"}},
            {"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        ),
        ({}, {"requests": {"cpu": "100m", "memory": "100Mi"}}),
    ],
)
def test_the_download_gets_the_servers_cpu_and_memory(server, expected):
    pod = stock.kserve(stock.sklearnserver() | {"resources": server}, URI)
    assert admit(pod, server_limits="true").containers[0]["resources"] == expected


def test_only_a_namespace_with_a_claim_gets_the_cache():
    def claims(space=None, **values):
        admitted = admit(PODS["seldon"](), space, **values)
        assert "cache" not in json.dumps(admitted.pod["spec"]["containers"])
        found = [v["persistentVolumeClaim"] for v in admitted.pod["spec"]["volumes"] if "emptyDir" not in v]
        assert ("CACHE" in admitted.options(0), "CACHE" in admitted.options(1)) == (bool(found),) * 2
        return [one["claimName"] for one in found]

    assert claims(cache_namespaces="other") == []
    assert claims(cache_namespaces="team") == ["storage-initializer-cache"]
    assert claims(namespace({"storage-initializer/cache-claim": "mine"}), cache_namespaces="team") == ["mine"]


def test_pull_secrets_and_only_needed():
    admitted = admit(stock.llm(URI), image_pull_secrets="a,b", only_needed="true")
    assert admitted.pod["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert admitted.options()["ONLY_NEEDED"] == "true"
    assert "imagePullSecrets" not in admit(llm_with(image="team/own"), image_pull_secrets="a").pod["spec"]


def test_a_swapped_initializer_arranges_the_model_and_obeys_its_pin(bucket, node_with_store):
    bucket.put({"digits.joblib": PICKLE})
    pod = stock.seldon(stock.mlserver_node("a", bucket.uri("digits.joblib")))
    node_with_store.run(admit(annotated(copy.deepcopy(pod), expect_digest=DIGEST))).fails(Exit.MISMATCH)
    node_with_store.run(admitted := admit(pod)).ok("using --server mlserver")
    assert tree(node_with_store.folder(admitted)) == {"model.joblib": PICKLE}
