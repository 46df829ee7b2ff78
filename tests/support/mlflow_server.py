"""A real `mlflow server` on SQLite, and MLflow's own client to fill it.

    with MlflowServer(tmp_path, bucket=bucket) as mlflow:    # artifacts behind the proxy, in the bucket
        version = mlflow.register("churn", {"MLmodel": b"..."})
        mlflow.set_alias("churn", "champion", version)
        run("models:/churn@champion", dest, env=mlflow.env())

Without a bucket, proxied artifacts are on the server's disk. `register(..., direct=True)` puts them in the
bucket and registers that location, so the command also needs `bucket.env()`.
"""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from tests.support import tools
from tests.support.minio import Bucket

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(version: str = "3.18.2") -> Path:
    # MLflow 2 fails with later releases of SQLAlchemy.
    older = ["sqlalchemy==2.0.41"] if version.startswith("2.") else []
    return tools.python_env(
        f"mlflow=={version}", "boto3==1.45.8", "scikit-learn==1.5.2", "setuptools==80.9.0", *older
    )


class MlflowServer:
    def __init__(
        self,
        folder: Path,
        *,
        bucket: Bucket | None = None,
        prefix: Path | None = None,
        options: Sequence[str] = (),
    ) -> None:
        self.programs = (prefix or environment()) / "bin"
        self.bucket = bucket
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._env = OFFLINE | {
            "HOME": str(folder),
            "PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}",
        }
        if bucket:
            self._env |= bucket.env() | {"MLFLOW_S3_ENDPOINT_URL": bucket.env()["AWS_ENDPOINT_URL"]}
        port = tools.free_port()
        command = [self.programs / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
        command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", *options]
        command += ["--artifacts-destination", bucket.uri("proxied") if bucket else folder / "proxied"]
        env = self._env | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.server = tools.Server(
            command, port=port, log=folder / "mlflow.log", env=env, cwd=folder, health="/health"
        )
        self.url = self.server.url

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        return {"MLFLOW_TRACKING_URI": endpoint or self.url}

    def client(self, program: str) -> Any:
        """Run Python that has `mlflow` imported, and return the JSON on its last line of output."""
        output = tools.call(
            self.programs / "python",
            "-c",
            f"import json, mlflow\n{program}",
            env=self._env | self.env(),
            cwd=self.folder,
        )
        return json.loads(output.splitlines()[-1])

    def api(self, method: str, path: str, body: Mapping[str, object] | bytes | None = None) -> Any:
        """A REST call, which is far quicker than starting the client."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        request = urllib.request.Request(
            f"{self.url}/api/2.0/{path}", data, {"Content-Type": kind}, method=method
        )
        try:
            with _DIRECT.open(request, timeout=120) as reply:
                return json.loads(reply.read() or "{}")
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise

    def upload(self, folder: str, files: Mapping[str, bytes]) -> str:
        """Store files through the proxy, and return their folder's URI."""
        for path, content in files.items():
            self.api("PUT", f"mlflow-artifacts/artifacts/{quote(f'{folder}/{path}')}", content)
        return f"mlflow-artifacts:/{folder}"

    def register(self, name: str, files: Mapping[str, bytes] | str, *, direct: bool = False) -> str:
        """Add a version that holds these files, or that shares this `location`, and return its number."""
        # MLflow accepts a proxied location only within the run that is named with it.
        run_id = self.api("POST", "mlflow/runs/create", {"experiment_id": "0"})["run"]["info"]["run_id"]
        folder = f"0/{run_id}/artifacts/model"
        if isinstance(files, str):
            source, run_id = files, files.split("/")[2]
        elif direct:
            assert self.bucket
            self.bucket.put(files, folder)
            source = self.bucket.uri(folder)
        else:
            source = self.upload(folder, files)
        search = self.api("GET", "mlflow/registered-models/search?max_results=1000")
        if name not in [model["name"] for model in search.get("registered_models", [])]:
            self.api("POST", "mlflow/registered-models/create", {"name": name})
        created = self.api(
            "POST", "mlflow/model-versions/create", {"name": name, "source": source, "run_id": run_id}
        )
        return created["model_version"]["version"]

    def location(self, name: str, version: str) -> str:
        return self.api("GET", f"mlflow/model-versions/get-download-uri?name={name}&version={version}")[
            "artifact_uri"
        ]

    def set_alias(self, name: str, alias: str, version: str) -> None:
        self.api("POST", "mlflow/registered-models/alias", {"name": name, "alias": alias, "version": version})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.server.stop()
