"""With no setting, a model is described and nothing is moved."""

import pytest

from tests.layout import samples as s
from tests.layout.samples import deliver, under
from tests.support.samples import noise

SKLEARN = ["mlserver", "seldon-sklearn", "sklearnserver"]


@pytest.mark.parametrize(
    ("files", "format", "path", "servers"),
    [
        ({"model.joblib": s.PICKLE, "README.md": b"#"}, "joblib", "model.joblib", SKLEARN),
        ({"model.pkl": s.PICKLE}, "pickle", "model.pkl", ["mlserver", "sklearnserver"]),
        (
            {"model.json": s.XGBOOST_JSON},
            "xgboost",
            "model.json",
            ["mlserver", "seldon-xgboost", "xgbserver"],
        ),
        ({"model.bst": s.LIGHTGBM}, "lightgbm", "model.bst", ["mlserver", "lgbserver"]),
        ({"m/1/model.onnx": s.ONNX}, "triton", ".", ["triton"]),
        (under("m/1/model.savedmodel", s.SAVED_MODEL), "triton", ".", ["triton"]),
        (under("0007", s.SAVED_MODEL), "savedmodel", ".", ["tfserving"]),
        ({"MLmodel": s.MLMODEL, "model.pkl": s.PICKLE}, "mlflow", ".", ["mlflow", "mlserver"]),
        (
            s.TRANSFORMER | {"triton/config.pbtxt": b"", "onnx/model.onnx": s.ONNX},
            "huggingface",
            ".",
            ["huggingface", "transformers", "vllm"],
        ),
        ({"model_index.json": b"{}"} | under("unet", s.TRANSFORMER), "diffusers", ".", []),
        ({"q4.gguf": s.GGUF}, "gguf", "q4.gguf", ["llamacpp"]),
        ({"weights": noise(999)}, "unknown", "weights", []),
        ({"model.joblib": noise(999), "b/c": b""}, "unknown", ".", []),
    ],
)
def test_a_sound_or_unknown_model_is_described_without_a_warning(tmp_path, files, format, path, servers):
    delivery = deliver(tmp_path, files)
    assert delivery.files == files
    layout = delivery.layout
    assert (layout["format"], layout["path"], layout["servers"]) == (format, path, servers)
    assert layout["kind"] == ("tree" if path == "." else "file")
    assert (delivery.codes(), layout["changes"]) == ([], [])


@pytest.mark.parametrize(
    ("files", "phrases"),
    [
        ({"digits.joblib": s.PICKLE}, ["for mlserver", "no model.joblib", "found digits.joblib", "--server"]),
        ({"model": s.PICKLE}, ["sklearnserver would refuse it too", "found model"]),
        (s.SAVED_MODEL, ["such as 1/"]),
        ({"config.pbtxt": b"", "1/model.onnx": s.ONNX}, ["one level up"]),
        ({"model.pt": s.STATE_DICT}, ["no .py file"]),
        ({"model.pt": s.STATE_DICT, "net.py": s.NET, "._net.py": s.APPLE_DOUBLE}, ["._net.py, net.py"]),
        (under("bert", s.TRANSFORMER), ["found bert/config.json"]),
    ],
)
def test_a_sound_model_that_some_server_would_refuse_gets_one_note_with_its_fix(tmp_path, files, phrases):
    delivery = deliver(tmp_path, files)
    assert (delivery.files, delivery.codes()) == (files, [])
    assert sum(bool(finding["fix"]) for finding in delivery.layout["findings"]) == 1
    delivery.result.says(*phrases)


@pytest.mark.parametrize(
    ("files", "phrases"),
    [
        (
            {"a/config.pbtxt": b"", "b/config.pbtxt": b""},
            ["model a has no version", "model b has no version"],
        ),
        ({f"{n}/model.bst": s.LIGHTGBM for n in (1, 2, 3)}, ["1, 2, 3 as separate models"]),
        ({"m/1/model.onnx": s.ONNX, "__MACOSX/m/._1": s.APPLE_DOUBLE}, ["__MACOSX/ has no config.pbtxt"]),
        ({"model.pt": s.STATE_DICT, ".net.py": s.NET}, [".net.py cannot be imported", "Empty module name"]),
        ({"m\\1\\model.onnx": s.ONNX}, ["backslashes in their names"]),
    ],
)
def test_what_no_server_takes_as_it_lies_is_a_warning_and_stays_as_it_is(tmp_path, files, phrases):
    delivery = deliver(tmp_path, files)
    assert delivery.files == files
    assert delivery.codes()
    delivery.result.says(*phrases)


def test_a_bare_booster_names_the_setting_that_mlserver_needs(tmp_path):
    files = {"model.bst": s.XGBOOST_BINARY}
    assert deliver(tmp_path, files, dest="unnamed").layout["findings"] == []
    findings = deliver(tmp_path, files, "--server", "mlserver").layout["findings"]
    assert [finding["code"] for finding in findings] == ["missing-setting"]
    assert "MLSERVER_MODEL_IMPLEMENTATION=mlserver_xgboost.XGBoostModel" in findings[0]["message"]
