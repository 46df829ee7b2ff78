"""When an ETag that does not match shows damage, and when it was never an MD5."""

import base64
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.support.amazon import KEYS, Amazon
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, manifest_files, tree
from tests.support.minio import Bucket, S3Server, is_download
from tests.support.proxy import ALWAYS, Call, FaultProxy, Flip, Reply, Request, Rewrite, Status
from tests.support.quick import quick
from tests.support.samples import KIB, MIB, digests, noise

SMALL = b"weights " * KIB
LARGE = noise(6 * MIB)


def put_bare(bucket: Bucket, key: str, content: bytes, **options: object) -> None:
    bucket.minio.plain_client.put_object(Bucket=bucket.name, Key=key, Body=content, **options)


def put_bare_parts(bucket: Bucket, key: str, content: bytes, part_size: int = 5 * MIB) -> None:
    client, target = bucket.minio.plain_client, {"Bucket": bucket.name, "Key": key}
    target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]
    parts = []
    for number, start in enumerate(range(0, len(content), part_size), 1):
        reply = client.upload_part(**target, PartNumber=number, Body=content[start : start + part_size])
        parts.append({"PartNumber": number, "ETag": reply["ETag"]})
    client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})


def md5_in_base64(content: bytes) -> str:
    return base64.b64encode(hashlib.md5(content).digest()).decode()


def as_another_store(proxy: FaultProxy, etag: Callable[[bytes], bytes] = lambda text: text) -> None:
    """Hide that the store is MinIO, and change each multipart ETag."""

    def changed(text: bytes) -> bytes:
        return re.sub(rb"[0-9a-f]{32}-\d+", lambda match: etag(match[0]), text)

    def edit(request: Request, reply: Reply) -> None:
        reply.headers.pop("x-amz-id-2", None)
        reply.headers.pop("server", None)
        if "etag" in reply.headers:
            reply.headers["etag"] = changed(reply.headers["etag"].encode()).decode()
        if not is_download(request):
            reply.body = changed(reply.body)

    proxy.add(Call(lambda request: request.headers.pop("if-match", None)), times=ALWAYS)
    proxy.add(Status(501), lambda request: "partNumber" in request.query, times=ALWAYS)
    proxy.add(Rewrite(edit), times=ALWAYS)


@pytest.mark.parametrize(
    ("server", "options"),
    [("MinIO", {}), ("nginx", {}), ("MinIO", {"ServerSideEncryption": "AES256"})],
    ids=["plain", "behind-an-ingress", "sse-s3"],
)
def test_minio_vouches_for_a_lone_file(
    bucket: Bucket, proxy: FaultProxy, dest: Path, server: str, options: dict[str, str]
) -> None:
    put_bare(bucket, "m/w.dat", SMALL, **options)
    proxy.add(Rewrite(lambda _, reply: reply.headers.update(server=server)), times=ALWAYS)
    flip = proxy.add(Flip(at=5), is_download, times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).fails(Exit.CORRUPT, "m/w.dat").left_unpublished(dest)

    proxy.remove(flip)
    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()
    assert (tree(dest), manifest_files(dest)["w.dat"]["verified_by"]) == ({"w.dat": SMALL}, "md5")


def test_other_objects_show_that_minio_vouches_for_a_multipart_etag(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    put_bare_parts(bucket, "m/w.dat", LARGE)
    put_bare(bucket, "another/model.dat", SMALL)
    proxy.add(Flip(at=5), is_download, times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).fails(Exit.CORRUPT).left_unpublished(dest)


@pytest.mark.parametrize("path", ["m", "m/small", "m/large"])
def test_the_random_etags_of_no_compat_land_beside_a_true_md5(
    minio_no_compat: S3Server, dest: Path, path: str
) -> None:
    bucket, model = minio_no_compat.bucket(), {"small": SMALL, "large": LARGE, "true": SMALL * 2}
    put_bare(bucket, "m/small", SMALL)
    put_bare_parts(bucket, "m/large", LARGE)
    put_bare(bucket, "m/true", model["true"], ContentMD5=md5_in_base64(model["true"]))

    quick(bucket.uri(path), dest, bucket.env()).ok("two downloads agree")

    assert digests(tree(dest)) == digests({n: data for n, data in model.items() if path in ("m", f"m/{n}")})


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({}, Exit.CORRUPT),
        ({"x-amz-server-side-encryption": "AES256"}, Exit.CORRUPT),
        ({"x-amz-server-side-encryption": "aws:kms"}, 0),
        ({"x-amz-server-side-encryption-customer-algorithm": "AES256"}, 0),
        ({"x-amz-storage-class": "EXPRESS_ONEZONE"}, 0),
    ],
    ids=["plain", "sse-s3", "sse-kms", "sse-c", "directory-bucket"],
)
def test_amazon_vouches_for_an_etag_where_it_is_an_md5(
    dest: Path, headers: dict[str, str], code: int
) -> None:
    with FaultProxy(Amazon({"m/a": SMALL})) as front, CloudProxy({"*.amazonaws.com": front.url}) as cloud:
        front.add(Rewrite(lambda _, reply: reply.headers.update(headers)), times=ALWAYS)
        front.add(Flip(at=5), lambda request: request.path == "/m/a", times=ALWAYS)

        result = quick("s3://models/m", dest, cloud.env() | KEYS | {"AWS_REGION": "us-east-2"})

    assert result.code == code, result.output


def test_the_etag_of_a_directory_bucket_is_no_md5(dest: Path) -> None:
    def random_etag(request: Request, reply: Reply) -> None:
        reply.headers |= {"etag": f'"{"ab" * 16}"', "server": "AmazonS3"}

    with FaultProxy(Amazon({"a": SMALL})) as front, CloudProxy({"*.amazonaws.com": front.url}) as cloud:
        front.add(Call(lambda request: request.headers.pop("if-match", None)), times=ALWAYS)
        front.add(Rewrite(random_etag), times=ALWAYS)

        quick("s3://models--use2-az1--x-s3/a", dest, cloud.env() | KEYS | {"AWS_REGION": "us-east-2"}).ok()

    assert tree(dest) == {"a": SMALL}


@pytest.mark.parametrize(("part_size", "label"), [(5 * MIB, "md5-multipart"), (5 * MIB + 1, "size-only")])
def test_a_multipart_etag_with_no_suffix_lands_beside_a_true_md5(
    bucket: Bucket, proxy: FaultProxy, dest: Path, part_size: int, label: str
) -> None:
    put_bare(bucket, "m/small", SMALL)
    put_bare_parts(bucket, "m/large", LARGE, part_size)
    as_another_store(proxy, lambda etag: etag[:32])

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests({"small": SMALL, "large": LARGE})
    assert manifest_files(dest)["large"]["verified_by"] == label


@pytest.mark.parametrize(("damaged", "other"), [(SMALL, b"1"), (LARGE, LARGE[::-1])], ids=["small", "large"])
def test_on_another_store_a_like_file_shows_damage(
    bucket: Bucket, proxy: FaultProxy, dest: Path, damaged: bytes, other: bytes
) -> None:
    put_bare(bucket, "m/damaged", damaged)
    put_bare(bucket, "m/other", other)
    as_another_store(proxy)
    proxy.add(Flip(at=5), lambda request: request.path.endswith("damaged"), times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).fails(Exit.CORRUPT, "m/damaged")


def test_a_waived_file_is_fetched_again(
    bucket: Bucket, proxy: FaultProxy, dest: Path, tmp_path: Path
) -> None:
    put_bare(bucket, "m/w.dat", SMALL)
    as_another_store(proxy)
    env = bucket.env(proxy.url) | {"STORAGE_CACHE": tmp_path / "cache"}
    flip = proxy.add(Flip(at=5), is_download, times=ALWAYS)
    quick(bucket.uri("m"), dest, env).ok("two downloads agree")
    proxy.remove(flip)

    for directory in (tmp_path / "another-pod", dest):
        quick(bucket.uri("m"), directory, env).ok()
        assert tree(directory) == {"w.dat": SMALL}


def test_the_md5_that_rclone_stores_is_checked_under_a_kms_key(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    kms = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "test-key"}
    put_bare(bucket, "m/w.dat", SMALL, Metadata={"md5chksum": md5_in_base64(SMALL)}, **kms)
    flip = proxy.add(Flip(at=5), is_download)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert (flip.hits, tree(dest)) == (1, {"w.dat": SMALL})
    assert manifest_files(dest)["w.dat"]["verified_by"] == "md5"
