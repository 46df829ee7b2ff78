"""What real stores other than a default MinIO say about checksums, for each way of uploading."""

import io
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest_files, tree
from tests.support.minio import S3Server, is_download
from tests.support.proxy import ALWAYS, FaultProxy, Flip
from tests.support.quick import quick
from tests.support.samples import MIB, digests, noise

# boto3 uploads the large one in parts.
MODEL = {"small": noise(2 * MIB), "large": noise(17 * MIB)}


def uploaded(store: S3Server, *, with_checksums: bool) -> str:
    bucket, client = store.bucket(), store.client if with_checksums else store.plain_client
    for path, content in MODEL.items():
        client.upload_fileobj(io.BytesIO(content), bucket.name, f"m/{path}")
    return bucket.uri("m")


@pytest.mark.parametrize(
    ("name", "with_checksums", "small", "large"),
    [
        ("garage", True, "crc32", "crc32-multipart"),
        ("garage", False, "md5", "md5-multipart"),
        ("minio_no_compat", True, "crc32", "crc32-multipart"),
        ("minio_no_compat", False, "size-only", "size-only"),
        pytest.param("seaweedfs", True, "md5", "md5-multipart", marks=pytest.mark.servers),
    ],
)
def test_the_best_checksum_that_the_store_has_is_used(
    request: pytest.FixtureRequest, dest: Path, name: str, with_checksums: bool, small: str, large: str
) -> None:
    store = request.getfixturevalue(name)

    quick(uploaded(store, with_checksums=with_checksums), dest, store.env()).ok()

    assert digests(tree(dest)) == digests(MODEL)
    assert [manifest_files(dest)[path]["verified_by"] for path in MODEL] == [small, large]


def test_garages_unmarked_checksum_is_never_waived(garage: S3Server, dest: Path) -> None:
    uri = uploaded(garage, with_checksums=True)

    with FaultProxy(garage.url) as proxy:
        proxy.add(Flip(at=9 * MIB), is_download, times=ALWAYS)
        quick(f"{uri}/large", dest, garage.env(proxy.url)).fails(Exit.CORRUPT).left_unpublished(dest)


def test_garage_names_its_region(garage: S3Server, dest: Path) -> None:
    bucket = garage.bucket()
    bucket.put({"a": b"1"})

    quick(bucket.uri("a"), dest, garage.env() | {"AWS_DEFAULT_REGION": None}).ok("is in garage")

    assert tree(dest) == {"a": b"1"}
