"""OpenVINO Model Server's rules."""

import pytest

from initializer.core.settings import Settings
from initializer.servers.fitting import unneeded
from tests.layout import samples as s
from tests.layout.examining import examined, in_memory, without
from tests.layout.formats.models import content
from tests.layout.samples import under

IR = {name: content(name) for name in ("model.xml", "model.bin")}
ONNX = {"net.onnx": s.ONNX}
SERVED = [
    (under("1", IR), []),
    (under("7", ONNX) | under("0", IR) | {"README.md": b"", "latest/a.onnx": b""}, []),
    (under("1", s.SAVED_MODEL), []),
    ({"1/lite.tflite": content("model.tflite")}, []),
    (under("1", without(IR, "model.bin") | ONNX), []),
    (under("1", IR | {"net.onnx": s.LFS_POINTER}), []),
    (under("1", IR) | under("2", ONNX), ["unserved-versions?"]),
    (under("1", IR) | {"2/net.onnx": s.ONNX[:-9]}, ["truncated?", "unserved-versions?"]),
    (under("1", ONNX | {"other.onnx": s.ONNX}), ["ambiguous?"]),
]
ARRANGED = [
    (under("0", IR), under("1", IR)),
    (IR, under("1", IR)),
    (under("export", ONNX), under("1", ONNX)),
    (under("resnet/3", s.SAVED_MODEL), under("3", s.SAVED_MODEL)),
]
REFUSED = [
    (under("1", without(IR, "model.bin")), ["no-model"]),
    (under("1", IR | {"model.bin": b"x"}), ["truncated"]),
    (under("1", {"model.xml": IR["model.xml"], "weights.bin": IR["model.bin"]}), ["missing-file"]),
    (under("1", {"net.onnx": s.LFS_POINTER}), ["lfs-pointer"]),
    (under("a/1", IR) | under("b/1", IR), ["ambiguous"]),
]


@pytest.mark.parametrize(("files", "problems"), [*SERVED, *REFUSED])
def test_the_highest_version_that_loads_is_served(files, problems):
    result = examined(files, "ovms")
    assert (result.problems, result.files) == (problems, files)


@pytest.mark.parametrize(("files", "published"), ARRANGED)
def test_a_model_moves_into_a_version_from_1_up(files, published):
    result = examined(files, "ovms")
    assert (result.problems, result.files) == ([], published)


@pytest.mark.parametrize(
    "files",
    [
        {"graph.pbtxt": b"node {}"} | under("detector", IR),
        {"1/graph.pbtxt": b"node {}"},
        {"config.json": b"{}", "openvino_model.xml": IR["model.xml"], "openvino_model.bin": IR["model.bin"]},
        {"model_index.json": b"{}"} | under("unet", IR),
        {"chat.gguf": s.GGUF},
    ],
)
def test_a_pipeline_is_left_as_it_is(files):
    result = examined(files, "ovms")
    assert (result.problems, result.files) == ([], files)


def test_nothing_is_moved_or_refused_beside_a_version_that_was_not_fetched():
    result = examined(under("0", IR), "ovms", {"foreign": ["1/"]})
    assert (result.problems, result.files) == (["misplaced?"], under("0", IR))


def test_the_version_that_the_server_falls_back_on_is_named():
    files = under("1", ONNX) | under("2", ONNX) | {"3/net.onnx": s.ONNX[:-9]}
    (model,) = examined(files, "ovms").layout.models
    assert (model.versions_present, model.versions_served) == ((1, 2, 3), (2,))


def test_one_graph_left_in_a_version_ends_the_warning():
    files = under("1", ONNX | {"other.onnx": s.ONNX})
    assert "remove all but the model" in examined(files, "ovms").text
    assert examined(without(files, "1/other.onnx"), "ovms").layout.findings == ()


def test_only_needed_skips_the_versions_that_are_not_served():
    files = under("9", IR) | under("10", IR)
    assert unneeded(in_memory(files), Settings(server="ovms")) == under("9", IR).keys()
