"""The five founding incidents, in a cluster whose whole installation is the chart."""

import json

import pytest

from tests.cluster import models, stock
from tests.cluster.node import STORE
from tests.layout.samples import under
from tests.servers import environments
from tests.servers.serving import DIGITS, infer, trained
from tests.servers.test_mlserver import SKLEARN, mlserver
from tests.servers.test_triton import model, triton
from tests.support.command import Exit, manifest, tree

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("auto")]


@pytest.mark.parametrize("replaced", [stock.KFSERVING_INITIALIZER, stock.RCLONE_INITIALIZER])
def test_mlserver_predicts_from_a_misnamed_file(store, node, tmp_path_factory, replaced):
    digits = trained(environments.mlserver() / "bin/python", tmp_path_factory.mktemp("digits"), "sklearn")
    store.put("models", {"digits.joblib": digits["digits.joblib"]})
    pod = stock.seldon(stock.mlserver_node("classifier", "s3://models/digits.joblib"), image=replaced)
    finished = node.initialize(pod)
    assert (finished.summary["server"], finished.summary["warnings"]) == ("mlserver", [])
    with mlserver(finished.folder, node.folder / "log", SKLEARN) as server:
        assert infer(f"{server.url}/v2/models/classifier", json.loads(digits["inputs.json"])) == DIGITS


def test_a_file_from_a_newer_joblib_fails_with_both_versions(store, node):
    store.put("models/iris", {"model.joblib": models.joblib_file()})
    old = node.initialize(stock.kserve(stock.sklearnserver("v0.8.0"), "s3://models/iris"))
    old.result.fails(Exit.BAD_LAYOUT).left_unpublished(old.folder)
    for phrase in ("joblib 1.2 or later", "joblib 1.1.0", "Fix: serve it with"):
        assert phrase in old.termination_message
    new = node.initialize(stock.kserve(stock.sklearnserver("v0.20.0"), "s3://models/iris"))
    assert (new.summary["server"], new.summary["warnings"]) == ("sklearnserver", [])


def test_triton_predicts_from_repositories_named_by_host_and_port(store, node):
    store.put("testbucket", under("googlenet", model(1)))
    store.put("models/more", under("other", model(2)))
    one = node.initialize(stock.kserve(stock.tritonserver(), f"s3://{STORE}/testbucket"))
    assert one.summary["server"] == "triton"
    with triton(one.folder, node.folder / "log") as server:
        assert infer(f"{server.url}/v2/models/googlenet", [[3]]) == [3]

    uris = {"/mnt/models/a": f"s3://{STORE}/testbucket", "/mnt/models/b": f"s3://{STORE}/models/more"}
    result, folder, _ = node.initialize(stock.kserve(stock.tritonserver(*uris), uris))
    result.ok()
    assert [manifest(folder / name)["layout"]["server"] for name in "ab"] == ["triton", "triton"]
    assert tree(folder / "a") == under("googlenet", model(1))
    assert tree(folder / "b") == under("other", model(2))


@pytest.mark.parametrize(
    ("files", "class_name", "phrases"),
    [
        ((), "Net", ("no .py file", "Fix: upload the file")),
        (("cifar10.py", "copy.py"), "Net", ("cifar10.py", "copy.py", "Fix: keep only")),
        (("cifar10.py",), "ResNet", ("defines Net", "needs ResNet", "Fix: define")),
    ],
    ids=["missing", "doubled", "another class"],
)
def test_a_faulty_class_file_fails_with_its_fix(store, node, files, class_name, phrases):
    store.put("models/cifar10", models.pytorch(*files))
    result, folder, message = node.initialize(
        stock.kfserving(stock.pytorchserver(class_name), "s3://models/cifar10/")
    )
    result.fails(Exit.BAD_LAYOUT).left_unpublished(folder)
    for phrase in phrases:
        assert phrase in message


def test_unserved_versions_are_named_and_one_annotation_serves_them(store, node):
    store.put("minio-seldon/models", under("resnet", model(1, 2, 3)) | under("xception", model(1, 2, 3, 4)))

    def pod():
        return stock.seldon(stock.triton_node("multi", "s3://minio-seldon/models"))

    unasked = node.initialize(pod())
    resnet, xception = unasked.summary["warnings"]
    assert "resnet" in resnet and "1, 2" in resnet
    assert "xception" in xception and "1, 2, 3" in xception

    asked = node.initialize(stock.annotated(pod(), version_policy="all"))
    assert asked.summary["warnings"] == []
    with triton(asked.folder, node.folder / "log") as server:
        for name, count in (("resnet", 3), ("xception", 4)):
            urls = [f"{server.url}/v2/models/{name}/versions/{number + 1}" for number in range(count)]
            assert [infer(url, [[10]])[0] for url in urls] == [10, 20, 30, 40][:count]
