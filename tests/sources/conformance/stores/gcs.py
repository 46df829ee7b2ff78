"""gs:// on gcp-storage-emulator."""

import pytest

from tests.sources.conformance.bucket_store import BucketStore
from tests.sources.conformance.store import Can
from tests.support import gcs
from tests.support.proxy import Request


class Gcs(BucketStore):
    can = ~Can(0)

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._bucket: gcs.Bucket = request.getfixturevalue("gcs_bucket")
        self.stand_before(request.getfixturevalue("gcs_front"))

    def carries_model_bytes(self, request: Request) -> bool:
        return gcs.is_download(request)
