"""s3:// on MinIO with --no-compat, whose ETags are random."""

import pytest

from tests.sources.conformance.stores import s3


class MinioNoCompat(s3.S3):
    server_fixture = "minio_no_compat"
    marks = (pytest.mark.servers,)
