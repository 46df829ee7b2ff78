"""The examples that spare the store: a cache shared by pods, and Dragonfly's proxy."""

import http.client
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.cluster import controllers, models
from tests.cluster.manifests import load, only
from tests.cluster.node import STORE
from tests.support.command import IMPATIENT, Exit, published, tree
from tests.support.minio import is_download
from tests.support.proxy import FaultProxy
from tests.support.samples import MIB, digests, noise
from tests.support.wire import Reply, Request

pytestmark = pytest.mark.cluster

FILES = models.triton(add=1) | {"add/1/table.bin": noise(20 * MIB)}


def replicas(stored, count):
    deployment = only(stored, "Deployment")
    pods = [controllers.from_deployment(deployment) for _ in range(count)]
    for number, pod in enumerate(pods):
        pod["metadata"]["name"] += f"-{number}"
    return pods


@pytest.mark.parametrize("base", ["cache-pvc", "cache-host-path"])
def test_replicas_with_a_cache_fetch_each_byte_once(apply, store, node, base):
    store.put("models/triton", FILES)
    with FaultProxy(f"http://{store.address}") as proxy, ThreadPoolExecutor(3) as pool:
        node.addresses[STORE] = proxy.address
        for result, folder, _ in pool.map(node.initialize, replicas(apply(base), 3)):
            result.ok()
            assert digests(tree(folder)) == digests(FILES)
        assert proxy.sent(is_download) == sum(map(len, FILES.values()))


class DragonflyStandIn:
    """What matters of dfdaemon's proxy, which no package registry has.

    A GET that matches a rule is fetched once, with the caller's headers but not its Range, and is kept
    under its URL. Later callers get that copy, whatever their credentials and conditions.
    """

    def __init__(self, store_address: str) -> None:
        (values,) = load("dragonfly/values.yaml")
        self._rules = [rule["regex"] for rule in values["client"]["config"]["proxy"]["rules"]]
        self._store = store_address
        self.kept: dict[str, Reply] = {}

    def __call__(self, request: Request) -> Reply:
        url = request.target.replace(self._store, STORE)
        if request.method != "GET" or not any(re.search(rule, url) for rule in self._rules):
            return self._ask_store(request, request.headers)
        if url not in self.kept:
            whole = self._ask_store(request, {k: v for k, v in request.headers.items() if k != "range"})
            if whole.status != 200:
                return whole
            self.kept[url] = whole
        whole = self.kept[url]
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))):
            return Reply(200, whole.headers, whole.body)
        start = int(wanted[1])
        part = whole.body[start : int(wanted[2] or len(whole.body)) + 1]
        span = f"bytes {start}-{start + len(part) - 1}/{len(whole.body)}"
        return Reply(206, whole.headers | {"content-range": span, "content-length": str(len(part))}, part)

    def _ask_store(self, request: Request, headers: dict[str, str]) -> Reply:
        with closing(http.client.HTTPConnection(self._store)) as connection:
            connection.request(request.method, request.target.partition(self._store)[2], headers=headers)
            response = connection.getresponse()
            reply = Reply(response.status, dict(response.getheaders()), response.read())
        reply.headers.pop("transfer-encoding", None)
        return reply


@pytest.fixture
def dragonfly(store, node):
    store.put("models/triton", FILES)
    stand_in = DragonflyStandIn(store.address)
    with FaultProxy(stand_in) as proxy:
        node.addresses["127.0.0.1:4001"] = proxy.address
        yield stand_in


def set_variables(pod, variables):
    pod["spec"]["initContainers"][0]["env"] += [{"name": k, "value": v} for k, v in variables.items()]
    return pod


def test_objects_and_only_objects_go_through_dragonfly(apply, node, dragonfly):
    for pod in replicas(apply("dragonfly"), 2):
        result, folder, _ = node.initialize(pod)
        result.ok()
        assert digests(tree(folder)) == digests(FILES)
    assert set(dragonfly.kept) == {f"http://{STORE}/models/triton/{path}" for path in FILES}


def test_wrong_credentials_fail_although_dragonfly_has_the_model(apply, node, dragonfly):
    (pod,) = replicas(apply("dragonfly"), 1)
    node.initialize(pod)[0].ok()
    pod["metadata"]["name"] = "stranger"
    result, folder, _ = node.initialize(set_variables(pod, {"AWS_SECRET_ACCESS_KEY": "wrong-password"}))
    result.fails(Exit.DENIED)
    assert published(folder) == {}


@pytest.mark.parametrize("path", ["add/1/table.bin", "add/1/model.py"])
def test_dragonflys_stale_copy_is_never_published(apply, store, node, dragonfly, path):
    (pod,) = replicas(apply("dragonfly"), 1)
    node.initialize(pod)[0].ok()
    store.put("models/triton", FILES | {path: FILES[path][:-1] + b" "})
    pod["metadata"]["name"] = "later"
    result, folder, _ = node.initialize(set_variables(pod, IMPATIENT))
    result.fails(Exit.SOURCE_CHANGED)
    assert published(folder) == {}
