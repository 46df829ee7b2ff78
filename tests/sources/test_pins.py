"""A URI that names a version gives that version, or fails."""

import json
from pathlib import Path

import pytest

from tests.layout.formats.models import content
from tests.support import gcs
from tests.support.azurite import Container
from tests.support.command import Exit, tree
from tests.support.minio import Bucket, S3Server
from tests.support.proxy import ALWAYS, FaultProxy, Reply, Request, Rewrite
from tests.support.quick import quick

GRAPH = {name: content(name) for name in ("net.onnx", "net.onnx.data")}


def put_version(bucket: Bucket, key: str, body: bytes) -> str:
    return bucket.minio.client.put_object(Bucket=bucket.name, Key=key, Body=body)["VersionId"]


@pytest.fixture
def old(bucket: Bucket) -> str:
    bucket.enable_versioning()
    version = put_version(bucket, "m/a", b"old")
    bucket.put({"m/a": b"newer"})
    return version


@pytest.mark.parametrize(
    "query",
    [
        "?VersionId={}",
        "?region=r&versionId={}",
        "?versionid={}&region=r#top",
        "?x=1&amp;version_id={}",
        "?x=1?version-id={}/",
        "#versionId={}",
    ],
)
def test_s3_reads_the_version_however_it_is_written(bucket: Bucket, old: str, dest: Path, query: str) -> None:
    quick(bucket.uri("m/a" + query.format(old)), dest, bucket.env()).ok()

    assert tree(dest) == {"a": b"old"}


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("m/a?versionId=", "is empty"),
        ("m/a?versionId={}&versionId=null", "more than one"),
        ("m?versionId={}", "is a directory"),
        ("m/?region=r&VersionId={}", "is a directory"),
        ("?versionId={}", "is a directory"),
    ],
)
def test_s3_refuses_a_version_that_it_cannot_read(
    bucket: Bucket, old: str, dest: Path, path: str, cause: str
) -> None:
    quick(bucket.uri(path.format(old)), dest, bucket.env()).fails(Exit.BAD_CONFIG, cause)


def test_a_store_with_no_versions_does_not_send_the_latest(garage: S3Server, dest: Path) -> None:
    bucket = garage.bucket()
    bucket.put({"a": b"latest"})

    quick(bucket.uri("a?versionId=1234"), dest, bucket.env()).fails(Exit.BAD_CONFIG, "ignores the version")


def test_a_proxy_may_drop_the_header_that_names_the_version(
    bucket: Bucket, old: str, proxy: FaultProxy, dest: Path
) -> None:
    proxy.add(Rewrite(lambda _, reply: reply.headers.pop("x-amz-version-id", None)), times=ALWAYS)

    quick(bucket.uri(f"m/a?versionId={old}"), dest, bucket.env(proxy.url)).ok()

    assert tree(dest) == {"a": b"old"}


def test_a_past_graph_gets_no_later_data(bucket: Bucket, proxy: FaultProxy, tmp_path: Path) -> None:
    def as_uploaded_first(_: Request, reply: Reply) -> None:
        reply.headers["last-modified"] = "Thu, 02 Jan 2020 03:04:05 GMT"

    bucket.enable_versioning()
    uri = bucket.uri(f"m/net.onnx?x=a/b&VersionId={put_version(bucket, 'm/net.onnx', GRAPH['net.onnx'])}")
    bucket.put({"net.onnx.data": GRAPH["net.onnx.data"], "_SUCCESS": b""}, "m")
    env = bucket.env(proxy.url)
    quick(uri, tmp_path / "current", env | {"STORAGE_WAIT_MARKER": "_SUCCESS"}).ok()

    bucket.put({"net.onnx": b"another graph"}, "m")
    unchanged = proxy.add(Rewrite(as_uploaded_first), lambda r: r.path.endswith(".data"), times=ALWAYS)
    quick(uri, tmp_path / "past", env).ok()
    assert tree(tmp_path / "current") == tree(tmp_path / "past") == GRAPH

    proxy.remove(unchanged)
    bucket.put({"net.onnx.data": GRAPH["net.onnx.data"][::-1]}, "m")
    quick(uri, tmp_path / "mixed", env).fails(Exit.BAD_CONFIG, "net.onnx.data", "lock")


@pytest.mark.parametrize("suffix", ["#{}", "?generation={}", "?alt=media&generation={}"])
def test_gcs_reads_a_generation(
    gcs_bucket: gcs.Bucket, gcs_proxy: FaultProxy, dest: Path, suffix: str
) -> None:
    gcs_bucket.put({"m/a": b"1"})
    described = gcs_bucket.emulator.ask("GET", f"/storage/v1/b/{gcs_bucket.name}/o/m%2Fa")
    generation, env = int(json.loads(described.body)["generation"]), gcs_bucket.env(gcs_proxy.url)

    quick(gcs_bucket.uri("m/a" + suffix.format(generation)), dest, env).ok()
    quick(gcs_bucket.uri("m" + suffix.format(generation)), dest, env).fails(Exit.BAD_CONFIG, "is a directory")

    assert tree(dest) == {"a": b"1"}
    assert {request.query["generation"] for request in gcs_proxy.seen(gcs.is_download)} == {str(generation)}


def test_gcs_sends_no_other_generation(gcs_bucket: gcs.Bucket, gcs_proxy: FaultProxy, dest: Path) -> None:
    gcs_bucket.put({"a": b"latest", "b#1700000000000000": b"a name"})
    uri = gcs_bucket.uri("a#1700000000000000")

    quick(uri, dest, gcs_bucket.env(gcs_proxy.url)).fails(Exit.NOT_FOUND, "version 1700000000000000")
    # The emulator alone ignores generations.
    quick(uri, dest, gcs_bucket.env()).fails(Exit.BAD_CONFIG, "ignores the version")
    quick(gcs_bucket.uri("b#1700000000000000"), dest, gcs_bucket.env(gcs_proxy.url)).ok()

    assert tree(dest) == {"b#1700000000000000": b"a name"}


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("m/a?snapshot=", "is empty"),
        ("m/a?sharesnapshot={}", "sharesnapshot for a share"),
        ("m?snapshot={}", "is a directory"),
        # Azurite keeps no versions.
        ("m/a?version_id={}", "ignores the version"),
    ],
)
def test_azure_refuses_a_version_that_it_cannot_read(
    container: Container, dest: Path, path: str, cause: str
) -> None:
    container.put({"m/a": b"1"})
    snapshot = container.client.get_blob_client("m/a").create_snapshot()["snapshot"]

    quick(container.uri(path.format(snapshot)), dest, container.env()).fails(Exit.BAD_CONFIG, cause)


def test_the_files_beside_a_blobs_snapshot_are_found(container: Container, dest: Path) -> None:
    container.put({f"m/{name}": data for name, data in GRAPH.items()})
    snapshot = container.client.get_blob_client("m/net.onnx").create_snapshot()["snapshot"]
    uri = f"{container.uri('m/net.onnx')}?snapshot={snapshot}&{container.azurite.account_sas()}"

    quick(uri, dest, container.azurite.keyless_env()).ok()

    assert tree(dest) == GRAPH
