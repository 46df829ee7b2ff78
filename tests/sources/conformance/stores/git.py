"""https://....git on `git http-backend`, with *.bin in a stand-in LFS server."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import git_server, hubs
from tests.support.proxy import Request


class Git(Store):
    can = ~(Can.SINGLE_FILES | Can.ARCHIVES)
    secrets = (git_server.PASSWORD, git_server.AUTHORIZATION.split()[1], "signed-0")

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._server = git_server.GitServer(request.getfixturevalue("tmp_path"))
        self.stand_before(self._server)

    def put(self, files: Mapping[str, bytes]) -> None:
        pointers = {path: self._server.pointer(data) for path, data in files.items() if path.endswith(".bin")}
        self._server.commit({**files, **pointers})

    def uri(self) -> str:
        return f"{self.endpoint}/model.git"

    def missing_uri(self) -> str:
        return f"{self.endpoint}/absent.git"

    def env(self) -> dict[str, str]:
        return dict(git_server.LOGIN)

    def carries_model_bytes(self, request: Request) -> bool:
        return hubs.is_from_cdn(request)
