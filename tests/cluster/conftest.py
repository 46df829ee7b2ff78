from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import boto3
import pytest
from botocore.config import Config

from tests.cluster import apiserver, controllers, crds, stock, webhook
from tests.cluster.apiserver import Cluster
from tests.cluster.installation import Installer
from tests.cluster.manifests import Object, only, render
from tests.cluster.node import STORE, Node
from tests.support import tools
from tests.support.minio import minio_program


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """An API server with the controllers' resource types, and with k8s/namespace applied."""
    with apiserver.serve(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_resource_types(crds.definitions())
        cluster.apply(render("namespace"))
        cluster.add_default_account("models")
        cluster.add_namespace("kserve-localmodel-jobs", "restricted")
        yield cluster


@pytest.fixture
def apply(cluster: Cluster) -> Iterator[Callable[[str | list[Object]], list[Object]]]:
    """Applies a base for one test. What k8s/namespace holds stays."""
    made: list[Object] = []

    def apply_base(base: str | list[Object]) -> list[Object]:
        objects = render(base) if isinstance(base, str) else base
        made.extend(item for item in objects if item not in render("namespace"))
        return cluster.apply(objects)

    yield apply_base
    if made:
        cluster.kubectl("delete", "--ignore-not-found", objects=made)


@pytest.fixture(scope="session")
def stock_controllers(cluster: Cluster) -> Iterator[None]:
    """KServe's webhook, and a namespace with credentials in which the stock initializers are allowed."""
    cluster.add_namespace(stock.NAMESPACE, "baseline")
    cluster.apply(render("credentials"), "--namespace", stock.NAMESPACE)
    with webhook.serve(cluster):
        yield


@pytest.fixture(scope="session")
def installer(
    cluster: Cluster, stock_controllers: None, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Installer]:
    with closing(Installer(cluster, tmp_path_factory.mktemp("installations"))) as installer:
        yield installer


@pytest.fixture
def auto(installer: Installer) -> None:
    """The chart, with no value but the image."""
    installer.install()


class Store(NamedTuple):
    address: str
    client: Any

    def put(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Make `files` all that BUCKET/FOLDER holds."""
        bucket, _, prefix = f"{folder}/".partition("/")
        if bucket not in [item["Name"] for item in self.client.list_buckets()["Buckets"]]:
            self.client.create_bucket(Bucket=bucket)
        for item in self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", []):
            self.client.delete_object(Bucket=bucket, Key=item["Key"])
        for path, content in files.items():
            self.client.put_object(Bucket=bucket, Key=prefix + path, Body=content)


@pytest.fixture(scope="session")
def store(cluster: Cluster, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Store]:
    """MinIO, run with the arguments and environment of k8s/minio."""
    folder, port = tmp_path_factory.mktemp("store"), tools.free_port()
    pod = cluster.admit(controllers.from_deployment(only(render("minio"), "Deployment")))
    (container,) = pod["spec"]["containers"]
    arguments, env = Node(cluster, folder).invocation(pod, container)
    command = [minio_program(), *arguments, "--address", f"127.0.0.1:{port}"]
    health = container["readinessProbe"]["httpGet"]["path"]
    with tools.Server(command, port=port, log=folder / "log", env=env, health=health) as server:
        keys = (env["MINIO_ROOT_USER"], env["MINIO_ROOT_PASSWORD"])
        session = boto3.session.Session(*keys, region_name="us-east-1")
        client = session.client("s3", endpoint_url=server.url, config=Config(proxies={}))
        yield Store(f"127.0.0.1:{port}", client)


@pytest.fixture
def node(cluster: Cluster, store: Store, tmp_path: Path) -> Node:
    return Node(cluster, tmp_path, {STORE: store.address})
