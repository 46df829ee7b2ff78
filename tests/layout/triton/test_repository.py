"""The files, versions and steps that a Triton repository needs."""

import pytest

from initializer.core.settings import Settings
from tests.layout import samples as s
from tests.layout.formats.models import content, examined
from tests.layout.samples import under

TRITON = Settings(server="triton")
PROGRAM = b"class TritonPythonModel:\n    pass\n"
PYTHON = {"config.pbtxt": b'backend: "python"', "1/model.py": PROGRAM}
EXTERNAL = {"model.onnx": content("net.onnx"), "net.onnx.data": content("net.onnx.data")}
OPENVINO = {name: content(name) for name in ("model.xml", "model.bin")}
FIL = b'backend: "fil" parameters { key: "model_type" value { string_value: "lightgbm" } }'
LABELS = b'backend: "python" output { name: "y" label_filename: "labels.txt" }'
ENVIRONMENT = b' parameters { key: "EXECUTION_ENV_PATH" value { string_value: "%b" } }'


def tensors(x="TYPE_FP32 dims: 4", batch=0):
    return (
        f'max_batch_size: {batch} input {{ name: "x" data_type: {x} }} output {{ name: "y" data_type: {x} }}'
    )


def member(backend="identity", **options):
    return {"m/config.pbtxt": f'backend: "{backend}" {tensors(**options)}'.encode(), "m/1/model.py": PROGRAM}


def ensemble(name, *steps, **options):
    """A step is (model, its input, the tensor that it reads, the tensor that it writes)."""
    step = 'step {{ model_name: "{}" input_map {{ key: "{}" value: "{}" }} '
    step += 'output_map {{ key: "y" value: "{}" }} }}'
    scheduling = " ".join(step.format(*fields) for fields in steps)
    text = f'platform: "ensemble" {tensors(**options)} ensemble_scheduling {{ {scheduling} }}'
    return {f"{name}/config.pbtxt": text.encode(), f"{name}/1/.keep": b""}


CALL_M = ("m", "x", "x", "y")


@pytest.mark.parametrize(
    "files",
    [
        under("bert/1/model.onnx", EXTERNAL),
        under("m/1", EXTERNAL) | {"m/config.pbtxt": b'input { name: "x" dims: [ 1, 4 ] }'},
        under("m/1", OPENVINO),
        {"m/config.pbtxt": FIL, "m/1/model.txt": s.LIGHTGBM.replace(b"\n", b"\r\n")},
        {"m/config.pbtxt": b"", "m/1/model.py": b"from shared import *"},
        under("m", PYTHON | {"config.pbtxt": LABELS, "labels.txt": b""}),
        under("m", PYTHON | {"config.pbtxt": PYTHON["config.pbtxt"] + ENVIRONMENT % b"/opt/env.tar.gz"}),
        {"m/config.pbtxt": b'backend: "pytorch"', "m/1/model.py": b"#", "m/1/model.pt": s.STATE_DICT},
        {"m/config.pbtxt": b'model_repository_agents { agents { name: "decrypt" } }', "m/1/model.onnx": b"?"},
        member() | ensemble("e", ("m", "x", "x", "between"), ("m", "x", "between", "y")),
        member(batch=8) | ensemble("e", CALL_M, x="TYPE_FP32 dims: [ -1, 4 ]"),
    ],
)
def test_a_repository_that_loads_is_left_alone_in_silence(files):
    result = examined(files, Settings(server="triton", model_name="discovered"))
    assert (result.files, result.findings) == (files, ())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"m/config.pbtxt": FIL, "m/1/churn.txt": s.LIGHTGBM, "m/1/notes.txt": b"#"},
            {"m/config.pbtxt", "m/1/model.txt", "m/1/notes.txt"},
        ),
        ({"m/config.pbtxt": FIL, "m/churn.txt": s.LIGHTGBM}, {"m/config.pbtxt", "m/1/model.txt"}),
        (
            under("m", EXTERNAL | {"config.pbtxt": b'backend: "onnxruntime"'}),
            {"m/config.pbtxt", "m/1/model.onnx", "m/1/net.onnx.data"},
        ),
    ],
)
def test_a_model_file_is_put_where_its_backend_looks(files, expected):
    result = examined(files, TRITON)
    assert (set(result.files), result.errors) == (expected, "")


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (
            {"m/config.pbtxt": b'input { name: "INPUT0" }', "m/1/model.onnx": s.ONNX},
            "has the input INPUT0, and the graph has only x",
        ),
        ({"m/1/model.onnx": s.ONNX[:900]}, "truncated: m/1/model.onnx"),
        ({"m/1/model.onnx": EXTERNAL["model.onnx"]}, "missing: m/1/net.onnx.data"),
        ({"m/config.pbtxt": b"", "m/1/model.onnx/a.data": b"w"}, "m/1/model.onnx/ has no model.onnx"),
        ({"m/1/model.xml": OPENVINO["model.xml"]}, "missing: m/1/model.bin"),
        (
            {"m/1/model.savedmodel/saved_model.pb": s.SAVED_MODEL["saved_model.pb"]},
            "variables/variables.index",
        ),
        (
            {"m/config.pbtxt": FIL, "m/1/a.txt": s.LIGHTGBM, "m/1/b.txt": s.LIGHTGBM},
            "no model.txt for the fil",
        ),
        (
            {"m/config.pbtxt": b'backend: "vllm"', "m/1/model.json": b'{"model": '},
            "truncated: m/1/model.json",
        ),
        ({"m/1/model.py": b"class Model:\n    pass\n"}, "TritonPythonModel"),
        ({"m/1/model.py": PROGRAM + b"def f(a,\n"}, "not valid Python at line 3"),
        (ensemble("a", ("b", "x", "x", "y")) | ensemble("b", ("a", "x", "x", "y")), "in a circle: a, b, a"),
        (ensemble("a", ("a", "x", "x", "y")), "in a circle: a, a"),
        (member() | ensemble("e", ("m", "x", "x", "other")), "y cannot be computed"),
        (member() | ensemble("e", CALL_M, ("m", "x", "x", "spare")), "spare is never used"),
        (member() | ensemble("e", CALL_M, CALL_M), "written by more than one step"),
        (member() | ensemble("e", ("m", "input", "x", "y")), "gives m nothing for its input x"),
        (member(x="TYPE_INT32 dims: 4") | ensemble("e", CALL_M), "as TYPE_INT32 [4] in m"),
        (member(x="TYPE_FP32 dims: 5") | ensemble("e", CALL_M), "as TYPE_FP32 [5] in m"),
        (member(batch=2) | ensemble("e", CALL_M, batch=4), "batches of 4, and m only of 2"),
    ],
)
def test_what_triton_could_not_load_is_refused(files, phrase):
    assert phrase in examined(files, TRITON).errors


def test_syntax_that_only_a_newer_python_may_know_is_a_warning():
    result = examined({"m/1/model.py": b"newer statement\n" + PROGRAM}, TRITON)
    assert (result.errors, result.codes("warning")) == ("", ["syntax-error"])


def test_labels_that_are_a_pointer_load_and_are_a_warning():
    result = examined(under("m", PYTHON | {"config.pbtxt": LABELS, "labels.txt": s.LFS_POINTER}), TRITON)
    assert (result.errors, result.codes("warning")) == ("", ["lfs-pointer"])


def test_a_step_whose_model_may_be_in_another_repository_is_a_warning():
    assert examined(ensemble("e", CALL_M), TRITON).codes("warning") == ["missing-step"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [(PYTHON | {"config.pbtxt": b'name: "a"'}, None), ({"net.onnx": s.ONNX}, {"1/model.onnx": s.ONNX})],
)
def test_a_mount_inside_the_repository_is_one_models_directory(files, expected):
    result = examined(files, TRITON, one_of_several=True, mount_name="a")
    assert (result.files, result.findings) == (expected or files, ())


def test_a_mount_must_have_its_models_name():
    result = examined(PYTHON | {"config.pbtxt": b'name: "b"'}, TRITON, one_of_several=True, mount_name="a")
    assert "names the model b, and its directory is a" in result.errors


VERSIONS = {f"m/{number}/model.onnx": s.ONNX for number in (1, 2, 3)}


@pytest.mark.parametrize(
    ("more", "policy", "skipped"),
    [
        ({}, None, [1, 2]),
        ({"m/1/model.onnx": s.LFS_POINTER}, None, [1, 2]),
        ({"m/config.pbtxt": b"version_policy { specific { versions: 2 } }"}, None, [1, 3]),
        ({}, "latest:2", [1]),
        ({}, "all", []),
        ({"m/config.pbtxt": b'parameters { key: "a" value { string_value: "/mnt/models/m/1" } }'}, None, [2]),
        ({"m/config.pbtxt": b'output { name: "y" label_filename: "1/a" }', "m/1/a": b"cat"}, None, [2]),
        ({"m/configs/every.pbtxt": b"version_policy { all {} }"}, None, []),
    ],
)
def test_only_the_versions_that_cannot_be_served_are_unneeded(more, policy, skipped):
    result = examined(VERSIONS | more, Settings(server="triton", version_policy=policy))
    assert (result.errors, result.unneeded) == ("", {f"m/{number}/model.onnx" for number in skipped})
