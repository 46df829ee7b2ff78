"""hdfs:// again, on real Hadoop."""

import pytest

from tests.sources.conformance.stores import hdfs
from tests.support.hadoop import Hadoop


class RealHdfs(hdfs.Hdfs):
    marks = (pytest.mark.servers,)

    def cluster(self) -> Hadoop:
        return self._request.getfixturevalue("hadoop")
