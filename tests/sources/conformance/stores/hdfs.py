"""hdfs:// on a stand-in for WebHDFS."""

import json
import uuid
from collections.abc import Mapping

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support import webhdfs
from tests.support.proxy import ALWAYS, Reply, Request, Rewrite


def _state_the_offset(request: Request, reply: Reply) -> None:
    """WebHDFS sends no Content-Range, by which the proxy places its faults."""
    reply.headers["content-range"] = f"bytes {request.query.get('offset', 0)}-"


class Hdfs(Store):
    can = ~Can.CHECKSUMS
    secrets = ("gateway-key-61aa",)

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._cluster = self.cluster()
        self._root = f"/{uuid.uuid4().hex}"
        self._files: Mapping[str, bytes] = {}
        self.stand_before(self._cluster)
        self.proxy.add(Rewrite(_state_the_offset), webhdfs.is_for_datanode, times=ALWAYS)

    def cluster(self) -> webhdfs.WebHdfs:
        return webhdfs.WebHdfs()

    def put(self, files: Mapping[str, bytes]) -> None:
        for path in self._files.keys() - files.keys():
            self._cluster.delete(f"{self._root}/model/{path}")
        changed = {path: data for path, data in files.items() if self._files.get(path) != data}
        self._cluster.write({f"{self._root}/model/{path}": data for path, data in changed.items()})
        self._files = dict(files)

    def uri(self) -> str:
        return f"hdfs:/{self._root}/model"

    def missing_uri(self) -> str:
        return f"hdfs:/{self._root}/absent"

    def env(self) -> dict[str, str]:
        config = {
            "type": "hdfs",
            "HDFS_NAMENODE": self.endpoint,
            "HEADERS": json.dumps({"x-key": self.secrets[0]}),
        }
        return {"STORAGE_CONFIG": json.dumps(config)}

    def carries_model_bytes(self, request: Request) -> bool:
        return webhdfs.is_for_datanode(request)
