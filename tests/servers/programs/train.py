"""Trains a digit classifier of each kind given, into the current folder. Runs on Python 3.7 and up."""

import json
import sys

from sklearn.datasets import load_digits
from sklearn.svm import SVC

features, labels = load_digits(return_X_y=True)
with open("inputs.json", "w") as file:
    json.dump(features[[0, 7]].tolist(), file)

if "sklearn" in sys.argv:
    import joblib

    joblib.dump(SVC().fit(features, labels), "digits.joblib")
if "xgboost" in sys.argv:
    import xgboost

    options = {"objective": "multi:softmax", "num_class": 10, "nthread": 1}
    booster = xgboost.train(options, xgboost.DMatrix(features, labels), 5)
    booster.save_model("digits.json")
    booster.save_model("digits.deprecated")
    xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(features, labels).save_model("classifier.ubj")
if "lightgbm" in sys.argv:
    import lightgbm

    options = {"objective": "multiclass", "num_class": 10, "num_threads": 1, "verbose": -1}
    lightgbm.train(options, lightgbm.Dataset(features, labels), 10).save_model("digits.txt")
if "mlflow" in sys.argv:
    import mlflow.sklearn

    mlflow.sklearn.save_model(SVC().fit(features, labels), "artifacts/model", pip_requirements=["joblib"])
