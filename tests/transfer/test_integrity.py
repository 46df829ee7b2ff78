"""Each way of uploading to S3 leaves a different checksum, and each is used."""

import base64
import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.support.command import IMPATIENT, Exit, manifest_files, run, tree
from tests.support.minio import KMS_KEY, Bucket, is_download
from tests.support.proxy import ALWAYS, FaultProxy, Flip, Reply, Request, Rewrite
from tests.support.samples import KIB, MIB, digests, noise

SMALL = noise(100 * KIB)
# Uneven, so that a guess at the part size is wrong.
PARTS = [noise(5 * MIB, 1), noise(6 * MIB + 7, 2), noise(KIB, 3)]
LARGE = b"".join(PARTS)
KMS = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": KMS_KEY}

Upload = Callable[[Bucket], object]


def put(content: bytes, **options: str) -> Upload:
    return lambda bucket: bucket.put({"m/w.bin": content}, **options)


def put_bare(content: bytes, **options: str) -> Upload:
    return lambda bucket: bucket.minio.plain_client.put_object(
        Bucket=bucket.name, Key="m/w.bin", Body=content, **options
    )


def put_parts(algorithm: str | None, **options: str) -> Upload:
    return lambda bucket: bucket.put_parts("m/w.bin", PARTS, algorithm, **options)


CHECKED = {
    "etag": (put_bare(SMALL), SMALL, "md5"),
    "etag-large": (put_bare(LARGE), LARGE, "md5"),
    "etag-sse-s3": (put_bare(SMALL, ServerSideEncryption="AES256"), SMALL, "md5"),
    "multipart-etag": (put_parts(None), LARGE, "md5-multipart"),
    "crc32": (put(SMALL), SMALL, "crc32"),
    "crc32-large": (put(LARGE), LARGE, "crc32"),
    "crc32c": (put(SMALL, ChecksumAlgorithm="CRC32C"), SMALL, "crc32c"),
    "crc64nvme": (put(LARGE, ChecksumAlgorithm="CRC64NVME"), LARGE, "crc64nvme"),
    "sha256": (put(SMALL, ChecksumAlgorithm="SHA256"), SMALL, "sha256"),
    "composite-crc32": (put_parts("CRC32"), LARGE, "crc32-multipart"),
    "composite-sha256": (put_parts("SHA256"), LARGE, "sha256-multipart"),
    "kms-with-crc32": (put(SMALL, **KMS), SMALL, "crc32"),
}


@pytest.mark.parametrize(("upload", "content", "label"), CHECKED.values(), ids=CHECKED)
def test_the_stores_checksum_catches_one_flipped_bit(
    bucket: Bucket, proxy: FaultProxy, dest: Path, upload: Upload, content: bytes, label: str
) -> None:
    upload(bucket)
    flip = proxy.add(Flip(at=len(content) - 2), is_download)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert flip.hits == 1
    assert digests(tree(dest)) == digests({"w.bin": content})
    described = manifest_files(dest)["w.bin"]
    assert (described["verified_by"], described["sha256"]) == (label, hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize(
    ("upload", "content"),
    [(put_bare(SMALL, **KMS), SMALL), (put_parts(None, **KMS), LARGE)],
    ids=["single-part", "multipart"],
)
def test_a_kms_etag_is_not_taken_for_an_md5(
    bucket: Bucket, dest: Path, upload: Upload, content: bytes
) -> None:
    upload(bucket)

    run(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert digests(tree(dest)) == digests({"w.bin": content})
    assert manifest_files(dest)["w.bin"]["verified_by"] == "size-only"


def test_a_full_object_checksum_of_a_multipart_upload_is_used(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    def as_amazon_reports_it(request: Request, reply: Reply) -> None:
        if not ({"range"} & request.headers.keys() or "partNumber" in request.query):
            reply.headers["x-amz-checksum-crc32"] = base64.b64encode(zlib.crc32(LARGE).to_bytes(4)).decode()
            reply.headers["x-amz-checksum-type"] = "FULL_OBJECT"

    bucket.put_parts("m/w.bin", PARTS)
    proxy.add(Rewrite(as_amazon_reports_it), lambda r: "x-amz-checksum-mode" in r.headers, times=ALWAYS)
    proxy.add(Flip(at=6 * MIB), is_download)

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url)).ok()

    assert digests(tree(dest)) == digests({"w.bin": LARGE})
    assert manifest_files(dest)["w.bin"]["verified_by"] == "crc32"


@pytest.mark.parametrize("content", [SMALL[:-1], SMALL + b"!"], ids=["short", "long"])
def test_the_size_is_checked_where_there_is_no_checksum(
    bucket: Bucket, proxy: FaultProxy, dest: Path, content: bytes
) -> None:
    put_bare(SMALL, **KMS)(bucket)
    proxy.add(Rewrite(lambda _, reply: setattr(reply, "body", content)), is_download, times=ALWAYS)

    result = run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | IMPATIENT)

    result.fails(Exit.SOURCE_CHANGED).left_unpublished(dest)


def test_md5_can_be_switched_off_and_the_manifest_says_so(bucket: Bucket, dest: Path) -> None:
    put_bare(SMALL)(bucket)

    run("--no-md5", bucket.uri("m"), dest, env=bucket.env()).ok()

    assert manifest_files(dest)["w.bin"]["verified_by"] == "size-only"


def test_an_object_stored_with_a_content_encoding_lands_as_stored(bucket: Bucket, dest: Path) -> None:
    stored = zlib.compress(b"vocabulary" * 100, wbits=31)
    bucket.put({"m/vocab.txt": stored}, ContentEncoding="gzip")

    run(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert tree(dest) == {"vocab.txt": stored}
