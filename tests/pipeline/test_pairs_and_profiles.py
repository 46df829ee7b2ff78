"""Several SRC DEST pairs in one run, and the layouts of the older images."""

from pathlib import Path

import pytest

from tests.support.command import MANIFEST, Exit, manifest, manifest_files, run, tree, write_tree
from tests.support.minio import Bucket
from tests.support.proxy import FaultProxy
from tests.support.samples import tar_of
from tests.support.stand_ins import WebFile

MEMBERS = {"inner.bin": b"1"}
ARCHIVE = tar_of(MEMBERS, "gz")


def test_case24_each_pair_gets_its_files_and_its_manifest(tmp_path: Path) -> None:
    write_tree(tmp_path, {"one/model1.bin": b"1", "two/model2.bin": b"2"})

    run("one", "dest", "two", "dest2", cwd=tmp_path).ok()

    assert (tree(tmp_path / "dest"), tree(tmp_path / "dest2")) == ({"model1.bin": b"1"}, {"model2.bin": b"2"})
    assert list(manifest_files(tmp_path / "dest2")) == ["model2.bin"]


def test_nested_destinations_are_one_model_in_either_order(
    bucket: Bucket, tmp_path: Path, dest: Path
) -> None:
    bucket.put({"base/a.bin": b"base", "adapter.tar.gz": ARCHIVE})
    outer, inner = (bucket.uri("base"), f"{dest}/"), (bucket.uri("adapter.tar.gz"), dest / "lora/one")

    for pairs in ((*inner, *outer), (*outer, *inner)):
        run(*pairs, env=bucket.env()).ok()
        assert tree(dest) == {"a.bin": b"base", "lora/one/inner.bin": b"1"}
        sources = manifest(dest)["sources"]
        assert sources[manifest_files(dest)["lora/one/inner.bin"]["source"]]["uri"] == inner[0]

    run(*outer, env=bucket.env()).ok()
    assert sorted(path.name for path in dest.iterdir()) == [MANIFEST, "a.bin"]


@pytest.mark.parametrize("packed", [False, True], ids=["files", "after-unpacking"])
def test_two_sources_may_share_a_path_only_if_they_agree(tmp_path: Path, dest: Path, packed: bool) -> None:
    first = write_tree(tmp_path / "first", {"shared": b"same", "a": b"1"})

    def second(files: dict[str, bytes]) -> Path:
        return write_tree(tmp_path / "second", {"m.tar": tar_of(files)} if packed else files)

    run(first, dest, second({"shared": b"other"}), dest).fails(
        Exit.UNSAFE_CONTENT, "shared"
    ).left_unpublished(dest)
    run(first, dest, second({"shared": b"same", "b": b"2"}), dest).ok()

    assert tree(dest) == {"shared": b"same", "a": b"1", "b": b"2"}


def test_no_destination_is_published_if_one_pair_fails(tmp_path: Path) -> None:
    write_tree(tmp_path, {"good/a": b"1", "bad/m.zip": b"not a zip"})

    result = run("good", "dest1", "bad", "dest2", cwd=tmp_path).fails(Exit.CORRUPT)

    result.left_unpublished(tmp_path / "dest1").left_unpublished(tmp_path / "dest2")


@pytest.mark.parametrize(
    ("profile", "one_object", "from_a_bucket", "over_http"),
    [
        ("kserve", "m.bin", MEMBERS, MEMBERS),
        ("kfserving", "a/m.bin", {"m.tar.gz": ARCHIVE}, MEMBERS),
        ("rclone", "m.bin", {"m.tar.gz": ARCHIVE}, {"m.tar.gz": ARCHIVE}),
    ],
)
def test_each_profile_gives_its_images_layout(
    bucket: Bucket,
    tmp_path: Path,
    profile: str,
    one_object: str,
    from_a_bucket: dict[str, bytes],
    over_http: dict[str, bytes],
) -> None:
    bucket.put({"a/m.bin": b"1", "packed/m.tar.gz": ARCHIVE})
    remote = {
        "RCLONE_CONFIG_S3_TYPE": "s3",
        "RCLONE_CONFIG_S3_ENDPOINT": bucket.minio.url,
        "RCLONE_CONFIG_S3_ENV_AUTH": "true",
    }
    env = bucket.env() | {"STORAGE_COMPAT": profile} | (remote if profile == "rclone" else {})

    with FaultProxy(WebFile(ARCHIVE)) as web:
        pairs = (
            bucket.uri("a/m.bin"),
            "object",
            bucket.uri("packed"),
            "bucket",
            f"{web.url}/m.tar.gz",
            "http",
        )
        run(*pairs, env=env, cwd=tmp_path).ok()

    assert tree(tmp_path / "object") == {one_object: b"1"}
    assert tree(tmp_path / "bucket") == from_a_bucket
    assert tree(tmp_path / "http") == over_http


def test_the_unpack_switch_beats_the_profile(tmp_path: Path, dest: Path) -> None:
    run("--compat", "kfserving", "--unpack", write_tree(tmp_path / "source", {"m.tgz": ARCHIVE}), dest).ok()

    assert tree(dest) == MEMBERS
