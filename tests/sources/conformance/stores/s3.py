"""s3:// on MinIO."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import minio
from tests.support.proxy import Request


class S3(Store):
    can = ~Can(0)
    server_fixture = "minio"

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._bucket: minio.Bucket = request.getfixturevalue(self.server_fixture).bucket()
        self.secrets = (self._bucket.minio.admin.secret_key,)
        self._files: Mapping[str, bytes] = {}
        self.stand_before(self._bucket.minio.url)

    def put(self, files: Mapping[str, bytes]) -> None:
        self._bucket.delete(*(f"model/{path}" for path in self._files.keys() - files.keys()))
        self._bucket.put(
            {path: data for path, data in files.items() if self._files.get(path) != data}, "model"
        )
        self._files = dict(files)

    def uri(self) -> str:
        return self._bucket.uri("model")

    def missing_uri(self) -> str:
        return self._bucket.uri("absent")

    def env(self) -> dict[str, str]:
        return self._bucket.env(self.endpoint)

    def carries_model_bytes(self, request: Request) -> bool:
        return minio.is_download(request)
