"""What an s3:// URI means."""

from pathlib import Path

import pytest

from tests.support.certificates import loopback
from tests.support.command import Exit, manifest, run, tree
from tests.support.minio import Bucket, allow, is_listing
from tests.support.proxy import FaultProxy
from tests.support.quick import quick
from tests.support.stand_ins import AnyKeyS3, odd_env

THREE = ["models/weights.pt", "0002.h5", "a/very/long/path/config.json"]
WEIGHTS = ["model/weights.safetensors", "model/weights.bin", "model/config.json"]
WITHOUT_BIN = {"weights.safetensors": WEIGHTS[0], "config.json": WEIGHTS[2]}

# name: (keys, path in the URI, variables, {path on disk: key})
LANDINGS = {
    "prefix": ([f"bar/{p}" for p in THREE], "bar", {}, {p: f"bar/{p}" for p in THREE}),
    "bucket-root": (THREE, "", {}, {p: p for p in THREE}),
    "deep-object": (["path/to/name.pt"], "path/to/name.pt", {}, {"name.pt": "path/to/name.pt"}),
    "root-object": (["name.pt"], "name.pt", {}, {"name.pt": "name.pt"}),
    "subfolder": (["test/a/b/model.bin"], "test/a", {}, {"b/model.bin": "test/a/b/model.bin"}),
    "no-extension": (
        ["t/churn", "t/churn-logs", "t/churn-report"],
        "t/churn",
        {},
        {"churn": "t/churn"},
    ),
    "names-like-the-prefix": (
        ["model/model.pkl", "model/a/model.pkl", "model/MLmodel"],
        "model",
        {},
        {"model.pkl": "model/model.pkl", "a/model.pkl": "model/a/model.pkl", "MLmodel": "model/MLmodel"},
    ),
    "allow": (WEIGHTS, "model", {"STORAGE_ALLOW_PATTERNS": "*.safetensors,*.json"}, WITHOUT_BIN),
    "ignore": (WEIGHTS, "model", {"STORAGE_IGNORE_PATTERNS": '"*.bin"'}, WITHOUT_BIN),
    "object-passes-filters": (
        WEIGHTS,
        "model/weights.bin",
        {"STORAGE_ALLOW_PATTERNS": "*.safetensors"},
        {"weights.bin": "model/weights.bin"},
    ),
    "sibling-prefix": (["m/a", "m-hf/a", "m.txt"], "m", {}, {"a": "m/a"}),
    "a-query-that-kserve-drops": (["m/a"], "m/?rollout=2", {}, {"a": "m/a"}),
    "a-fragment-that-kserve-drops": (["m/a"], "m/a#v2", {}, {"a": "m/a"}),
    "stray-slashes": (["a/b/c.bin"], "/a//b//", {}, {"c.bin": "a/b/c.bin"}),
    "object-with-trailing-slash": (["a/c.bin"], "a/c.bin/", {}, {"c.bin": "a/c.bin"}),
    "punctuated-prefix": (["a+b %41#c?d é/x"], "a+b %41#c?d é", {}, {"x": "a+b %41#c?d é/x"}),
    "punctuated-object": (["d/a+b %41#c?d=é"], "d/a+b %41#c?d=é", {}, {"a+b %41#c?d=é": "d/a+b %41#c?d=é"}),
}


@pytest.mark.parametrize(("keys", "path", "env", "expected"), LANDINGS.values(), ids=LANDINGS)
def test_what_lands(
    bucket: Bucket, dest: Path, keys: list[str], path: str, env: dict[str, str], expected: dict[str, str]
) -> None:
    bucket.put({key: key.encode() for key in keys})

    quick(bucket.uri(path), dest, env=bucket.env() | env).ok()

    assert tree(dest) == {landed: key.encode() for landed, key in expected.items()}


def test_capitals_and_the_stray_spaces_of_secrets_are_forgiven(bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/a.bin": b"1"})
    env = {name: f" {value} \n" for name, value in bucket.env().items()}

    run(f" S3://{bucket.name}/m\n", dest, env=env).ok()

    assert tree(dest) == {"a.bin": b"1"}


@pytest.mark.parametrize("scheme", ["", "http://", "https://"])
def test_tritons_forms_hold_the_endpoint(bucket: Bucket, proxy: FaultProxy, dest: Path, scheme: str) -> None:
    repository = {"googlenet/config.pbtxt": b'name: "googlenet"', "googlenet/1/weights.bin": b"weights"}
    bucket.put(repository)
    uri = f"s3://{scheme}localhost:{proxy.port}/{bucket.name}"

    with FaultProxy() as overruled:
        quick(uri, dest, env=bucket.env(overruled.url) | {"AWS_CA_BUNDLE": loopback().ca}).ok()

    assert tree(dest) == repository
    assert {request.secure for request in proxy.seen()} == {scheme == "https://"}
    assert not proxy.seen(lambda r: "//" in r.path or r.query.get("prefix", "").startswith("/"))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("m", {"a/b": b"doubled", "c d+e": b"space and plus"}),
        ("m/a//b", {"b": b"doubled"}),
        ("/lead", {"x": b"leading"}),
        ("two//slashes", {"y": b"prefix"}),
    ],
)
def test_keys_that_really_hold_odd_slashes_are_found(
    dest: Path, path: str, expected: dict[str, bytes]
) -> None:
    objects = {"m/a//b": b"doubled", "m/c d+e": b"space and plus", "/lead/x": b"leading"}
    with FaultProxy(AnyKeyS3(objects | {"two//slashes/y": b"prefix"}, page_size=1)) as server:
        quick(f"s3://odd/{path}", dest, env=odd_env(server.url)).ok()

    assert tree(dest) == expected


def test_empty_files_are_kept_and_folder_markers_are_not_files(bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/": b"", "m/sub/": b"", "m/old_$folder$": b"", "m/sub/__init__.py": b"", "m/a": b"1"})

    quick(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert tree(dest) == {"sub/__init__.py": b"", "a": b"1"}


def test_a_listing_of_over_a_thousand_keys_is_paged(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put({f"m/filler/{number}": b"" for number in range(1000)} | {"m/model.py": b"last"})

    quick(bucket.uri("m"), dest, env=bucket.env(proxy.url) | {"STORAGE_IGNORE_PATTERNS": "filler/*"}).ok()

    assert tree(dest) == {"model.py": b"last"}
    assert proxy.seen(lambda request: "continuation-token" in request.query)


def test_a_typo_names_the_uri_and_the_nearest_keys(bucket: Bucket, dest: Path) -> None:
    bucket.put({"team/iris/model.bin": b"1", "team/wine/model.bin": b"2"})
    uri = bucket.uri("team/irs")

    quick(uri, dest, env=bucket.env()).fails(Exit.NOT_FOUND, uri, "team/iris").left_unpublished(dest)


def test_a_folder_marker_alone_is_no_model(bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/": b""})

    quick(bucket.uri("m"), dest, env=bucket.env()).fails(Exit.NOT_FOUND).left_unpublished(dest)


def test_filters_that_leave_nothing_are_blamed(bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/a.bin": b"1"})

    result = quick(bucket.uri("m"), dest, env=bucket.env() | {"STORAGE_ALLOW_PATTERNS": "*.onnx"})

    result.fails(Exit.NOT_FOUND, "STORAGE_ALLOW_PATTERNS").left_unpublished(dest)


def test_a_missing_bucket_is_named(bucket: Bucket, dest: Path) -> None:
    quick("s3://no-such-bucket/m", dest, env=bucket.env()).fails(Exit.NOT_FOUND, "no-such-bucket")


@pytest.mark.parametrize("uri", ["s3://", "s3://bad bucket/m", "s3://bucket/\udcff", "ftp://localhost/m", ""])
def test_an_unusable_uri_is_a_configuration_error(bucket: Bucket, dest: Path, uri: str) -> None:
    run(uri, dest, env=bucket.env()).fails(Exit.BAD_CONFIG, "Fix:")


def test_a_policy_on_one_prefix_or_one_object_is_enough(
    bucket: Bucket, proxy: FaultProxy, tmp_path: Path
) -> None:
    bucket.put({"m/a.bin": b"1", "m/sub/b.bin": b"2", "solo/c.bin": b"3", "private/d.bin": b"4"})
    tenant = bucket.minio.add_user(
        [
            allow("s3:GetObject", f"{bucket.name}/m/*"),
            allow("s3:ListBucket", bucket.name, StringLike={"s3:prefix": ["m/*"]}),
            allow("s3:GetObject", f"{bucket.name}/solo/c.bin"),
        ]
    )
    env = bucket.env(proxy.url) | tenant.env()

    run(bucket.uri("m"), tmp_path / "tree", env=env).ok()
    run(bucket.uri("solo/c.bin"), tmp_path / "file", env=env).ok()

    assert tree(tmp_path / "tree") == {"a.bin": b"1", "sub/b.bin": b"2"}
    assert tree(tmp_path / "file") == {"c.bin": b"3"}
    # The tenant may not list unfinished uploads, and the runs have done without.
    on_the_bucket = proxy.seen(lambda r: r.path.strip("/") == bucket.name and "uploads" not in r.query)
    assert [r.target for r in on_the_bucket if not (is_listing(r) and r.query.get("prefix"))] == []
    run(bucket.uri("private"), tmp_path / "refused", env=env).fails(Exit.DENIED, "Fix:")


def test_version_id_reads_an_overwritten_object(bucket: Bucket, dest: Path) -> None:
    bucket.enable_versioning()
    old = bucket.minio.client.put_object(Bucket=bucket.name, Key="m/a.bin", Body=b"old")["VersionId"]
    bucket.put({"m/a.bin": b"newer"})

    quick(bucket.uri(f"m/a.bin?versionId={old}"), dest, env=bucket.env()).ok()

    assert tree(dest) == {"a.bin": b"old"}
    assert manifest(dest)["files"][0]["version_id"] == old
    unknown = "00000000-1111-2222-3333-444444444444"
    quick(bucket.uri(f"m/a.bin?versionId={unknown}"), dest, env=bucket.env()).fails(Exit.NOT_FOUND)
