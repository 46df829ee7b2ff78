"""s3:// on MinIO."""

import pytest

from tests.sources.conformance.bucket_store import BucketStore
from tests.sources.conformance.store import Can
from tests.support import minio
from tests.support.proxy import Request


class S3(BucketStore):
    can = ~Can(0)
    server_fixture = "minio"

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._bucket: minio.Bucket = request.getfixturevalue(self.server_fixture).bucket()
        self.secrets = (self._bucket.minio.admin.secret_key,)
        self.stand_before(self._bucket.minio.url)

    def carries_model_bytes(self, request: Request) -> bool:
        return minio.is_download(request)
