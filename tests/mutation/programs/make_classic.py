"""Saves small scikit-learn, XGBoost and LightGBM models under new/, and others like them under old/."""

import json
from pathlib import Path

import joblib
import lightgbm
import numpy
import xgboost
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SUBCLASS = """\
from mlserver_sklearn import SKLearnModel


class Doubling(SKLearnModel):
    async def predict(self, payload):
        response = await super().predict(payload)
        response.outputs[0].data = [2 * value for value in response.outputs[0].data]
        return response
"""

for seed, age in enumerate(("new", "old")):

    def path(name, age=age):
        Path(age, name).parent.mkdir(parents=True, exist_ok=True)
        return Path(age, name)

    rows = numpy.random.default_rng(seed).random((200, 4))
    values = rows.sum(axis=1)
    forest = make_pipeline(StandardScaler(), RandomForestRegressor(3, max_depth=3, random_state=0)).fit(
        rows, values
    )
    booster = xgboost.XGBRegressor(n_estimators=3, max_depth=2).fit(rows, values)
    trees = lightgbm.train({"verbose": -1, "num_leaves": 4}, lightgbm.Dataset(rows, values), 3)
    for name in ("joblib", "subclass", "repository/forest"):
        joblib.dump(forest, path(f"{name}/model.joblib"))
    joblib.dump(forest, path("compressed/model.joblib"), compress=3)
    joblib.dump(forest, path("settings/forest.pkl"))
    for name in ("xgboost-json/model.json", "xgboost-ubj/model.ubj", "repository/booster/model.json"):
        booster.save_model(path(name))
    trees.save_model(path("lightgbm/model.bst"))
    path("subclass/team.py").write_text(SUBCLASS)
    for folder, name, runtime, uri in (
        ("settings", "m", "mlserver_sklearn.SKLearnModel", "./forest.pkl"),
        ("repository/forest", "forest", "mlserver_sklearn.SKLearnModel", "."),
        ("repository/booster", "booster", "mlserver_xgboost.XGBoostModel", "./model.json"),
    ):
        settings = {"name": name, "implementation": runtime, "parameters": {"uri": uri, "version": "1"}}
        path(f"{folder}/model-settings.json").write_text(json.dumps(settings, indent=2))
