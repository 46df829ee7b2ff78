import pytest

from tests.commands.watch.sidecar import Sidecar
from tests.support.model_server import ModelServer


@pytest.fixture
def server(dest):
    with ModelServer(dest) as listener:
        yield listener


@pytest.fixture
def watching(bucket, proxy, dest):
    def begin(files, path="m/", **options):
        bucket.put(files, "m")
        return Sidecar(bucket.uri(path), dest, bucket.env(proxy.url), **options)

    return begin
