"""A pod that lacks its Secret does not read whichever bucket has that name on Amazon."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.amazon import KEYS, ROLE, Amazon, credentials_document
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, tree
from tests.support.proxy import FaultProxy, Reply, Request
from tests.support.quick import quick
from tests.support.rclone import remote, s3_remote

URI = "s3://models/iris"
OTHER_REMOTE = s3_remote("store", "http://minio.example:9000")


@pytest.fixture
def cloud() -> Iterator[CloudProxy]:
    amazon = Amazon({"iris/a": b"public"}, region="us-east-1", public=True)
    with FaultProxy(amazon) as front, CloudProxy({"*.amazonaws.com": front.url}) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("env", "code", "fix"),
    [
        ({}, Exit.DENIED, "awsAnonymousCredential=true"),
        ({"S3_ENDPOINT": "s3.amazonaws.com", "AWS_ACCESS_KEY_ID": ""}, Exit.DENIED, "AWS_ACCESS_KEY_ID"),
        ({"S3_USE_ACCELERATE": "1"}, Exit.DENIED, "AWS_ACCESS_KEY_ID"),
        ({"STORAGE_COMPAT": "rclone"}, Exit.DENIED, "Secret"),
        (remote("s3", type="s3", env_auth="true"), Exit.DENIED, "env_auth"),
        (OTHER_REMOTE, Exit.BAD_CONFIG, "store:models/PATH"),
        (OTHER_REMOTE | {"STORAGE_COMPAT": "kfserving"}, Exit.BAD_CONFIG, "store:models/PATH"),
    ],
    ids=[
        "nothing",
        "an-endpoint",
        "a-flag",
        "rclone",
        "env-auth",
        "another-remote",
        "kfserving-and-a-remote",
    ],
)
def test_amazon_is_not_asked(cloud: CloudProxy, dest: Path, env: dict[str, str], code: int, fix: str) -> None:
    quick(URI, dest, cloud.env() | env).fails(code, fix).left_unpublished(dest)

    assert cloud.take_hosts() == set()


@pytest.mark.parametrize(
    "env",
    [
        {"awsAnonymousCredential": "true"},
        {"STORAGE_COMPAT": "kfserving"},
        remote("s3", type="s3"),
        OTHER_REMOTE | KEYS,
    ],
    ids=["asked-for", "as-kfserving-0.4", "as-rclone", "keys-beside-a-remote"],
)
def test_amazon_is_read_where_that_is_meant(cloud: CloudProxy, dest: Path, env: dict[str, str]) -> None:
    quick(URI, dest, cloud.env() | env).ok()

    assert tree(dest) == {"a": b"public"}


def test_the_nodes_role_does_not_stand_in_for_a_remote(cloud: CloudProxy, dest: Path) -> None:
    def metadata_service(request: Request) -> Reply:
        keys = json.dumps(credentials_document(ROLE) | {"Token": ROLE.token})
        return Reply(200, body=keys.encode() if request.path.endswith("/node") else b"node")

    with FaultProxy(metadata_service) as node:
        env = cloud.env() | {
            "AWS_EC2_METADATA_DISABLED": "false",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": node.url,
        }

        quick(URI, dest, env | OTHER_REMOTE).fails(Exit.BAD_CONFIG, "no rclone remote is named s3")
        quick(URI, dest, env).ok()
