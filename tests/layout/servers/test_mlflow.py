"""The paths in an MLmodel file, in the flavors that tests/mutation has no real loader for too."""

import pytest
import yaml

from tests.layout import samples as s
from tests.layout.examining import examined, without
from tests.layout.formats.models import content
from tests.layout.samples import under

# By flavor: what its python_function says, what its own section says, and the files that those name.
FLAVORS = {
    "sklearn": ({"model_path": "model.skops"}, {}, {"model.skops": s.SKOPS}),
    "xgboost": ({"data": "model.xgb"}, {}, {"model.xgb": s.XGBOOST_BINARY}),
    "lightgbm": ({"data": "model.lgb"}, {}, {"model.lgb": s.LIGHTGBM}),
    "catboost": ({"data": "model.cb"}, {}, {"model.cb": s.CATBOOST}),
    "prophet": ({"data": "model.pr"}, {}, {"model.pr": b'{"growth": "linear"}'}),
    "onnx": ({"data": "net.onnx"}, {}, {name: content(name) for name in ("net.onnx", "net.onnx.data")}),
    "pytorch": (
        {"data": "data"},
        {},
        {"data/model.pth": s.STATE_DICT, "data/pickle_module_info.txt": b"pickle"},
    ),
    "keras": ({}, {"data": "data"}, {"data/model.keras": content("model.keras")}),
    "tensorflow": ({}, {"saved_model_dir": "tf2model"}, under("tf2model", s.SAVED_MODEL)),
    "sentence_transformers": ({"data": "st"}, {}, under("st", without(s.TRANSFORMER, "config.json"))),
    "transformers": (
        {},
        {"model_binary": "model", "components": ["tokenizer"]},
        under("model", without(s.TRANSFORMER, "vocab.txt")) | {"components/tokenizer/tokenizer.json": b"{}"},
    ),
    "pyfunc.model": (
        {"python_model": "python_model.pkl", "artifacts": {"a": {"path": "artifacts/a.pkl"}}},
        {},
        {"python_model.pkl": s.PICKLE, "artifacts/a.pkl": s.PICKLE},
    ),
    "langchain": ({"model_code_path": "/home/a/chain.py"}, {}, {"chain.py": b"set_model(chain)"}),
}


def described(flavor, function, own=None):
    flavors = {"python_function": {"loader_module": f"mlflow.{flavor}", **function}, flavor: own or {}}
    return {"MLmodel": yaml.safe_dump({"flavors": flavors}).encode()}


@pytest.mark.parametrize("flavor", FLAVORS)
def test_each_file_that_a_flavor_names_is_needed_and_checked(flavor):
    function, own, files = FLAVORS[flavor]
    fixed = described(flavor, function, own)
    if flavor == "sentence_transformers":
        fixed["st/config.json"] = s.TRANSFORMER["config.json"]
    assert examined(fixed | files | {"unused.pkl": s.LFS_POINTER}, "mlflow").problems == []
    for path in files:
        assert examined(fixed | without(files, path), "mlflow").codes("error"), path
        assert examined(fixed | files | {path: s.LFS_POINTER}, "mlflow").problems == ["lfs-pointer"], path


def test_the_path_of_a_paddle_model_is_only_a_stem():
    assert (
        examined(described("paddle", {"model_path": "model"}) | {"model.pdmodel": b"x"}, "mlflow").problems
        == []
    )


@pytest.mark.parametrize("path", [b"artifacts\\a.pkl", b'"artifacts\\\\a.pkl"'])
@pytest.mark.parametrize("server", ["mlflow", "mlserver"])
def test_a_model_that_was_logged_on_windows_is_repaired(server, path):
    function, _, files = FLAVORS["pyfunc.model"]
    sound = described("pyfunc.model", function)["MLmodel"]
    written = sound.replace(b"artifacts/a.pkl", path).replace(b"\n", b"\r\n").decode().encode("utf-16")
    result = examined(files | {"MLmodel": written, "requirements.txt": "numpy\r\n".encode("utf-16")}, server)
    assert result.problems == []
    assert yaml.safe_load(result.files["MLmodel"].decode()) == yaml.safe_load(sound)
    assert result.files["requirements.txt"] == b"numpy\r\n"
    assert "UTF-16" in examined(files | {"MLmodel": written}).text
