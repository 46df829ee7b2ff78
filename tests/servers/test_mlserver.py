"""From MinIO into MLServer, started as Seldon and KServe start it."""

import json
from pathlib import Path

import pytest

from tests.servers import environments
from tests.servers.serving import DIGITS, failure_of, fetch, infer, trained
from tests.support import tools
from tests.support.command import manifest, tree, write_tree

SKLEARN = "mlserver_sklearn.SKLearnModel"


def mlserver(
    folder: Path, log: Path, runtime: str | None = None, name: str = "classifier", prefix: Path | None = None
) -> tools.Server:
    """With a runtime, it gets the variables that the controllers set."""
    port = tools.free_port()
    env = {
        "MLSERVER_HOST": "127.0.0.1",
        "MLSERVER_HTTP_PORT": str(port),
        "MLSERVER_GRPC_PORT": str(tools.free_port()),
        "MLSERVER_METRICS_PORT": str(tools.free_port()),
        "MLSERVER_PARALLEL_WORKERS": "0",
    }
    if runtime:
        env["MLSERVER_MODEL_IMPLEMENTATION"] = runtime
        env |= {
            "MLSERVER_MODEL_NAME": name,
            "MLSERVER_MODEL_URI": str(folder),
            "MLSERVER_MODEL_VERSION": "v1",
        }
    command = [(prefix or environments.mlserver()) / "bin/mlserver", "start", folder]
    return tools.Server(
        command, port=port, log=log, env=env, cwd=log.parent, health=f"/v2/models/{name}/ready"
    )


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return trained(environments.mlserver() / "bin/python", tmp_path_factory.mktemp("digits"), "sklearn")


@pytest.fixture(scope="module")
def boosters(tmp_path_factory):
    python = environments.mlserver() / "bin/python"
    return trained(python, tmp_path_factory.mktemp("boosters"), "xgboost", "lightgbm")


def test_a_lone_joblib_file_under_its_own_name(bucket, tmp_path, dest, digits):
    files, log = {"digits.joblib": digits["digits.joblib"]}, tmp_path / "log"

    plain = tmp_path / "plain"
    fetch(bucket, files, plain, path="digits.joblib").says("has no model.joblib", "--server")
    assert (tree(plain), manifest(plain)["layout"]["path"]) == (files, "digits.joblib")
    error = f"IsADirectoryError: [Errno 21] Is a directory: '{plain}'"
    assert error in failure_of(lambda: mlserver(plain, log, SKLEARN), log)

    fetch(bucket, files, dest, "--server", "mlserver", path="digits.joblib")
    assert tree(dest).keys() == {"model.joblib"}
    with mlserver(dest, log, SKLEARN) as server:
        url = f"{server.url}/v2/models/classifier/versions/v1"
        assert infer(url, json.loads(digits["inputs.json"])) == DIGITS


@pytest.mark.servers
@pytest.mark.parametrize(
    ("file", "runtime", "error"),
    [
        ("classifier.ubj", "mlserver_xgboost.XGBoostModel", "XGBoostError"),
        ("digits.json", "mlserver_xgboost.XGBoostModel", "XGBoostError"),
        ("digits.deprecated", "mlserver_xgboost.XGBoostModel", "XGBoostError"),
        ("digits.txt", "mlserver_lightgbm.LightGBMModel", "LightGBMError"),
    ],
)
def test_a_bare_booster(bucket, tmp_path, dest, boosters, file, runtime, error):
    files, log = {file: boosters[file]}, tmp_path / "log"
    plain = write_tree(tmp_path / "plain", files)
    assert error in failure_of(lambda: mlserver(plain, log, runtime), log)

    fetch(bucket, files, dest, "--server", "mlserver", "--model-name", "digits", "--mlserver-runtime", "auto")
    with mlserver(dest, log, name="digits") as server:
        output = infer(f"{server.url}/v2/models/digits", json.loads(boosters["inputs.json"]))
    if len(output) == 20:
        output = [row.index(max(row)) for row in (output[:10], output[10:])]
    assert output == DIGITS
