"""MLServer's runtime is chosen by its controller or by the model's author, and never by us."""

import json

import pytest

from tests.layout import samples as s
from tests.layout.examining import examined
from tests.layout.samples import dumped, fitted_tree, under

SETTINGS = "model-settings.json"
SKLEARN, MLFLOW = "mlserver_sklearn.SKLearnModel", "mlserver_mlflow.MLflowRuntime"
LOGGED = {"MLmodel": s.MLMODEL, "model.pkl": s.PICKLE}
BY_NAME = b"\x80\x02c__main__\nScaler\nq\x00)\x81."


def settings(**parameters):
    return json.dumps({"implementation": SKLEARN, "parameters": parameters}).encode()


@pytest.mark.parametrize(
    ("files", "runtime", "problems"),
    [
        ({"model.joblib": s.PICKLE}, None, []),
        ({"digits.joblib": s.PICKLE}, "team.Runtime", []),
        ({"model.joblib": s.LFS_POINTER}, "team.Runtime", []),
        (LOGGED, None, []),
        (LOGGED, SKLEARN, []),
        ({"model.cbm": s.CATBOOST}, None, []),
        (s.TRANSFORMER, None, []),
        ({"model.skops": s.SKOPS, "scaler.pkl": s.PICKLE}, None, []),
        ({"model.skops": s.SKOPS, "scaler.pkl": s.PICKLE}, SKLEARN, ["misplaced"]),
        ({"explainer.dill": s.PICKLE}, None, []),
        ({"explainer.dill": s.PICKLE}, SKLEARN, ["no-model"]),
        ({"model.joblib": b"", "other.bst": s.XGBOOST_BINARY}, SKLEARN, ["truncated"]),
        (
            {f"a/{SETTINGS}": settings(uri=".")} | under("a", LOGGED) | under("b", LOGGED),
            None,
            ["missing-setting?"],
        ),
        ({"model.onnx": s.ONNX}, None, []),
        ({"model.onnx": s.ONNX}, "auto", ["unknown-format"]),
        ({"model.bst": s.XGBOOST_BINARY}, "mlserver_lightgbm.lightgbm.LightGBMModel", ["wrong-format"]),
        ({"MLmodel": s.MLMODEL}, MLFLOW, ["missing-file"]),
        ({"model.pkl": BY_NAME}, None, ["needs-training-script"]),
        ({SETTINGS: settings(), "model.pkl": s.PICKLE}, "team.Runtime", []),
        ({SETTINGS: b"[]", "model.pkl": s.PICKLE}, SKLEARN, ["invalid-config?"]),
        (
            {SETTINGS: settings(environment_tarball="env.tar.gz"), "model.pkl": s.PICKLE},
            None,
            ["missing-file"],
        ),
    ],
)
def test_nothing_is_moved_or_written(files, runtime, problems):
    result = examined(files, "mlserver", mlserver_runtime=runtime)
    assert (result.problems, result.files) == (problems, files)


def test_a_name_alone_is_written_and_only_if_the_controller_is_not_known_to_give_it():
    files = {"model.joblib": s.PICKLE}
    assert json.loads(examined(files, "mlserver", model_name="iris").files[SETTINGS]) == {"name": "iris"}
    assert examined(files, "mlserver", model_name="iris", mlserver_runtime=SKLEARN).files == files


def test_invalid_settings_do_not_let_another_model_load_in_place_of_theirs():
    files = {"model.pkl": s.PICKLE, "v2/model.pkl": s.PICKLE}
    cut = examined(files | {SETTINGS: settings(uri="v2")[:-1]}, "mlserver", mlserver_runtime=SKLEARN)
    assert cut.problems == ["truncated"]
    unquoted = examined(
        files | {SETTINGS: settings(uri="v2", version=2)}, "mlserver", mlserver_runtime=SKLEARN
    )
    assert (unquoted.problems, unquoted.layout.path) == ([], "v2/model.pkl")


def test_the_known_runtime_settles_which_file_is_the_model():
    files = {"a.joblib": s.PICKLE, "b.cbm": s.CATBOOST}
    result = examined(files, "mlserver", mlserver_runtime="mlserver_catboost.CatboostModel")
    assert result.files == {"a.joblib": s.PICKLE, "model.cbm": s.CATBOOST}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"uri": "."}),
        ({"uri": ".", "version": 1}, {"uri": ".", "version": "1"}),
        ({"uri": ".\\model.pkl"}, {"uri": "./model.pkl"}),
    ],
)
def test_settings_as_people_write_them_are_repaired(before, after):
    result = examined(under("m", {SETTINGS: settings(**before), "model.pkl": s.PICKLE}), "mlserver")
    assert result.problems == []
    assert json.loads(result.files[f"m/{SETTINGS}"]) == {"implementation": SKLEARN, "parameters": after}


def test_the_servers_libraries_are_compared_only_with_what_they_load():
    files, runtime = {"model.joblib": dumped(fitted_tree())}, "joblib==1.1.0"
    assert examined(files, "mlserver", runtime=runtime).problems == ["runtime-mismatch"]
    assert examined(files | {"environment.tar.gz": b"x"}, "mlserver", runtime=runtime).problems == []
    own = examined(files, "mlserver", runtime=runtime, mlserver_runtime="team.Runtime")
    assert own.problems == ["runtime-mismatch?"]
