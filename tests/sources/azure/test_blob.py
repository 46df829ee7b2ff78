"""Azure Blob paths, listings and reads."""

import gzip
import re
from pathlib import Path

import pytest
from azure.storage.blob import ContentSettings

from tests.support import azurite
from tests.support.azurite import Container, is_download, is_listing
from tests.support.command import IMPATIENT, Exit, manifest_files, run, tree
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, Call, FaultProxy, Flip, Reply, Request, Rewrite, Status
from tests.support.quick import quick
from tests.support.samples import MIB, digests, noise

TRITON = {"1/model.graphdef": b"graph", "config.pbtxt": b'name: "simple_string"'}
TEXTS = {"somefile.text": b"1", "somefolder/somefile.text": b"2"}


@pytest.mark.parametrize(
    ("stored", "path", "expected"),
    [
        pytest.param(
            {f"simple_string/{p}": c for p, c in TRITON.items()}, "simple_string/", TRITON, id="folder"
        ),
        pytest.param(TEXTS, "somefile.text", {"somefile.text": b"1"}, id="blob"),
        pytest.param(TEXTS, "", TEXTS, id="container-root"),
        pytest.param({"1/model.pb": b"1", "1/a": b"2"}, "1/model.pb", {"model.pb": b"1"}, id="nested-blob"),
        pytest.param({"m/a": b"1", "m-hf/a": b"2"}, "m", {"a": b"1"}, id="sibling-prefix"),
        pytest.param({"my m+1/a": b"1"}, "my%20m+1", {"a": b"1"}, id="url-from-the-portal"),
    ],
)
def test_what_a_path_names(container: Container, dest: Path, stored: dict, path: str, expected: dict) -> None:
    container.put(stored)

    run(container.uri(path), dest, env=container.env()).ok()

    assert tree(dest) == expected


def test_folders_of_a_hierarchical_namespace_are_not_files(container: Container, dest: Path) -> None:
    container.put({"m": b"", "m/sub": b"", "m/hollow": b""}, metadata={"hdi_isfolder": "true"})
    container.put({"m/sub/a": b"1", "m/empty": b""}, metadata={"Blob": "x", "NextMarker": "y"})

    run(container.uri("m/hollow"), dest, env=container.env()).fails(Exit.NOT_FOUND)
    result = run(container.uri("m"), dest, env=container.env() | {"PYTHONPROFILEIMPORTTIME": "1"}).ok()

    assert tree(dest) == {"sub/a": b"1", "empty": b""}
    assert [
        name for name in ("azure.identity", "google.auth", "botocore") if f" {name}" in result.stderr
    ] == []


def test_every_page_is_listed_and_encoded_names_are_decoded(
    container: Container, azure_proxy: FaultProxy, dest: Path
) -> None:
    files = {f"{number} é.txt": b"%d" % number for number in range(5)}
    container.put(files, "m")

    def two_blobs(_: Request, reply: Reply) -> None:
        blobs = re.findall(rb"<Blob><Name>(.*?)</Name>(.*?)</Blob>", reply.body)
        page = b"".join(
            b'<Blob><Name Encoded="true">%b</Name>%b</Blob>' % (name.replace(b" ", b"%20"), rest)
            for name, rest in blobs[:2]
        )
        marker = blobs[1][0] if blobs[2:] else b""
        document = b"<EnumerationResults><Blobs>%b</Blobs><NextMarker>%b</NextMarker></EnumerationResults>"
        reply.body = b"\xef\xbb\xbf" + document % (page, marker)

    azure_proxy.add(Rewrite(two_blobs), is_listing, times=ALWAYS)

    run(container.uri("m"), dest, env=container.env(azure_proxy.url)).ok()

    assert tree(dest) == files
    assert len({request.query.get("marker") for request in azure_proxy.seen(is_listing)}) == 3


@pytest.mark.parametrize("body", [b"<html><body>Sign in</body></html>", b"<EnumerationResults><Blobs>"])
def test_a_listing_that_is_not_one_is_never_taken_for_empty(
    container: Container, azure_proxy: FaultProxy, dest: Path, body: bytes
) -> None:
    azure_proxy.add(Status(200, body=body), is_listing, times=ALWAYS)

    result = run(container.uri("m/"), dest, env=container.env(azure_proxy.url) | IMPATIENT)

    result.fails(Exit.UNAVAILABLE, "check the endpoint")


def test_the_manifest_says_which_blobs_had_a_usable_md5(container: Container, dest: Path) -> None:
    files = {"whole": b"1", "blocks": noise(9 * MIB), "hex": b"3"}
    container.put(files, "m")
    blob = container.client.get_blob_client("m/blocks")
    blob.stage_block("1", files["blocks"])
    blob.commit_block_list(["1"])
    as_hex = ContentSettings(content_md5=bytearray(b"eccbc87e4b5ce2fe28308fd9f2a7baf3"))
    container.client.get_blob_client("m/hex").set_http_headers(as_hex)

    run(container.uri("m"), dest, env=container.env()).ok()

    assert digests(tree(dest)) == digests(files)
    checks = {path: file["verified_by"] for path, file in manifest_files(dest).items()}
    assert checks == {"whole": "md5", "blocks": "size-only", "hex": "size-only"}


@pytest.mark.parametrize("size", [0, 2, 9 * MIB], ids=["empty", "read-whole", "read-in-ranges"])
def test_an_md5_left_from_an_earlier_upload_gives_way_to_what_azure_computes(
    container: Container, dest: Path, size: int
) -> None:
    files = {"stale": noise(size), "true": b"1"}
    container.put(files, "m")
    container.client.get_blob_client("m/stale").set_http_headers(ContentSettings(content_md5=bytearray(16)))

    quick(container.uri("m"), dest, container.env()).ok("m/stale does not match its Content-MD5")

    assert digests(tree(dest)) == digests(files)
    assert manifest_files(dest)["stale"]["verified_by"].startswith("md5")


def test_a_stale_md5_does_not_excuse_damage_on_the_way(
    container: Container, azure_proxy: FaultProxy, dest: Path
) -> None:
    container.put({"a": b"content"})
    container.client.get_blob_client("a").set_http_headers(ContentSettings(content_md5=bytearray(16)))
    azure_proxy.add(Flip(at=1), is_download, times=ALWAYS)

    quick(container.uri("a"), dest, container.env(azure_proxy.url)).fails(Exit.CORRUPT).left_unpublished(dest)


def test_an_endpoint_that_only_repeats_the_property_vouches_for_nothing(
    container: Container, azure_proxy: FaultProxy, dest: Path
) -> None:
    container.put({"a": b"content"})
    container.client.get_blob_client("a").set_http_headers(ContentSettings(content_md5=bytearray(16)))
    echo = Rewrite(lambda _, reply: reply.headers.update({"content-md5": "A" * 22 + "=="}))
    azure_proxy.add(echo, is_download, times=ALWAYS)

    quick(container.uri("a"), dest, container.env(azure_proxy.url)).ok()

    assert tree(dest) == {"a": b"content"}
    assert manifest_files(dest)["a"]["verified_by"] == "size-only"


@pytest.mark.parametrize("size", [5, 9 * MIB], ids=["read-whole", "read-in-ranges"])
def test_a_required_checksum_is_computed_for_a_blob_that_has_none(
    container: Container, dest: Path, size: int
) -> None:
    blob = container.client.get_blob_client("a")
    blob.stage_block("1", noise(size))
    blob.commit_block_list(["1"])

    quick(container.uri("a"), dest, container.env() | {"STORAGE_REQUIRE_CHECKSUM": "true"}).ok()

    assert manifest_files(dest)["a"]["verified_by"].startswith("md5")


@pytest.mark.parametrize("path", ["m", "m/a"], ids=["listed", "described"])
def test_a_blob_is_recorded_by_its_etag_and_date(container: Container, dest: Path, path: str) -> None:
    container.put({"m/a": b"1"})
    blob = container.client.get_blob_client("m/a").get_blob_properties()

    quick(container.uri(path), dest, container.env()).ok()

    file = manifest_files(dest)["a"]
    assert (file["version"], file["modified"]) == (blob.etag.strip('"'), blob.last_modified.timestamp())


def test_an_endpoint_older_than_the_sdk_is_asked_in_an_older_version(
    container: Container, azure_proxy: FaultProxy, dest: Path
) -> None:
    container.put({"m/a": b"1"})
    newest = container.client.api_version
    too_new = Status(400, {"x-ms-error-code": "InvalidHeaderValue"})
    refused = azure_proxy.add(
        too_new, lambda request: request.headers["x-ms-version"] == newest, times=ALWAYS
    )

    quick(container.uri("m"), dest, container.env(azure_proxy.url)).ok()

    assert (tree(dest), refused.hits) == ({"a": b"1"}, 1)


def test_a_blob_larger_than_the_memory_limit_is_streamed(container: Container, dest: Path) -> None:
    files = {"weights.bin": noise(MIB) * 110}
    container.put(files)

    assert peak_memory(container.uri(), dest, env=container.env()) < 100 * MIB
    assert digests(tree(dest)) == digests(files)


def test_a_gzip_encoded_blob_lands_inflated(container: Container, dest: Path) -> None:
    container.put(
        {"a.txt": gzip.compress(b"text")}, content_settings=ContentSettings(content_encoding="gzip")
    )

    run(container.uri("a.txt"), dest, env=container.env()).ok()

    assert tree(dest) == {"a.txt": b"text"}


def test_a_snapshot_is_read_after_its_blob_is_overwritten(container: Container, dest: Path) -> None:
    container.put({"a": b"old"})
    snapshot = container.client.get_blob_client("a").create_snapshot()["snapshot"]
    container.put({"a": b"newer"})

    run(f"{container.uri('a')}?snapshot={snapshot}", dest, env=container.env()).ok()

    assert tree(dest) == {"a": b"old"}


def test_a_lock_reads_the_version_that_it_recorded(
    container: Container, azure_proxy: FaultProxy, dest: Path, tmp_path: Path
) -> None:
    # Azurite keeps no versions, so the proxy serves one from a snapshot.
    container.put({"m/a": b"old"})
    snapshot = container.client.get_blob_client("m/a").create_snapshot()["snapshot"]
    stamp = Rewrite(lambda _, reply: reply.headers.update({"x-ms-version-id": snapshot}))
    azure_proxy.add(stamp, is_download, times=ALWAYS)
    uri, env = f"{container.uri('m')}?{container.sas()}", container.azurite.keyless_env(azure_proxy.url)
    run("lock", uri, "--output", tmp_path / "lock", env=env).ok()
    container.put({"m/a": b"newer"})

    def from_snapshot(request: Request) -> None:
        request.target = request.target.partition("?")[0] + f"?snapshot={snapshot}&{account_sas}"

    account_sas = container.azurite.account_sas()
    azure_proxy.add(Call(from_snapshot), lambda r: r.query.get("versionid") == snapshot, times=ALWAYS)

    run(uri, dest, "--lock", tmp_path / "lock", env=env).ok()

    assert tree(dest) == {"a": b"old"}


def test_an_archived_blob_and_a_missing_container_are_named(container: Container, dest: Path) -> None:
    container.put({"m/a": b"1"})
    container.client.get_blob_client("m/a").set_standard_blob_tier("Archive")
    env = container.env()

    run(container.uri("m"), dest, env=env).fails(Exit.DENIED, "m/a is archived")
    run(f"https://{azurite.HOST}/absent/m", dest, env=env).fails(Exit.NOT_FOUND, "container", "absent")
    run(f"https://{azurite.HOST}/", dest, env=env).fails(Exit.BAD_CONFIG, "container")
