"""s3:// on Garage."""

import pytest

from tests.sources.conformance.stores import s3


class Garage(s3.S3):
    server_fixture = "garage"
    marks = (pytest.mark.servers,)
