"""A store that keeps the model under a prefix of a bucket."""

from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Store
from tests.support import gcs, minio


class BucketStore(Store):
    _bucket: gcs.Bucket | minio.Bucket

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._files: Mapping[str, bytes] = {}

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
