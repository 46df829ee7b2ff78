"""`lock`, --lock and --expect-digest: replicas that start days apart get the same bytes, or fail."""

import json

import pytest

from initializer import BadConfig
from initializer.policy.lockfile import parse_lock
from tests.support.command import MANIFEST, Exit, manifest, published, run, tree, write_tree
from tests.support.minio import is_download
from tests.support.proxy import Call
from tests.support.samples import MIB, digests, noise, tar_of

MODEL = {"config.txt": b"layers = 2", "weights/a.bin": b"first weights", "weights/b.bin": b"second weights"}


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "model.lock"


def write_lock(bucket, lock, *words):
    run("lock", *(words or [bucket.uri("m")]), "--output", lock, env=bucket.env()).ok()
    return json.loads(lock.read_text())


def test_a_lock_holds_versions_hashes_and_the_digest_of_a_run(bucket, dest):
    bucket.enable_versioning()
    bucket.put(MODEL, "m")

    written = run("lock", bucket.uri("m"), env=bucket.env()).ok().json()
    run(bucket.uri("m"), dest, "--expect-digest", written["sources"][0]["digest"], env=bucket.env()).ok()

    assert {file["path"]: file["sha256"] for file in written["files"]} == digests(MODEL)
    assert all(file["version"] and file["version_id"] for file in written["files"])
    assert tree(dest) == MODEL


def test_a_versioned_bucket_gives_the_locked_files_after_overwrites_deletions_and_additions(
    bucket, lock, dest
):
    files = MODEL | {"large.bin": noise(9 * MIB)}
    bucket.enable_versioning()
    bucket.put(files, "m")
    write_lock(bucket, lock)
    bucket.put({"weights/a.bin": b"retrained", "large.bin": noise(10 * MIB, 1), "new.txt": b"added"}, "m")
    bucket.delete("m/weights/b.bin")

    run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env()).ok("new.txt")

    assert digests(tree(dest)) == digests(files)


def test_a_versioned_bucket_gives_the_locked_files_after_all_are_deleted(bucket, lock, dest):
    bucket.enable_versioning()
    bucket.put(MODEL, "m")
    write_lock(bucket, lock)
    bucket.delete(*(f"m/{path}" for path in MODEL))

    run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env()).ok()

    assert tree(dest) == MODEL


def test_an_overwrite_during_a_locked_run_changes_nothing(bucket, proxy, lock, dest):
    bucket.enable_versioning()
    bucket.put(MODEL, "m")
    write_lock(bucket, lock)
    overwrite = Call(lambda _: bucket.put(dict.fromkeys(MODEL, b"newer"), "m"))
    rule = proxy.add(overwrite, when=is_download)

    run(bucket.uri("m"), dest, "--lock", lock, "--connections", 1, env=bucket.env(proxy.url)).ok()

    assert rule.hits == 1
    assert tree(dest) == MODEL


def test_a_locked_version_that_was_purged_is_named(bucket, lock, dest):
    bucket.enable_versioning()
    bucket.put(MODEL, "m")
    locked = next(file for file in write_lock(bucket, lock)["files"] if file["path"] == "weights/a.bin")
    bucket.put({"weights/a.bin": b"retrained"}, "m")
    bucket.minio.client.delete_object(Bucket=bucket.name, Key=locked["key"], VersionId=locked["version_id"])

    run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env()).fails(Exit.MISMATCH, "weights/a.bin")

    assert published(dest) == {}


def test_the_same_bytes_do_when_the_locked_version_is_gone(bucket, lock, dest):
    bucket.enable_versioning()
    bucket.put({"m/w.bin": b"weights"})
    (locked,) = write_lock(bucket, lock)["files"]
    bucket.put_parts("m/w.bin", [b"weights"])
    bucket.minio.client.delete_object(Bucket=bucket.name, Key="m/w.bin", VersionId=locked["version_id"])

    run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env()).ok()

    assert tree(dest) == {"w.bin": b"weights"}


@pytest.mark.parametrize("content", [b"FIRST WEIGHTS", b"longer than the first weights", None])
def test_a_plain_bucket_fails_naming_the_file_and_leaves_the_old_model(bucket, lock, dest, content):
    bucket.put(MODEL, "m")
    write_lock(bucket, lock)
    run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env()).ok()
    bucket.put({"m/weights/a.bin": content}) if content else bucket.delete("m/weights/a.bin")

    result = run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env())

    result.fails(Exit.MISMATCH, "weights/a.bin")
    assert "b.bin" not in result.output
    assert tree(dest) == MODEL


def test_a_model_published_without_the_lock_is_not_taken_for_the_locked_one(bucket, lock, dest):
    bucket.put(MODEL, "m")
    write_lock(bucket, lock)
    bucket.put({"m/weights/a.bin": b"FIRST WEIGHTS"})
    run(bucket.uri("m"), dest, env=bucket.env()).ok()

    run(bucket.uri("m"), dest, "--lock", lock, env=bucket.env()).fails(Exit.MISMATCH, "weights/a.bin")


def test_a_lock_in_a_bucket_holds_for_a_copy_of_the_model_elsewhere(bucket, lock, dest, tmp_path):
    write_lock(bucket, lock, write_tree(tmp_path / "trained", MODEL))
    bucket.put(MODEL, "mirror")
    bucket.put({"model.lock": lock.read_bytes()})

    run(bucket.uri("mirror"), dest, env=bucket.env() | {"STORAGE_LOCK": bucket.uri("model.lock")}).ok()

    assert tree(dest) == MODEL


def test_a_locked_archive_is_unpacked_and_a_rerun_fetches_nothing(bucket, proxy, lock, dest):
    bucket.enable_versioning()
    bucket.put({"m.tar.gz": tar_of(MODEL, "gz")})
    write_lock(bucket, lock, bucket.uri("m.tar.gz"))
    bucket.put({"m.tar.gz": tar_of({"other": b"model"}, "gz")})
    command = (bucket.uri("m.tar.gz"), dest, "--lock", lock)
    run(*command, env=bucket.env(proxy.url)).ok()
    proxy.forget()

    run(*command, env=bucket.env(proxy.url)).ok("up to date")

    assert tree(dest) == MODEL
    assert proxy.seen(is_download) == []


def test_one_lock_holds_several_pairs_in_their_order(bucket, lock, tmp_path):
    bucket.put({"base/w.bin": b"base", "lora/w.bin": b"lora"})
    write_lock(bucket, lock, bucket.uri("lora"), bucket.uri("base"))
    pairs = (bucket.uri("lora"), tmp_path / "z", bucket.uri("base"), tmp_path / "a")

    run(*pairs, "--lock", lock, env=bucket.env()).ok()
    run(*pairs[:2], "--lock", lock, env=bucket.env()).fails(Exit.BAD_CONFIG, "2 sources")

    assert (tree(tmp_path / "z"), tree(tmp_path / "a")) == ({"w.bin": b"lora"}, {"w.bin": b"base"})


@pytest.mark.parametrize("text", ["", "[]", '{"schema_version": 1}', '{"schema_version": 99}'])
def test_a_file_that_is_no_lock_is_refused(lock, dest, tmp_path, text):
    lock.write_text(text)

    run(write_tree(tmp_path / "m", MODEL), dest, "--lock", lock).fails(Exit.BAD_CONFIG, "model.lock")

    assert list(dest.iterdir()) == []


def test_a_wrong_digest_fails_and_names_what_differs_from_the_model_that_had_it(bucket, dest, tmp_path):
    bucket.put(MODEL, "m")
    run(bucket.uri("m"), dest, env=bucket.env()).ok()
    env = bucket.env() | {"STORAGE_EXPECT_DIGEST": manifest(dest)["digest"]}
    bucket.put({"m/weights/b.bin": b"retrained"})

    run(bucket.uri("m"), dest, env=env).fails(Exit.MISMATCH, "differ: weights/b.bin")
    run(bucket.uri("m"), tmp_path / "new", env=env).fails(Exit.MISMATCH, manifest(dest)["digest"])

    assert tree(dest) == MODEL
    assert not (tmp_path / "new" / MANIFEST).exists()


def test_a_wrong_digest_fails_even_where_the_model_is_up_to_date(dest, tmp_path):
    source = write_tree(tmp_path / "m", MODEL)
    run(source, dest).ok()

    run(source, dest, "--expect-digest", "sha256:" + "0" * 64).fails(Exit.MISMATCH)
    run("verify", dest, "--expect-digest", "sha256:" + "0" * 64).fails(Exit.MISMATCH)


def test_the_copy_in_tmpdir_is_private_and_is_removed(bucket, proxy, tmp_path):
    bucket.put({"m/a.bin": b"1"})
    (temporary := tmp_path / "tmp").mkdir()
    modes = []
    proxy.add(
        Call(lambda _: modes.extend(path.stat().st_mode & 0o777 for path in temporary.iterdir())), is_download
    )

    run("lock", bucket.uri("m"), env=bucket.env(proxy.url) | {"TMPDIR": temporary}).ok()

    assert (modes, list(temporary.iterdir())) == ([0o700], [])


def test_a_bad_line_in_a_list_of_checksums_is_named():
    with pytest.raises(BadConfig, match="line 2 is not a SHA-256"):
        parse_lock(f"{'0' * 64}  a.bin\n{'0' * 32}  b.bin\n".encode(), "SHA256SUMS")
