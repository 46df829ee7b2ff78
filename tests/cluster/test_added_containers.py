"""The API server accepts the checks and the sidecars that the webhook adds, and passes on its refusals."""

import pytest

from initializer.core.manifest import model_digest
from tests.admission.admitting import DIGEST, MODELS, claim, mount
from tests.cluster import stock
from tests.cluster.apiserver import Refused
from tests.cluster.stock import URI, annotated
from tests.commands.test_verify_in_place import MODEL, hashes
from tests.support.command import Exit, write_tree

pytestmark = pytest.mark.cluster

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000680000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@pytest.fixture(scope="module")
def namespace(cluster):
    cluster.add_namespace("locked-down", "restricted")
    return "locked-down"


@pytest.fixture
def restricted_pod(auto, namespace):
    return stock.within(namespace, stock.plain({"image": "mlserver", "securityContext": RESTRICTED}))


def test_a_claim_is_checked_in_place_under_restricted(cluster, node, restricted_pod):
    mount(restricted_pod, MODELS, "data", claim("store"), subPath="iris", readOnly=True)
    pod = cluster.admit(annotated(restricted_pod, expect_digest=model_digest(hashes(MODEL))))
    (check,) = pod["spec"]["initContainers"]
    assert check["securityContext"] == RESTRICTED
    folder = write_tree(node.mounts(pod, pod["spec"]["containers"][0])[MODELS], MODEL)
    assert node.run_all(pod)[0].summary["source"] == "pvc://store/iris"
    write_tree(folder, {"model.joblib": b"another"})
    node.run_all(pod)[0].result.fails(Exit.MISMATCH)


def test_the_sidecar_passes_restricted(cluster, restricted_pod):
    pod = cluster.admit(annotated(restricted_pod, uri=URI, secret="model-store", watch="true"))
    assert [own["securityContext"] for own in pod["spec"]["initContainers"]] == [RESTRICTED] * 2


def test_the_containers_for_prefetch_pass_restricted(cluster, restricted_pod):
    pod = cluster.admit(annotated(restricted_pod, uri=URI, secret="model-store", prefetch="true"))
    containers = pod["spec"]["initContainers"]
    assert [own["securityContext"] for own in containers] == [RESTRICTED] * 3
    assert [own.get("restartPolicy") for own in containers] == ["Always", None, None]


@pytest.mark.parametrize("controller", ["kserve", "llm", "seldon"])
def test_each_controllers_pod_gets_one_sidecar_for_each_download(auto, cluster, controller):
    pod = cluster.admit(annotated(stock.PODS[controller](), watch="true", notify="http://127.0.0.1:1/hook"))
    policies = [own.get("restartPolicy") for own in pod["spec"]["initContainers"]]
    count = 2 if controller == "seldon" else 1
    assert policies == [None] * count + ["Always"] * count


def test_a_pin_that_nothing_can_check_is_refused(cluster, restricted_pod):
    with pytest.raises(Refused, match="gets no model from an init container"):
        cluster.admit(annotated(restricted_pod, expect_digest=DIGEST))
