"""MLServer's own repository and runtimes, and the libraries behind KServe's and Seldon's small servers."""

import asyncio
import os

import joblib
import lightgbm
import mlserver_sklearn  # noqa: F401
import numpy
import sklearn.ensemble
import sklearn.pipeline  # noqa: F401
import xgboost
from mlserver.cli.serve import load_settings
from mlserver.codecs import NumpyRequestCodec

ROWS = numpy.array([[0.1, 0.2, 0.3, 0.4], [0.9, 0.8, 0.7, 0.6]])


def mlserver(directory, runtime="", models="1"):
    """With a runtime, it has the variables that KServe and Seldon set. It must load that many models."""
    if runtime:
        os.environ.update(
            MLSERVER_MODEL_IMPLEMENTATION=runtime, MLSERVER_MODEL_NAME="m", MLSERVER_MODEL_URI=directory
        )

    async def predictions():
        answers = {}
        for settings in (await load_settings(directory))[1]:
            model = settings.implementation(settings)
            await model.load()
            response = await model.predict(NumpyRequestCodec.encode_request(ROWS))
            answers[model.name] = [float(value) for value in response.outputs[0].data]
        return answers

    answers = asyncio.run(predictions())
    assert len(answers) >= int(models), f"only {len(answers)} models were found"
    return answers


# KServe's and Seldon's servers are not on PyPI. Their choice of file is restated here from their source.
def sklearnserver(directory):
    return joblib.load(sole_file(directory, ".joblib", ".pkl", ".pickle")).predict(ROWS).tolist()


def xgbserver(directory):
    with open(sole_file(directory, ".bst", ".json", ".ubj"), "rb") as file:
        return xgboost.Booster(model_file=bytearray(file.read())).predict(xgboost.DMatrix(ROWS)).tolist()


def lgbserver(directory):
    return lightgbm.Booster(model_file=sole_file(directory, ".bst")).predict(ROWS).tolist()


def seldon_sklearn(directory):
    return joblib.load(f"{directory}/model.joblib").predict(ROWS).tolist()


def sole_file(directory, *suffixes):
    (path,) = (
        entry.path for entry in os.scandir(directory) if entry.is_file() and entry.name.endswith(suffixes)
    )
    return path
