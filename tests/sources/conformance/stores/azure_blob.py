"""Azure Blob on Azurite, with the account key."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import azurite
from tests.support.proxy import Request


class AzureBlob(Store):
    can = ~Can(0)
    secrets = (azurite.KEY,)

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._container: azurite.Container = request.getfixturevalue("container")
        self._files: Mapping[str, bytes] = {}
        self.stand_before(self._container.azurite.url)

    def put(self, files: Mapping[str, bytes]) -> None:
        self._container.delete(*(f"model/{path}" for path in self._files.keys() - files.keys()))
        self._container.put(
            {path: data for path, data in files.items() if self._files.get(path) != data}, "model"
        )
        self._files = dict(files)

    def uri(self) -> str:
        return self._container.uri("model")

    def missing_uri(self) -> str:
        return self._container.uri("absent")

    def env(self) -> dict[str, str]:
        return self._container.env(self.endpoint)

    def carries_model_bytes(self, request: Request) -> bool:
        return azurite.is_download(request)
