"""KServe's predictiveserver, whose loader depends on an argument."""

import pytest

from initializer.core.manifest import Discovered, DiscoveredSetting
from tests.layout import samples as s
from tests.layout.examining import examined
from tests.layout.samples import under

FOUND = DiscoveredSetting(name="server", value="predictiveserver", evidence="the image")
IN_A_POD = {"discovered": Discovered(read_from="variables", image="i", role="predictor", settings=(FOUND,))}
AS_THEY_ARE = [
    ({"a.pkl": s.PICKLE, "metrics.json": b"{}"}, []),
    ({"a.json": s.XGBOOST_JSON}, []),
    ({"model.bst": s.LIGHTGBM}, []),
    ({"model.bst": s.XGBOOST_BINARY, "a.pkl": s.PICKLE, "b.pkl": s.PICKLE}, []),
    ({"model.ubj": s.XGBOOST_BINARY[:-9], "scaler.pkl": s.PICKLE}, ["wrong-model?", "truncated?"]),
    ({"model.ubj": s.XGBOOST_BINARY[:-9]}, ["truncated"]),
    ({"a.pkl": s.PICKLE, "b.pkl": s.PICKLE}, ["ambiguous"]),
    ({"model.onnx": s.ONNX}, ["no-model"]),
]
ARRANGED = [
    ({"model.txt": s.LIGHTGBM}, {"model.bst": s.LIGHTGBM}),
    ({"a/b/model.json": s.XGBOOST_JSON}, {"model.json": s.XGBOOST_JSON}),
    ({"export/weights": s.PICKLE}, {"model.joblib": s.PICKLE}),
]


@pytest.mark.parametrize(("files", "problems"), AS_THEY_ARE)
def test_only_what_stops_every_framework_is_refused(files, problems):
    result = examined(files, "predictiveserver")
    assert (result.problems, result.files) == (problems, files)


@pytest.mark.parametrize(("files", "published"), ARRANGED)
def test_a_model_is_arranged_for_its_own_framework(files, published):
    result = examined(files, "predictiveserver")
    assert (result.problems, result.files) == ([], published)


def test_a_pickle_beside_a_booster_is_not_held_to_the_servers_libraries():
    files, runtime = {"scaler.joblib": s.dumped(s.fitted_tree())}, "scikit-learn==1.0.1,joblib==1.1.0"
    assert "runtime-mismatch" in examined(files, "predictiveserver", runtime=runtime).problems
    files["model.json"] = s.XGBOOST_JSON
    assert examined(files, "predictiveserver", runtime=runtime).codes("error") == []


def test_a_pod_that_serves_a_model_under_its_directorys_name_goes_on_doing_so():
    model = {"model.pkl": s.PICKLE}
    result = examined(under("v2", model), "predictiveserver", IN_A_POD, model_name="iris")
    assert (result.problems, result.files) == (["misplaced?"], under("v2", model))
    assert "point the URI at v2/" in result.text
    assert examined(model, "predictiveserver", IN_A_POD, model_name="iris").problems == []
    assert examined(under("v2", model), "predictiveserver", model_name="iris").files == model
