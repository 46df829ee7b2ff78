"""Each example's pod is admitted under `restricted`, and its init container then runs against MinIO."""

import signal

import pytest

from tests.cluster import controllers, models
from tests.cluster.manifests import load, only
from tests.support import tools
from tests.support.command import Exit, manifest, published, start, tree

pytestmark = pytest.mark.cluster


@pytest.fixture
def kserve_pod(auto, cluster, apply):
    return lambda base: controllers.from_kserve(cluster, only(apply(base), "InferenceService"))


def seldon_pod(stored):
    return controllers.from_seldon(only(stored, "SeldonDeployment"), *load("seldon/values.yaml"))


def test_triton(apply, store, node):
    store.put("models/triton", models.triton(add=1))
    result, folder, _ = node.initialize(controllers.from_deployment(only(apply("triton"), "Deployment")))
    result.ok()
    assert tree(folder) == models.triton(add=1)
    assert manifest(folder)["layout"]["server"] == "triton"


def test_the_sidecar_is_ready_and_follows_the_bucket(cluster, apply, store, node):
    store.put("models/triton", models.triton(add=1))
    pod = cluster.admit(controllers.from_deployment(only(apply("watch"), "Deployment")))
    (sidecar,), (server,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert sidecar["restartPolicy"] == "Always"
    repository = node.mounts(pod, server)["/mnt"] / "models"
    port = tools.free_port()
    node.addresses |= {":8081": f"127.0.0.1:{port}", ":8000": f":{tools.free_port()}", "=30": "=0.2"}
    arguments, env = node.invocation(pod, sidecar)
    with start(*arguments, env=env) as running:
        probe = sidecar["startupProbe"]["httpGet"]["path"]
        tools.wait_until(lambda: running.finished or tools.answers(port, probe), "the sidecar to be ready")
        assert tree(repository) == models.triton(add=1), running.output
        assert tools.answers(port, "/metrics")
        store.put("models/triton", models.triton(add=2))
        tools.wait_until((repository / "add/2/model.py").exists, "the second version")
        running.send(signal.SIGTERM)
        running.wait().ok()


def test_kserve_with_several_models(kserve_pod, store, node):
    store.put("models/chat", {"vocab.txt": b"base"})
    store.put("models/chat-adapter", {"vocab.txt": b"adapter"})
    result, folder, _ = node.initialize(kserve_pod("kserve-several-models"))
    result.ok()
    assert tree(folder / "base") == {"vocab.txt": b"base"}
    assert tree(folder / "adapter") == {"vocab.txt": b"adapter"}
    assert manifest(folder / "base")["layout"]["server"] is None


def test_kserve_pins_a_model_by_annotation(kserve_pod, store, node):
    store.put("models/iris", {"model.joblib": models.joblib_file()})
    pod = kserve_pod("incidents/2-newer-joblib")
    pod["metadata"]["annotations"] = {"storage-initializer/expect-digest": "sha256:" + "0" * 64}
    result, folder, _ = node.initialize(pod)
    result.fails(Exit.MISMATCH)
    assert published(folder) == {}


def test_kserves_local_model_cache_job(cluster, apply, store, node):
    store.put("models/chat", {"vocab.txt": b"base"})
    stored = apply("kserve-local-model-cache")
    cache, settings = only(stored, "LocalModelCache"), only(stored, "ClusterStorageContainer")
    result, folder, _ = node.initialize(controllers.from_local_model_cache(cluster, cache, settings))
    result.ok()
    assert tree(folder) == {"vocab.txt": b"base"}


def test_seldon_with_the_init_container_declared(apply, store, node):
    store.put("models/iris", {"model.joblib": models.joblib_file()})
    result, folder, _ = node.initialize(seldon_pod(apply("seldon")))
    result.ok()
    assert manifest(folder)["layout"]["server"] == "mlserver"


@pytest.mark.parametrize("scope", ["deployment", "cluster"])
def test_seldon_with_the_init_container_injected(cluster, apply, store, node, scope):
    store.put("models/iris", {"model.joblib": models.joblib_file()})
    cluster.add_namespace(f"per-{scope}", "baseline")
    secret, deployment = load("seldon/injected.yaml")
    secret["metadata"]["namespace"] = deployment["metadata"]["namespace"] = f"per-{scope}"
    if scope == "cluster":
        unit = deployment["spec"]["predictors"][0]["graph"]
        del unit["storageInitializerImage"], unit["envSecretRefName"]
        secret["metadata"]["name"] = "model-store"
    result, folder, _ = node.initialize(seldon_pod(apply([secret, deployment])))
    result.ok()
    assert manifest(folder)["layout"]["server"] == "mlserver"


def test_incident_1_a_misnamed_file_is_renamed(apply, store, node):
    store.put("models", {"digits.joblib": models.joblib_file()})
    result, folder, _ = node.initialize(seldon_pod(apply("incidents/1-misnamed-joblib")))
    result.ok()
    assert tree(folder)["model.joblib"] == models.joblib_file()
    assert "digits.joblib" not in tree(folder)


def test_incident_2_a_file_too_new_for_the_server_fails(kserve_pod, store, node):
    store.put("models/iris", {"model.joblib": models.joblib_file()})
    pod = kserve_pod("incidents/2-newer-joblib")
    node.initialize(pod)[0].ok()
    pod["metadata"]["name"] = "on-an-old-server"
    pod["metadata"]["annotations"]["storage-initializer/runtime"] = "joblib==1.1.0"
    result, folder, _ = node.initialize(pod)
    result.fails(Exit.BAD_LAYOUT, "joblib", "1.1.0", "1.2")
    assert published(folder) == {}


def test_incident_3_repositories_by_host_and_port(apply, store, node):
    store.put("testbucket", models.triton(googlenet=1))
    store.put("models/triton", models.triton(add=1))
    deployment = only(apply("incidents/3-host-and-port"), "Deployment")
    result, folder, _ = node.initialize(controllers.from_deployment(deployment))
    result.ok()
    assert tree(folder / "vision") == models.triton(googlenet=1)
    assert tree(folder / "shared") == models.triton(add=1)


def test_incident_4_a_doubled_class_file_is_named(auto, cluster, apply, store, node):
    store.put("models/cifar10", models.pytorch("cifar10.py", "copy.py"))
    service = only(apply("incidents/4-pytorch-class-file"), "InferenceService")
    pod = controllers.from_kfserving(cluster, service)
    node.initialize(pod)[0].fails(Exit.BAD_LAYOUT, "cifar10.py", "copy.py")


def test_incident_5_every_version_is_served(apply, store, node):
    store.put("minio-seldon/models", models.triton(resnet=3, xception=4))
    result, folder, _ = node.initialize(seldon_pod(apply("incidents/5-triton-versions")))
    result.ok()
    served = {model["name"]: model["versions_served"] for model in manifest(folder)["layout"]["models"]}
    assert served == {"resnet": [1, 2, 3], "xception": [1, 2, 3, 4]}
