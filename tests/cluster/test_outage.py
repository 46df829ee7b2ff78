"""A pin or a gate is never skipped in silence, and an outage of the webhook stops no other pod."""

import pytest

from tests.cluster import stock
from tests.cluster.apiserver import Refused
from tests.cluster.installation import DIGEST, PIN, PINNED_NAMESPACE, STAMP, overlay
from tests.cluster.manifests import IMAGE, NAMESPACE
from tests.cluster.stock import PODS, URI, annotated, images, within
from tests.support import tools

pytestmark = pytest.mark.cluster

GATE = {"allowSources": ["s3://models/"]}


@pytest.fixture
def refusal(cluster):
    """Why the API server refuses a pod, or "" if it admits it."""

    def find(pod):
        try:
            cluster.admit(pod)
        except Refused as error:
            assert "storage-initializer" in str(error)
            return str(error)
        return ""

    return find


@pytest.fixture(scope="class")
def killed(installer):
    installer.install()
    installer.replicas.kill_all()
    installer.wait_for_policy()


@pytest.mark.usefixtures("killed")
class TestWithTheWebhookKilled:
    @pytest.mark.parametrize("controller", PODS)
    def test_a_pod_with_no_pin_starts_with_its_stock_initializer(self, cluster, controller):
        off = {"lock": "", "pickles": "allow", "require_checksum": "False", "wait": "5"}
        found = images(cluster.admit(annotated(PODS[controller](), **off)))
        assert found and IMAGE not in found

    @pytest.mark.parametrize("controller", PODS)
    def test_a_pod_with_a_pin_is_refused(self, refusal, controller):
        assert refusal(annotated(PODS[controller](), expect_digest=DIGEST))
        assert "has a pin or a gate" in refusal(within(PINNED_NAMESPACE, PODS[controller]()))

    @pytest.mark.parametrize(
        "annotation",
        [
            "storage-initializer/lock=s3://locks/a.json",
            "storage-initializer/Expect_Digest=mistaken",
            "storage-initializer/signature-key=/keys/a.pem",
            "storage-initializer/signature-ca=/keys/a.pem",
            "storage-initializer/allow-sources=s3://",
            "storage-initializer/pickles=none",
            "storage-initializer/require-checksum=true",
            "a.storage-initializer/lock=s3://locks/a.json",
        ],
    )
    def test_each_kind_of_pin_counts(self, refusal, annotation):
        pod = PODS["seldon"]()
        pod["metadata"]["annotations"].update([annotation.split("=")])
        assert refusal(pod)

    @pytest.mark.parametrize(
        "variable",
        [
            {"name": "STORAGE_EXPECT_DIGEST", "value": DIGEST},
            {"name": "VERIFICATION_DIGEST", "value": DIGEST},
            {"name": "STORAGE_LOCK", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}},
        ],
        ids=lambda variable: variable["name"],
    )
    def test_a_pin_in_a_variable_counts(self, refusal, variable):
        pod = PODS["llm"]()
        pod["spec"]["initContainers"][0]["env"].append(variable)
        assert "has a pin or a gate" in refusal(pod)

    def test_a_pod_that_asks_for_a_model_is_refused(self, refusal):
        assert refusal(annotated(stock.plain({"image": "vllm/vllm-openai:v0.23.0"}), uri=URI))

    def test_a_stamp_that_the_author_wrote_counts_for_nothing(self, refusal):
        pod = within(PINNED_NAMESPACE, PODS["seldon"]())
        pod["metadata"]["annotations"][STAMP] = "allow"
        assert refusal(pod)

    def test_a_pod_that_serves_no_model_is_admitted(self, refusal):
        bare, large = (within(PINNED_NAMESPACE, stock.plain({"image": "web:1"})) for _ in range(2))
        del bare["metadata"]["labels"], bare["metadata"]["annotations"]
        large["metadata"]["annotations"] = {f"team.example/{n}": "x" * 100 for n in range(2000)}
        assert (refusal(bare), refusal(large)) == ("", "")

    def test_a_namespace_that_opts_out_ignores_no_pin(self, cluster, refusal):
        cluster.add_namespace("outside", "baseline", {"storage-initializer/enabled": "false"})
        assert not refusal(within("outside", PODS["kserve"]()))
        pinned = annotated(within("outside", PODS["kserve"]()), expect_digest=DIGEST)
        assert "would be ignored" in refusal(pinned)


def assert_closed(cluster, refusal):
    """Every model pod is refused, and no other."""
    for make in PODS.values():
        assert refusal(make())
        assert refusal(annotated(make(), enabled="false"))
    assert not refusal(stock.plain({"image": "web:1"}))
    template = cluster.get("deployment", "storage-initializer", NAMESPACE)["spec"]["template"]
    template["metadata"] |= {"name": "own", "namespace": NAMESPACE}
    assert not refusal(template | {"apiVersion": "v1", "kind": "Pod"})


@pytest.mark.parametrize(
    "values",
    [{"gate": GATE}, {"gate": {"allowSources": "s3://a/''''\\"}}, {"options": {"require-checksum": True}}],
    ids=str,
)
def test_the_charts_gate_holds_from_the_first_moment(cluster, installer, refusal, values):
    installer.remove()
    installer.upgrade(**values)
    assert_closed(cluster, refusal)


@pytest.mark.parametrize(
    "settings", [{"allow-sources": "- s3://models/\r\n- hf://a/\r\n"}, {"pickles": "known"}], ids=str
)
def test_an_overlays_gate_holds_from_the_first_moment(cluster, installer, refusal, tmp_path, settings):
    installer.remove()
    installer.apply(overlay(tmp_path, settings))
    assert_closed(cluster, refusal)
    installer.start(1)
    assert images(cluster.admit(PODS["kserve"]())) == [IMAGE]
    installer.replicas.kill_all()
    assert_closed(cluster, refusal)


def test_a_mistaken_rule_is_reported_and_closes_the_gate(cluster, installer, refusal, tmp_path):
    installer.remove()
    installer.apply(overlay(tmp_path, {"pickles": "know"}))
    with pytest.raises(ChildProcessError, match="exited with 2") as failure:
        installer.start(1)
    assert "pickles" in str(failure.value.__notes__)
    assert_closed(cluster, refusal)


def test_a_misspelt_rule_is_reported_and_closes_the_gate(installer, refusal, tmp_path):
    installer.remove()
    installer.apply(overlay(tmp_path, {"allow-source": "s3://models/"}))
    installer.replicas.roll_out(NAMESPACE, 1)
    tools.wait_until(lambda: "allow-source" in refusal(PODS["kserve"]()), "the refusal", 30)


@pytest.mark.parametrize(
    ("values", "variable"),
    [({"gate": GATE}, "STORAGE_POLICY_ALLOW_SOURCES"), ({"options": {"pickles": "none"}}, "STORAGE_PICKLES")],
    ids=["a gate", "a pin"],
)
def test_a_replica_with_older_rules_admits_no_pod(cluster, installer, refusal, values, variable):
    installer.install()
    installer.upgrade(**values)
    tools.wait_until(lambda: "has not loaded them yet" in refusal(PODS["kserve"]()), "the refusal", 30)
    (replica,) = installer.replicas.running
    replica.mount_settings()
    tools.wait_until(lambda: not refusal(PODS["kserve"]()), "the new settings", 30)
    assert variable in str(cluster.admit(PODS["kserve"]()))


def test_a_pod_that_kserve_changed_after_the_last_answer_is_refused(cluster, installer, refusal):
    """KServe's webhook runs after ours here, and ours is not called again, as if that call had failed."""
    installer.install()
    never = '[{"op": "replace", "path": "/webhooks/1/reinvocationPolicy", "value": "Never"}]'
    cluster.kubectl(
        "patch", "mutatingwebhookconfiguration", "storage-initializer", "--type=json", "-p", never
    )
    try:
        pod = PODS["kserve"]()
        pod["metadata"]["annotations"] |= PIN
        tools.wait_until(lambda: "has not applied it" in refusal(pod), "the refusal", 30)
    finally:
        installer.remove()
