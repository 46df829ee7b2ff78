"""What an earlier release stored still opens, whole. The samples were written by those releases."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

import initializer
from initializer.core import documents
from initializer.core.release import POINTER, Pointer, parse_pointer
from initializer.core.types import Entry
from initializer.policy.lockfile import Lockfile, parse_lock
from initializer.transfer.cache.store import CacheStore, identity_of
from tests.formats.schemas import schema_of
from tests.support.command import Exit, manifest, run, tree, write_tree

SAMPLES = Path(__file__).with_name("samples")
MANIFESTS = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("manifest-*")), ids=lambda path: path.name)
LOCKS = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("lock-*.json")), ids=lambda path: path.name)
RELEASES = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("release-*")), ids=lambda path: path.name)
REPOSITORY = {
    "echo/config.pbtxt": b'backend: "python"\n',
    "echo/1/model.py": b"VERSION = 1\n",
    "echo/2/model.py": b"VERSION = 2\n",
}


def holds(read, stored):
    """Whether everything that was stored was read. Later releases may add fields."""
    if isinstance(stored, dict):
        return all(name in read and holds(read[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@MANIFESTS
def test_a_manifest_is_read_whole_and_verifies(sample):
    read = json.loads(documents.to_json(initializer.read_manifest(sample)))

    assert holds(read, manifest(sample))
    jsonschema.validate(manifest(sample), schema_of(initializer.Manifest))
    run("verify", sample).ok()


@MANIFESTS
def test_a_manifest_still_says_which_files_an_update_removes(sample, tmp_path):
    dest = write_tree(shutil.copytree(sample, tmp_path / "dest"), {"theirs.txt": b"not ours"})

    run(write_tree(tmp_path / "next", {"w.bin": b"new"}), dest).ok()

    assert tree(dest) == {"w.bin": b"new", "theirs.txt": b"not ours"}


@LOCKS
def test_a_lock_is_read_whole_and_holds_a_run(sample, bucket, tmp_path):
    stored = json.loads(sample.read_text())
    assert holds(json.loads(documents.to_json(parse_lock(sample.read_bytes(), sample.name))), stored)
    jsonschema.validate(stored, schema_of(Lockfile))
    bucket.put(REPOSITORY, "copy")

    run(bucket.uri("copy"), tmp_path / "one", "--lock", sample, env=bucket.env()).ok()
    bucket.put({"copy/echo/2/model.py": b"VERSION = 3\n"})
    changed = run(bucket.uri("copy"), tmp_path / "two", "--lock", sample, env=bucket.env())

    assert manifest(tmp_path / "one")["digest"] == stored["sources"][0]["digest"]
    changed.fails(Exit.MISMATCH, "echo/2/model.py")


@RELEASES
def test_a_released_prefix_is_read_whole_and_takes_another_push(sample, tmp_path, dest):
    data, name = (sample / POINTER).read_bytes(), shutil.copytree(sample, tmp_path / "name")
    assert holds(json.loads(documents.to_json(pointer := parse_pointer(data, POINTER))), json.loads(data))
    jsonschema.validate(json.loads(data), schema_of(Pointer))

    run(name, dest).ok()
    run("push", write_tree(tmp_path / "next", REPOSITORY | {"notes.txt": b"new"}), name).ok(
        "copied in the store"
    )

    assert tree(dest) == REPOSITORY
    listed = run("releases", name, "--json").ok().json()
    assert [release["source_digest"] for release in listed if not release["current"]] == [pointer.digest]


def test_a_cache_still_supplies_its_objects(tmp_path):
    store = CacheStore(str(shutil.copytree(SAMPLES / "cache-1", tmp_path / "cache")), limit=2**20)
    entry = Entry("", "repository/echo/1/model.py", 12, "13b3e883135ea3bd7b259dc65d174b5a")

    record = store.find(identity_of("http://127.0.0.1:12274/models", entry))

    assert record.verified_by == "crc32"
    assert store.copy_out(record, str(tmp_path / "copy"), executable=False)
    assert (tmp_path / "copy").read_bytes() == REPOSITORY["echo/1/model.py"]
