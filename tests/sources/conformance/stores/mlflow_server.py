"""mlflow-artifacts:/ on a real MLflow server that keeps its artifacts on disk."""

import uuid
from collections.abc import Mapping
from urllib.error import HTTPError
from urllib.parse import quote

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import mlflow_stand_in
from tests.support.proxy import Request


class MlflowOnDisk(Store):
    can = ~Can.CHECKSUMS
    marks = (pytest.mark.servers,)

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._server = request.getfixturevalue("mlflow_on_disk")
        self._root = uuid.uuid4().hex
        self._files: Mapping[str, bytes] = {}
        self.stand_before(self._server.url)

    def put(self, files: Mapping[str, bytes]) -> None:
        if any("#" in path for path in files):
            refused = pytest.mark.xfail(
                reason="MLflow stores no name with a #", raises=HTTPError, strict=True
            )
            self._request.applymarker(refused)
        for path in self._files.keys() - files.keys():
            self._server.api("DELETE", f"mlflow-artifacts/artifacts/{self._root}/model/{quote(path)}")
        changed = {path: data for path, data in files.items() if self._files.get(path) != data}
        self._server.upload(f"{self._root}/model", changed)
        self._files = dict(files)

    def uri(self) -> str:
        return f"mlflow-artifacts:/{self._root}/model"

    def missing_uri(self) -> str:
        return f"mlflow-artifacts:/{self._root}/absent"

    def env(self) -> dict[str, str]:
        return self._server.env(self.endpoint)

    def carries_model_bytes(self, request: Request) -> bool:
        return mlflow_stand_in.is_read(request)
