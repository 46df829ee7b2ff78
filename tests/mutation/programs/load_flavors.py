"""mlflow.pyfunc.load_model, and MLServer's CatBoost runtime."""

import asyncio
import importlib
import os
import site

import numpy
from mlserver.cli.serve import load_settings

ROWS = numpy.array([[0.1, 0.2, 0.3, 0.4], [0.9, 0.8, 0.7, 0.6]])

for library in ("catboost", "lightgbm", "xgboost", "skops.io", "statsmodels.api", "onnx", "mlflow.sklearn"):
    importlib.import_module(library)
pyfunc = importlib.import_module("mlflow.pyfunc")


def warm(directory, libraries=None):
    if libraries:
        site.addsitedir(libraries)
        importlib.import_module("torch")


def mlflow(directory, libraries=None):
    answer = pyfunc.load_model(directory).predict(ROWS)
    return numpy.ravel(answer["y"] if isinstance(answer, dict) else answer).tolist()[:8]


def catboost_runtime(directory):
    os.environ.update(
        MLSERVER_MODEL_IMPLEMENTATION="mlserver_catboost.CatboostModel", MLSERVER_MODEL_URI=directory
    )
    (settings,) = asyncio.run(load_settings(directory))[1]
    model = settings.implementation(settings)
    asyncio.run(model.load())
    return model._model.predict_proba(ROWS).tolist()
