"""oci:// on docker-registry with token auth, as a ModelPack artifact with a layer for each file."""

from collections.abc import Mapping
from pathlib import Path

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import registry
from tests.support.proxy import Request


class Oci(Store):
    can = ~(Can.SINGLE_FILES | Can.ARCHIVES)
    # The last is how every token starts.
    secrets = (registry.PASSWORD, registry.AUTH, "eyJ")

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self.repository: registry.Repository = request.getfixturevalue("registry").repository()
        self._config: Path = request.getfixturevalue("tmp_path") / "config.json"
        self.stand_before(self.repository.registry.url)

    def put(self, files: Mapping[str, bytes]) -> None:
        self.repository.model_pack(files)

    def uri(self) -> str:
        return self.repository.uri(address=self.endpoint.partition("://")[2])

    def missing_uri(self) -> str:
        return self.uri().replace(":v1", ":absent")

    def env(self) -> dict[str, str]:
        scheme, _, address = self.endpoint.partition("://")
        registry.docker_config(self._config, {address: {"auth": registry.AUTH}})
        return {
            "KSERVE_OCI_DOCKER_CONFIG": str(self._config),
            "KSERVE_OCI_INSECURE_REGISTRY": str(scheme == "http"),
        }

    def carries_model_bytes(self, request: Request) -> bool:
        return "/blobs/" in request.path
