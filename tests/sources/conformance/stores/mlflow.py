"""mlflow-artifacts:/ on a stand-in for a server that signs links to its store."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import mlflow_stand_in
from tests.support.proxy import Request


class Mlflow(Store):
    can = ~Can.CHECKSUMS
    secrets = (mlflow_stand_in.TOKEN, "signed-0")

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._server = mlflow_stand_in.MlflowStandIn(signs_links=True)
        self.stand_before(self._server)

    def put(self, files: Mapping[str, bytes]) -> None:
        self._server.put("1/model", files)

    def uri(self) -> str:
        return "mlflow-artifacts:/1/model"

    def missing_uri(self) -> str:
        return "mlflow-artifacts:/1/absent"

    def env(self) -> dict[str, str]:
        return self._server.env(self.endpoint)

    def carries_model_bytes(self, request: Request) -> bool:
        return mlflow_stand_in.is_read(request)
