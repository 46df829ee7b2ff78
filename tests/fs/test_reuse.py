"""A rerun or a cache hit ends as a fresh run would, and downloads no more than that takes.

samples/release-0.1.0 holds destinations and a cache that this release wrote from a DatedStore with OBJECTS.
"""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import initializer
from tests.fs.dated_store import DatedStore, env_for, is_read
from tests.support.command import MANIFEST, Exit, manifest, manifest_files, published, tree
from tests.support.proxy import FaultProxy, Flip
from tests.support.quick import quick
from tests.support.samples import digests, tar_of

SAMPLES = Path(__file__).with_name("samples") / "release-0.1.0"
FILES = {"a.txt": b"first\n", "sub/b.txt": b"second\n"}
OBJECTS = {f"m/{path}": data for path, data in FILES.items()} | {
    "m.tar.gz": (SAMPLES / "m.tar.gz").read_bytes()
}
DIRECTORY, ARCHIVE = "s3://odd/m/", "s3://odd/m.tar.gz"


class Site:
    def __init__(self, store: DatedStore, proxy: FaultProxy) -> None:
        self.store, self.proxy = store, proxy

    def run(self, uri: str, dest: Path, **settings: object):
        self.proxy.forget()
        return quick(
            uri, dest, env_for(self.proxy.url) | {f"STORAGE_{k.upper()}": v for k, v in settings.items()}
        )

    def reads(self, uri: str, dest: Path, **settings: object) -> int:
        self.run(uri, dest, **settings).ok()
        return len(self.proxy.seen(is_read))


@pytest.fixture
def site():
    with FaultProxy(store := DatedStore(dict(OBJECTS))) as proxy:
        yield Site(store, proxy)


def sample(name: str, tmp_path: Path) -> Path:
    return shutil.copytree(SAMPLES / name, tmp_path / name, copy_function=shutil.copy)


def verification(dest: Path) -> set[str]:
    return {file["verified_by"] for file in manifest_files(dest).values()}


@pytest.mark.parametrize("packed", [False, True], ids=["files", "archive"])
def test_an_overwrite_that_keeps_its_etag_is_seen_by_its_date(site, tmp_path, dest, packed):
    uri, key = ("s3://odd/x.tar", "x.tar") if packed else ("s3://odd/x/", "x/a")
    site.store.etag, cache = "constant", tmp_path / "cache"

    def upload(content: bytes) -> None:
        site.store.objects[key] = tar_of({"a": content}) if packed else content
        site.store.date += timedelta(seconds=1)

    upload(b"old")
    assert [site.reads(uri, directory, cache=cache) for directory in (dest, dest, tmp_path / "warm")] == [
        1,
        0,
        0,
    ]
    upload(b"new")

    assert site.reads(uri, tmp_path / "other", cache=cache) == site.reads(uri, dest) == 1
    assert tree(dest) == tree(tmp_path / "other") == {"a": b"new"}


@pytest.mark.parametrize("uri", ["s3://odd/x/", "s3://odd/x.tar"])
def test_bytes_taken_with_no_md5_are_checked_by_a_run_with_it(site, dest, uri):
    site.store.objects |= {"x/a": bytes(600), "x.tar": tar_of({"a": bytes(600)})}
    site.proxy.add(Flip(at=599), is_read)
    site.reads(uri, dest, md5=False)
    assert tree(dest) != {"a": bytes(600)}

    assert [site.reads(uri, dest), site.reads(uri, dest), site.reads(uri, dest, md5=False)] == [1, 0, 0]

    assert (tree(dest), verification(dest)) == ({"a": bytes(600)}, {"md5"})


def test_files_with_no_checksum_are_kept_across_an_update_unless_one_is_required(site, tmp_path, dest):
    site.store.etag, cache = "constant", tmp_path / "cache"
    site.reads(DIRECTORY, dest, cache=cache)
    site.store.objects["m/added"] = b"1"

    assert site.reads(DIRECTORY, dest, cache=cache) == 1
    assert not site.proxy.seen(lambda request: request.path.endswith("a.txt"))
    for directory in (dest, tmp_path / "warm"):
        site.run(DIRECTORY, directory, cache=cache, require_checksum=True).fails(Exit.CORRUPT, "checksum")
    assert published(dest) == FILES | {"added": b"1"}


def test_a_damaged_file_with_no_checksum_does_not_fail_a_digest_that_a_fresh_run_meets(site, tmp_path, dest):
    site.store.etag = "constant"
    site.reads(DIRECTORY, tmp_path / "fresh")
    digest = initializer.read_manifest(tmp_path / "fresh").digest
    site.proxy.add(Flip(at=1), is_read)
    site.reads(DIRECTORY, dest)

    site.reads(DIRECTORY, dest, expect_digest=digest)

    assert tree(dest) == FILES


@pytest.mark.parametrize(
    ("name", "uri", "etag", "reads", "label"),
    [
        ("files", DIRECTORY, None, 0, "md5"),
        ("archive", ARCHIVE, None, 0, "md5"),
        ("unchecked", DIRECTORY, "constant", 0, "size-only"),
        ("no-md5", DIRECTORY, None, 2, "md5"),
    ],
)
def test_a_destination_of_the_first_release_saves_the_download(site, tmp_path, name, uri, etag, reads, label):
    site.store.etag, dest = etag, sample(name, tmp_path)

    assert site.reads(uri, dest) == reads

    assert (tree(dest), verification(dest)) == (FILES, {label})
    assert {file["modified"] for file in manifest_files(dest).values()} == {site.store.date.timestamp()}


@pytest.mark.parametrize(("etag", "label"), [(None, "md5"), ("constant", "size-only")])
def test_a_cache_of_the_first_release_saves_the_download(site, tmp_path, dest, etag, label):
    site.store.etag = etag

    assert site.reads(DIRECTORY, dest, cache=sample("cache", tmp_path)) == 0

    assert (tree(dest), verification(dest)) == (FILES, {label})


def test_what_the_first_release_stored_is_not_used_for_an_object_written_since(site, tmp_path):
    dest, cache = sample("unchecked", tmp_path), sample("cache", tmp_path)
    site.store.etag, site.store.date = "constant", datetime.now(UTC) + timedelta(seconds=5)
    site.store.objects["m/a.txt"] = b"FIRST\n"

    site.reads(DIRECTORY, dest, cache=cache)

    assert tree(dest) == FILES | {"a.txt": b"FIRST\n"}


def test_files_are_found_among_many_records(site, dest):
    files = {f"{number % 7}/{number}": b"%d" % number for number in range(100)}
    site.store.objects |= {f"x/{path}": data for path, data in files.items()}
    site.reads("s3://odd/x/", dest)
    site.store.objects["x/3/3"] = b"changed"

    assert site.reads("s3://odd/x/", dest) == 1

    assert digests(tree(dest)) == digests(files | {"3/3": b"changed"})


@pytest.mark.parametrize("writer", ["this release", "an earlier release"])
def test_a_file_whose_checksum_was_waived_is_fetched_again(site, dest, writer):
    site.proxy.add(Flip(at=1), is_read)
    site.reads(DIRECTORY, dest, md5=False)
    waived = manifest(dest) | {"md5": True}
    if writer == "this release":
        waived["files"] = [file | {"version": None} for file in waived["files"]]
    else:
        waived["generator"] = "storage-initializer 0.1.9"
    (dest / MANIFEST).write_text(json.dumps(waived))

    assert site.reads(DIRECTORY, dest) == 2

    assert (tree(dest), verification(dest)) == (FILES, {"md5"})
