"""s3:// on SeaweedFS."""

import pytest

from tests.sources.conformance.store import Can
from tests.sources.conformance.stores import s3


class SeaweedFs(s3.S3):
    server_fixture = "seaweedfs"
    # It keeps no checksum but the ETag, which is only a hint.
    can = ~Can.CHECKSUMS
    marks = (pytest.mark.servers,)
