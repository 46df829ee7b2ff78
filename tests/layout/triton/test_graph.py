"""What a server will ask of a graph: Triton's platform, types, shapes and batching, and a SavedModel's tags.

The build of Triton on PyPI has no ONNX backend, so the outcomes for graphs follow that backend's source.
"""

import pytest

from tests.layout import samples as s
from tests.layout.building import FLOAT, INT64, as_json, field, graph, value_info
from tests.layout.examining import examined
from tests.layout.samples import under

X, Y = value_info("x", FLOAT, "batch", 4), value_info("y", FLOAT, "batch", 2)
MASK = value_info("mask", INT64, "batch", "length")
DYNAMIC, FIXED = graph([X], [Y]), graph([value_info("x", FLOAT, 1, 4)], [value_info("y", FLOAT, 1, 2)])
ZIPMAP = graph([X], [Y, field(1, b"probabilities") + field(2, field(4, b""))])


def config(x="dims: 4", y="dims: 2", batch=8, kind="FP32"):
    return (
        f'max_batch_size: {batch} input {{ name: "x" data_type: TYPE_{kind} {x} }} '
        f'output {{ name: "y" data_type: TYPE_FP32 {y} }}'
    )


def repository(text, model=DYNAMIC):
    return {"m/config.pbtxt": text.encode(), "m/1/model.onnx": model}


@pytest.mark.parametrize(
    ("text", "model"),
    [
        (config(), DYNAMIC),
        (config("dims: [ 3, 4 ]", "dims: [ -1, 2 ]", batch=0), DYNAMIC),
        (config("dims: [ 1, 4 ]", "dims: [ 1, 2 ]", batch=0), FIXED),
        (config("dims: [ 2, 2 ] reshape { shape: 4 }"), DYNAMIC),
        (config("dims: 1 reshape { shape: [] }"), graph([value_info("x", FLOAT, "batch")], [Y])),
        (config("dims: -1 allow_ragged_batch: true"), graph([value_info("x", FLOAT, "all")], [Y])),
        (config(), graph([value_info("x", FLOAT)], [value_info("y", FLOAT)])),
        (config(), graph([X], [value_info("y", FLOAT, "batch", "inferred"), MASK])),
        (config(), graph([X, value_info("weights", FLOAT, 4, 2)], [Y], defaults=("weights",))),
        (config() + " sequence_batching {}", graph([X, MASK], [Y])),
        ('input { name: "x" data_type: TYPE_FP32 dims: 4 }', DYNAMIC),
        ("max_batch_size: 8", DYNAMIC),
        ('platform: "onnxruntime_onnx" backend: "onnxruntime"', FIXED),
    ],
)
def test_a_config_that_fits_its_graph_passes(text, model):
    assert examined(repository(text, model), "triton").problems == []


@pytest.mark.parametrize(
    ("text", "model", "phrase"),
    [
        (config(kind="INT64"), DYNAMIC, "x is TYPE_INT64, and the graph's is FP32"),
        (config("dims: 5"), DYNAMIC, "write dims: [4]"),
        (config("dims: -1"), DYNAMIC, "write dims: [4]"),
        (config("dims: [ -1, 4 ]"), DYNAMIC, "write dims: [4]"),
        (config(y="dims: 3"), DYNAMIC, "write dims: [2]"),
        (config(batch=0), DYNAMIC, "write dims: [-1, 4]"),
        (config(), FIXED, "has the fixed shape [1, 4]"),
        ("max_batch_size: 8", FIXED, "has the fixed shape [1, 4]"),
        (config(), graph([X, MASK], [Y]), "also needs the input mask"),
        ("", ZIPMAP, "probabilities is a sequence or a map"),
        ('platform: "onnxruntime"', DYNAMIC, 'it needs backend: "onnxruntime"'),
        ('platform: "onnx"', DYNAMIC, 'there is no platform "onnx"'),
        ('platform: "tensorrt_plan" backend: "onnxruntime"', DYNAMIC, 'needs platform: "onnxruntime_onnx"'),
    ],
)
def test_one_that_does_not_is_refused(text, model, phrase):
    result = examined(repository(text, model), "triton")
    assert result.codes("error")
    assert phrase in result.text


def test_python_is_a_backend_and_no_platform():
    files = {"m/1/model.py": b"class TritonPythonModel: ..."}
    for text, problems in (
        (b'platform: "python"', ["invalid-config"]),
        (b'platform: "python" backend: "python"', []),
        (b'platform: "python" default_model_filename: "model.py"', []),
    ):
        assert examined(files | {"m/config.pbtxt": text}, "triton").problems == problems


def tagged(*graphs):
    infos = (b"".join(field(4, tag.encode()) for tag in tags) for tags in graphs)
    return {"saved_model.pb": field(1, 1) + b"".join(field(2, field(1, info)) for info in infos)}


@pytest.mark.parametrize(
    ("files", "problems"),
    [
        (s.SAVED_MODEL, []),
        (tagged(["train"], ["serve"]), []),
        (tagged(["serve", "gpu"]), ["no-serve-tag?"]),
        (tagged(["train"]), ["no-serve-tag"]),
        (tagged([]), ["no-serve-tag"]),
    ],
)
def test_a_saved_model_needs_the_serve_tag(files, problems):
    assert examined(under("1", files), "tfserving").problems == problems
    model = under("m/1/model.savedmodel", files)
    assert examined(model, "triton").problems == problems
    chosen = b'parameters { key: "TF_GRAPH_TAG" value { string_value: "train" } }'
    assert examined(model | {"m/config.pbtxt": chosen}, "triton").problems == []


@pytest.mark.parametrize(
    ("path", "problems"),
    [
        ("/mnt/models/m/1/llm", []),
        ("/mnt/models/m/1/old", ["missing-file"]),
        ("/data/llm", []),
        ("org/llm", []),
    ],
)
def test_a_path_that_a_config_names_must_exist_if_it_is_in_the_destination(path, problems):
    vllm = {
        "m/config.pbtxt": b'backend: "vllm"',
        "m/1/model.json": as_json({"model": path}),
        "m/1/llm/a": b"a",
    }
    assert examined(vllm, "triton").problems == problems
    assert examined(vllm, "triton", {"mount_name": "repository"}).problems == []
    listing = f'model_config_list {{\n# base_path: "/mnt/models/gone"\nconfig {{ base_path: "{path}" }} }}'
    assert (
        examined(
            under("m/1/llm/1", s.SAVED_MODEL) | {"models.config": listing.encode()}, "tfserving"
        ).problems
        == problems
    )
