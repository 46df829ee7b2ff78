"""What holds for every server: its names, mending, several pairs, and turning errors into warnings."""

import pytest

from initializer.layout.weights import companions
from initializer.servers import registry
from tests.layout import samples as s
from tests.layout.examining import examined, in_memory, without
from tests.layout.formats.models import content
from tests.layout.samples import ADAPTER, under

SEVERAL = {"one_of_several": True, "mount_name": "models"}
FURTHER = {"one_of_several": True, "auxiliary": True}
TOKENIZER = {"tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("tritonserver", "triton"),
        ("huggingfaceserver", "huggingface"),
        ("tensorflow-serving", "tfserving"),
        ("vllmserver", "vllm"),
        ("kserve-tritonserver", "triton"),
        ("kserve-mlserver", "mlserver"),
    ],
)
def test_kserves_names_are_accepted(name, ours):
    assert registry.find(name).name == ours
    assert examined(s.TRANSFORMER, name).layout.server == ours


@pytest.mark.parametrize(
    ("server", "files", "expected"),
    [
        ("lgbserver", {"model.txt": s.LIGHTGBM.replace(b"\n", b"\r\n")}, {"model.bst": s.LIGHTGBM}),
        (
            "vllm",
            s.TRANSFORMER | {"config.json": b"\xef\xbb\xbf" + s.TRANSFORMER["config.json"]},
            s.TRANSFORMER,
        ),
        ("triton", {"m\\": b"", "m\\1\\model.onnx": s.ONNX}, {"m/1/model.onnx": s.ONNX}),
        ("sklearnserver", {".\\export\\model.pkl": s.PICKLE}, None),
        ("seldon-sklearn", {".\\export\\model.pkl": s.PICKLE}, {"model.joblib": s.PICKLE}),
        ("seldon-sklearn", {"..\\..\\model.joblib": s.PICKLE}, {"model.joblib": s.PICKLE}),
        ("seldon-sklearn", {"model.joblib": s.PICKLE, ".DS_Store": b"x", "a\\b": b"x"}, None),
        (
            "xgbserver",
            {"model.bst": s.XGBOOST_BINARY, "input_example.json": b"[]"},
            {"model.bst": s.XGBOOST_BINARY, "other-files/input_example.json": b"[]"},
        ),
    ],
)
def test_files_as_people_save_them_are_repaired_only_if_they_do_not_load(server, files, expected):
    result = examined(files, server)
    assert (result.problems, result.files) == ([], expected or files)


def test_a_file_too_large_to_mend_is_named_as_the_cause():
    result = examined({"model.bst": s.LIGHTGBM.replace(b"\n", b"\r\n") + b"\r\n" * 9 * 2**20}, "lgbserver")
    assert result.problems == ["line-endings"]


def test_an_error_in_a_file_that_was_moved_gives_its_name_in_the_source():
    cut = examined({"v1/a b.pkl": s.PICKLE[:-3]}, "seldon-sklearn")
    too_new = examined({"v1/a.pkl": s.dumped(s.fitted_tree())}, "seldon-sklearn", runtime="joblib==1.1")
    for result, name in ((cut, "v1/a b.pkl"), (too_new, "v1/a.pkl")):
        error = result.layout.findings[0]
        assert (error.severity, error.path) == ("error", name)
        assert error.message.startswith(f"{name} ")


def test_a_server_that_will_load_the_scaler_is_warned_about():
    assert examined({"model.skops": s.SKOPS, "scaler.pkl": s.PICKLE}, "sklearnserver").problems == [
        "wrong-model?"
    ]


def test_without_enforcement_the_files_are_arranged_and_errors_are_warnings():
    result = examined({"digits.joblib": s.PICKLE[:-3]}, "mlserver", enforce=False)
    assert (result.problems, list(result.files)) == (["truncated?"], ["model.joblib"])
    files = {"a.pkl": s.PICKLE, "b.pkl": s.PICKLE}
    result = examined(files, "seldon-sklearn", enforce=False)
    assert (result.problems, result.files) == (["ambiguous?"], files)


@pytest.mark.parametrize(
    ("files", "tree", "problems"),
    [
        (without(s.TRANSFORMER, "vocab.txt"), SEVERAL, []),
        (TOKENIZER, FURTHER, []),
        (TOKENIZER, {"one_of_several": True, "mount_name": "tokenizer"}, []),
        (TOKENIZER, SEVERAL, ["no-model"]),
        (under("a", ADAPTER) | under("b", ADAPTER), FURTHER, []),
        (under("a", ADAPTER | {"adapter_model.safetensors": s.LFS_POINTER}), FURTHER, ["lfs-pointer"]),
        (s.TRANSFORMER | under("lora", ADAPTER), SEVERAL | {"pairs": ("", "lora")}, []),
        (
            s.TRANSFORMER | {"lora/adapter_config.json": b"{}"},
            SEVERAL | {"pairs": ("", "lora")},
            ["missing-file"],
        ),
    ],
)
def test_of_several_pairs_only_the_model_directory_is_held_to_the_servers_rules(files, tree, problems):
    result = examined(files, "vllm", tree)
    assert (result.problems, result.files) == (problems, files)


def test_arranging_leaves_another_pairs_files_where_they_were_asked_for():
    files = under("export", s.TRANSFORMER) | under("editor", s.TRANSFORMER)
    result = examined(files, "vllm", SEVERAL | {"pairs": ("", "editor")})
    assert (result.problems, result.files) == ([], s.TRANSFORMER | under("editor", s.TRANSFORMER))


def test_the_companions_of_a_lone_file():
    tree = in_memory({name: content(name) for name in ("net.onnx", "model.onnx")})
    assert [list(companions(name, tree.open)) for name in ("net.onnx", "model.onnx", "never-opened.pkl")] == [
        ["net.onnx.data"],
        [],
        [],
    ]
