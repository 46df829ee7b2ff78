"""s3:// on SeaweedFS."""

import pytest

from tests.sources.conformance.stores import s3


class SeaweedFs(s3.S3):
    server_fixture = "seaweedfs"
    marks = (pytest.mark.servers,)
