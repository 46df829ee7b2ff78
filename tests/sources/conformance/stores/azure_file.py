"""Azure Files on a stand-in. The model is the whole share, as a folder's files keep their prefix."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import azurite
from tests.support.azure_files import Share
from tests.support.proxy import Request


class AzureFile(Store):
    can = ~Can(0)
    secrets = (azurite.KEY,)

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._share = Share()
        self.stand_before(self._share)

    def put(self, files: Mapping[str, bytes]) -> None:
        self._share.replace(files)

    def uri(self) -> str:
        return self._share.uri().rstrip("/")

    def missing_uri(self) -> str:
        return self._share.uri("absent")

    def env(self) -> dict[str, str]:
        return self._share.env(self.endpoint)

    def carries_model_bytes(self, request: Request) -> bool:
        return azurite.is_download(request)
