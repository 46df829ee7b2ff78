"""http(s)://, with a public MinIO bucket as the web server."""

from collections.abc import Mapping
from urllib.parse import quote

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support.minio import Bucket
from tests.support.proxy import Request


class Http(Store):
    can = Can.ARCHIVES | Can.VERSIONS | Can.RANGES | Can.NETWORK | Can.TLS
    secrets = ("query-token-7d41b0",)

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._bucket: Bucket = request.getfixturevalue("bucket")
        self._bucket.make_public()
        self._name = ""
        self.stand_before(self._bucket.minio.url)

    def put(self, files: Mapping[str, bytes]) -> None:
        (self._name,) = files
        self._bucket.put(files)

    def uri(self) -> str:
        return f"{self.endpoint}/{self._bucket.name}/{quote(self._name)}?token={self.secrets[0]}"

    def missing_uri(self) -> str:
        return f"{self.endpoint}/{self._bucket.name}/absent.bin?token={self.secrets[0]}"

    def carries_model_bytes(self, request: Request) -> bool:
        # A signed URL may refuse HEAD, so a read of the first byte stands in for one.
        return request.method == "GET" and request.headers.get("range") != "bytes=0-0"
