"""A Triton repository from four MinIO nodes behind nginx, named as s3://HOST:PORT/BUCKET."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from tests.layout.samples import under
from tests.servers import environments
from tests.servers.network import ADDRESS, private_network
from tests.servers.test_triton import answering, model, triton
from tests.support import tools
from tests.support.command import Exit, published, run, start, tree
from tests.support.minio import ADMIN, minio_program
from tests.support.samples import MIB, digests, noise

pytestmark = pytest.mark.servers

BUCKET = "testbucket"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; user root;
events {}
http {
  log_format brief '$request_method $request_uri $status $upstream_addr $request_completion';
  access_log access.log brief;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
  uwsgi_temp_path temp; scgi_temp_path temp;
  upstream minio { %(nodes)s }
  server {
    listen 127.0.0.1:%(port)d;
    client_max_body_size 0;
    # Slow enough, and with little enough in flight, that a node can be stopped in the middle of a reply.
    limit_rate 1m;
    proxy_max_temp_file_size 0;
    location / {
      proxy_set_header Host $http_host;
      proxy_http_version 1.1;
      proxy_pass http://minio;
    }
  }
}
"""


@dataclass
class Cluster:
    nodes: list[tools.Server]
    nginx: tools.Server

    @property
    def uri(self) -> str:
        return f"s3://localhost:{self.nginx.port}/{BUCKET}"

    def client(self):
        keys = {"aws_access_key_id": ADMIN.access_key, "aws_secret_access_key": ADMIN.secret_key}
        config = Config(proxies={}, retries={"max_attempts": 10})
        return boto3.client("s3", "us-east-1", endpoint_url=self.nginx.url, config=config, **keys)

    def requests(self) -> list[list[str]]:
        return [line.split() for line in (self.nginx.log.parent / "access.log").read_text().splitlines()]

    def fill(self, files) -> None:
        client = self.client()
        client.create_bucket(Bucket=BUCKET)
        for key, content in files.items():
            client.put_object(Bucket=BUCKET, Key=key, Body=content)


@pytest.fixture
def cluster(tmp_path):
    ports = [tools.free_port() for _ in range(4)]
    drives = [f"http://{ADDRESS}:{port}{tmp_path}/drive{port}" for port in ports]
    env = {
        "MINIO_ROOT_USER": ADMIN.access_key,
        "MINIO_ROOT_PASSWORD": ADMIN.secret_key,
        "HOME": str(tmp_path),
    }
    # MINIO_CI_CD lets its drives be folders on the root disk.
    env |= {"MINIO_CI_CD": "1", "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    for install in (minio_program, environments.nginx, environments.triton):
        install()
    # Inside a container, MinIO's nodes need an address other than 127.0.0.1 for each other.
    with private_network(), contextlib.ExitStack() as stack:
        nodes = []
        for port in ports:
            command = [minio_program(), "server", "--address", f":{port}", *drives]
            nodes.append(
                stack.enter_context(
                    tools.Server(command, port=port, log=tmp_path / f"{port}", env=env, timeout=30)
                )
            )
        tools.wait_until(
            lambda: all(tools.answers(p, "/minio/health/cluster") for p in ports), "a quorum", 40
        )
        port = tools.free_port()
        upstreams = " ".join(f"server 127.0.0.1:{node};" for node in ports)
        (tmp_path / "nginx.conf").write_text(NGINX % {"nodes": upstreams, "port": port})
        command = [environments.nginx(), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        yield Cluster(nodes, stack.enter_context(tools.Server(command, port=port, log=tmp_path / "nginx")))


def test_the_whole_repository_lands_with_no_stray_slash(cluster, tmp_path, dest):
    files = under("googlenet", model(1))
    cluster.fill(files)
    # What made Triton's own S3 client see no version.
    assert cluster.client().list_objects_v2(Bucket=BUCKET, Prefix="/googlenet/")["KeyCount"] == 0
    before = len(cluster.requests())

    run(cluster.uri, dest, "--server", "triton", env=ADMIN.env()).ok()
    assert tree(dest) == files
    run(f"{cluster.uri}/googlenet/", tmp_path / "deep", "--server", "triton", env=ADMIN.env()).ok()
    assert tree(tmp_path / "deep") == files
    ours = cluster.requests()[before:]
    assert len({request[3] for request in ours}) > 1, "the requests did not reach several nodes"
    for method, target, *_ in ours:
        assert "//" not in target and "prefix=%2F" not in target and "prefix=/" not in target
        assert not (method == "HEAD" and target.endswith("/"))

    # A slash that the user typed is tried as typed, since S3 allows such keys, and then without.
    run(f"{cluster.uri}//googlenet/", tmp_path / "slash", "--server", "triton", env=ADMIN.env()).ok()
    assert tree(tmp_path / "slash") == files
    run(f"{cluster.uri}/typo", tmp_path / "empty", env=ADMIN.env()).fails(Exit.NOT_FOUND, "typo")
    assert published(tmp_path / "empty") == {}
    with triton(dest, tmp_path / "log") as server:
        assert answering(server, "googlenet", [1]) == [1]


def test_a_node_stops_in_the_middle_of_the_download(cluster, tmp_path, dest):
    weights = {f"1/weights-{number}.dat": noise(32 * MIB, number) for number in range(4)}
    files = under("googlenet", model(1) | weights)
    cluster.fill(files)

    def weights_are_arriving() -> bool:
        starts = {content[:16] for content in weights.values()}
        with contextlib.suppress(OSError):
            for path in filter(Path.is_file, dest.rglob("*")):
                with path.open("rb") as file:
                    if file.read(16) in starts:
                        return True
        return False

    with start(cluster.uri, dest, "--server", "triton", env=ADMIN.env()) as running:
        tools.wait_until(lambda: weights_are_arriving() or running.finished, "the download to start")
        # By now every node has replies under way, each of which takes seconds.
        time.sleep(0.5)
        assert not running.finished
        cluster.nodes[0].stop()
        running.wait().ok()
    assert digests(tree(dest)) == digests(files)
    assert "while reading upstream" in cluster.nginx.output(), "the node was in the middle of no reply"
    with triton(dest, tmp_path / "log") as server:
        assert answering(server, "googlenet", [1]) == [1]
