"""Advice about host names, proxies, ETags and an image's layers works when it is followed."""

import hashlib
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, row
from tests.support.certificates import loopback
from tests.support.command import Exit
from tests.support.forward_proxy import ForwardProxy
from tests.support.minio import Bucket
from tests.support.proxy import Call, FaultProxy, Reply, Request, Rewrite
from tests.support.registry import Registry

CONFIG = Exit.BAD_CONFIG
MD5, OTHER = hashlib.md5(MODEL["notes.txt"]).hexdigest(), "0123456789abcdef" * 2


def odd_etag(scene: Scene) -> None:
    """The store gives one object an ETag that only looks like an MD5."""

    def ask(request: Request) -> None:
        request.headers.pop("if-match", None)

    def answer(_: Request, reply: Reply) -> None:
        reply.body = reply.body.replace(MD5.encode(), OTHER.encode())
        if "etag" in reply.headers:
            reply.headers["etag"] = reply.headers["etag"].replace(MD5, OTHER)

    scene.apply(fault(Call(ask)))
    scene.apply(fault(Rewrite(answer)))


def odd_etag_of_an_unknown_store(scene: Scene) -> None:
    """Only the other file's ETag shows that this store's are MD5s."""
    odd_etag(scene)
    scene.apply(fault(Rewrite(lambda _, reply: reply.headers.update({"server": "other", "x-amz-id-2": "1"}))))


CASES = [
    row(
        CONFIG,
        "correct the URI or the endpoint",
        {"SRC": "http://store..invalid/$bucket/m/notes.txt"},
        {"SRC": "$url/$bucket/m/notes.txt"},
        {"notes.txt": b"text"},
    ),
    row(
        CONFIG,
        "write each % as %25",
        {"HTTP_PROXY": "http://user:50%00ff@$gateway"},
        {"HTTP_PROXY": "http://user:50%2500ff@$gateway"},
    ),
    row(Exit.CORRUPT, "set STORAGE_MD5=false", {"DO": odd_etag}, {"STORAGE_MD5": "false"}),
    row(Exit.CORRUPT, "not always MD5s", {"DO": odd_etag_of_an_unknown_store}, {"STORAGE_MD5": "false"}),
]


@pytest.mark.parametrize("case", CASES)
def test_advice_on_the_way_to_a_store(case: Row, tmp_path: Path, bucket: Bucket, proxy: FaultProxy) -> None:
    def put(files: dict[str, bytes]) -> None:
        for path, content in files.items():
            bucket.minio.plain_client.put_object(Bucket=bucket.name, Key=f"m/{path}", Body=content)

    bucket.make_public()
    with ForwardProxy("user:50%00ff") as gateway:
        names = {"gateway": gateway.url.removeprefix("http://"), "bucket": bucket.name}
        Scene(tmp_path, bucket.uri("m"), {"AWS_ENDPOINT_URL": proxy.url}, put, names, proxy).follow(case)


def test_filters_on_an_images_layers_are_corrected(tmp_path: Path, registry: Registry) -> None:
    repository = registry.repository("public")

    def put(files: dict[str, bytes]) -> None:
        repository.push(repository.layer({f"models/{path}": content for path, content in files.items()}))

    env = {"KSERVE_OCI_INSECURE_REGISTRY": "true", "SSL_CERT_FILE": loopback().ca}
    wrong, right = {"STORAGE_ALLOW_PATTERNS": "*.pt"}, {"STORAGE_ALLOW_PATTERNS": "*.txt,*.bin"}

    Scene(tmp_path, repository.uri(), env, put).follow(
        Row(Exit.NOT_FOUND, "correct STORAGE_ALLOW_PATTERNS", wrong, right, None)
    )
