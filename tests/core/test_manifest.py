"""What the manifest says, and that docs/ publishes its schema."""

import hashlib
import json
import os
from pathlib import Path

import jsonschema

from tests.support.command import MANIFEST, manifest, run, write_tree
from tests.support.minio import Bucket
from tests.support.samples import tar_of
from tests.support.tools import ROOT

MODEL = {"a.bin": b"1", "sub/b.bin": b"22"}


def test_it_describes_each_file_and_fits_the_published_schema(bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL, "m")

    run(bucket.uri("m"), dest, env=bucket.env()).ok()

    described = manifest(dest)
    jsonschema.validate(described, json.loads((ROOT / "docs/manifest.schema.json").read_text()))
    assert described["schema_version"] == 1
    assert [source["uri"] for source in described["sources"]] == [bucket.uri("m")]
    assert (described["layout"]["kind"], described["layout"]["path"]) == ("tree", ".")
    for file, (path, content) in zip(described["files"], MODEL.items(), strict=True):
        assert (file["path"], file["key"], file["size"]) == (path, f"m/{path}", len(content))
        assert file["sha256"] == hashlib.sha256(content).hexdigest()
        assert hashlib.md5(content).hexdigest() in file["version"]
        assert file["verified_by"] == "crc32"
    assert sorted(os.listdir(dest)) == [MANIFEST, "a.bin", "sub"]


def test_one_object_is_a_file_layout(bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL)

    run(bucket.uri("sub/b.bin"), dest, env=bucket.env()).ok()

    assert (manifest(dest)["layout"]["kind"], manifest(dest)["layout"]["path"]) == ("file", "b.bin")


def test_the_digest_depends_on_paths_and_bytes_alone(bucket: Bucket, tmp_path: Path) -> None:
    bucket.put(MODEL, "m")
    sources = {
        "bucket": bucket.uri("m"),
        "archive": write_tree(tmp_path / "archive", {"m.tar": tar_of(dict(reversed(MODEL.items())))}),
        "edited": write_tree(tmp_path / "edited", MODEL | {"a.bin": b"2"}),
        "renamed": write_tree(tmp_path / "renamed", {"c.bin": b"1", "sub/b.bin": b"22"}),
    }

    run(
        *(word for name, uri in sources.items() for word in (uri, tmp_path / "out" / name)), env=bucket.env()
    ).ok()

    digest = {name: manifest(tmp_path / "out" / name)["digest"] for name in sources}
    assert digest["bucket"] == digest["archive"]
    assert len(set(digest.values())) == 3
