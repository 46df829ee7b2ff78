"""Saves a few estimators in several ways, into the folder given. Runs on Python 3.6 and up."""

import os
import pickle
import sys

import joblib
import sklearn
from sklearn.datasets import load_iris
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

os.chdir(sys.argv[1])
features, labels = load_iris(return_X_y=True)
estimators = {
    "linear": LinearRegression(),
    "svc": SVC(gamma="auto"),
    "forest": RandomForestClassifier(n_estimators=2, random_state=0),
    "boosting": GradientBoostingClassifier(n_estimators=2, random_state=0),
    "pipeline": make_pipeline(StandardScaler(), LogisticRegression(solver="lbfgs")),
}
for name, estimator in estimators.items():
    joblib.dump(estimator.fit(features, labels), name + ".joblib")
joblib.dump(estimators["linear"], "linear-zlib.joblib", compress=3)
for protocol in (2, pickle.HIGHEST_PROTOCOL):
    with open("linear-" + str(protocol) + ".pkl", "wb") as file:
        pickle.dump(estimators["linear"], file, protocol)
if sklearn.__version__.startswith("0.20."):
    from sklearn.externals import joblib as bundled

    bundled.dump(estimators["linear"], "linear-bundled.joblib")
