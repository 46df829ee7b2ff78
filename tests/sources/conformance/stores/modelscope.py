"""modelscope:// on a stand-in for ModelScope."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import hubs
from tests.support.proxy import Request


class ModelScope(Store):
    can = ~(Can.SINGLE_FILES | Can.ARCHIVES)
    secrets = (hubs.TOKEN, "signed-0")

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._hub = hubs.ModelScope()
        self.stand_before(self._hub)

    def put(self, files: Mapping[str, bytes]) -> None:
        self._hub.commit(files)

    def uri(self) -> str:
        return f"modelscope://{hubs.REPOSITORY}"

    def missing_uri(self) -> str:
        return "modelscope://acme/absent"

    def env(self) -> dict[str, str]:
        return {"MODELSCOPE_ENDPOINT": self.endpoint, "MODELSCOPE_API_TOKEN": hubs.TOKEN}

    def carries_model_bytes(self, request: Request) -> bool:
        return hubs.is_from_cdn(request) or not request.query.get("FilePath", ".bin").endswith(".bin")
