"""From MinIO into `mlflow models serve`, and into MLServer's MLflow runtime."""

import json
import os
from pathlib import Path

import pytest

from tests.servers import environments
from tests.servers.serving import DIGITS, failure_of, fetch, infer, post, trained
from tests.servers.test_mlserver import mlserver
from tests.support import tools
from tests.support.command import manifest, write_tree

pytestmark = pytest.mark.servers


def mlflow(folder: Path, log: Path) -> tools.Server:
    programs, port = environments.mlflow() / "bin", tools.free_port()
    command = [programs / "mlflow", "models", "serve", "-m", folder, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", port]
    env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    return tools.Server(command, port=port, log=log, env=env, cwd=log.parent, health="/ping")


def test_a_uri_that_names_the_run_and_not_its_model(bucket, tmp_path, dest, tmp_path_factory):
    files = trained(environments.mlflow() / "bin/python", tmp_path_factory.mktemp("run"), "mlflow")
    rows, log = json.loads(files.pop("inputs.json")), tmp_path / "log"
    plain = write_tree(tmp_path / "plain", files)
    assert "MLmodel" in failure_of(lambda: mlflow(plain, log), log)

    fetch(bucket, files, dest, "--server", "mlflow", "--runtime", "scikit-learn==1.5.2")
    layout = manifest(dest)["layout"]
    assert "scikit-learn==1.5.2" in layout["requirements"]
    assert layout["serialisers"][0]["scikit_learn"] == "1.5.2"
    with mlflow(dest, log) as server:
        assert post(f"{server.url}/invocations", {"inputs": rows}) == {"predictions": DIGITS}

    fetch(
        bucket,
        files,
        tmp_path / "mlserver",
        "--server",
        "mlserver",
        "--model-name",
        "digits",
        "--mlserver-runtime",
        "auto",
    )
    with mlserver(tmp_path / "mlserver", log, name="digits", prefix=environments.mlflow()) as server:
        assert infer(f"{server.url}/v2/models/digits", rows, content_type="np") == DIGITS
