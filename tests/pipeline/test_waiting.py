"""--wait and --wait-marker: a pod that starts before its upload ends."""

import json

from tests.support.command import Exit, manifest, published, run, start, tree, write_tree
from tests.support.minio import allow, is_listing
from tests.support.proxy import Call
from tests.support.samples import tar_of
from tests.support.tools import wait_until

WAIT = ("--wait", 60)
MARKED = (*WAIT, "--wait-marker", "_SUCCESS")


def until_waiting(running, reason=""):
    wait_until(lambda: "waiting up to" in running.output or running.finished, "the run to wait")
    assert not running.finished, running.output
    assert reason in running.output


def test_nothing_lands_before_the_marker_which_is_not_part_of_the_model(bucket, dest):
    bucket.put({"m/a.bin": b"first"})

    with start(bucket.uri("m"), dest, *MARKED, env=bucket.env()) as running:
        until_waiting(running, "_SUCCESS")
        assert published(dest) == {}
        bucket.put({"m/b.bin": b"second"})
        bucket.put({"m/_SUCCESS": b""})
        running.wait().ok()

    assert tree(dest) == {"a.bin": b"first", "b.bin": b"second"}


def test_a_marker_beside_an_archive_lets_it_be_unpacked(bucket, tmp_path):
    bucket.put({"m/model.tar": tar_of({"a.bin": b"packed"})})

    with start(bucket.uri("m/model.tar"), tmp_path / "one", *MARKED, env=bucket.env()) as running:
        until_waiting(running, "_SUCCESS")
        bucket.put({"m/_SUCCESS": b""})
        running.wait().ok()
    run(bucket.uri("m"), tmp_path / "all", *MARKED, env=bucket.env()).ok()

    assert tree(tmp_path / "one") == tree(tmp_path / "all") == {"a.bin": b"packed"}


def test_with_no_marker_the_listing_must_hold_still(bucket, proxy, dest):
    bucket.put({"m/a.bin": b"first"})
    for skip, name in ((1, "b.bin"), (2, "c.bin")):
        proxy.add(Call(lambda _, name=name: bucket.put({f"m/{name}": b"later"})), when=is_listing, skip=skip)

    run(bucket.uri("m"), dest, *WAIT, env=bucket.env(proxy.url)).ok()

    assert sorted(tree(dest)) == ["a.bin", "b.bin", "c.bin"]


def test_an_identity_that_cannot_list_waits_through_the_403_for_a_missing_key(bucket, dest):
    reader = bucket.minio.add_user([allow("s3:GetObject", f"{bucket.name}/*")])

    with start(bucket.uri("model.bin"), dest, *WAIT, env=bucket.env() | reader.env()) as running:
        until_waiting(running)
        bucket.put({"model.bin": b"arrived"})
        running.wait().ok()

    assert tree(dest) == {"model.bin": b"arrived"}


def test_a_shard_that_its_index_names_is_waited_for(dest, tmp_path):
    index = {"weight_map": {"a": "model-1.bin", "b": "model-2.bin"}}
    files = {"pytorch_model.bin.index.json": json.dumps(index).encode(), "model-1.bin": b"1", "_SUCCESS": b""}
    source = write_tree(tmp_path / "m", files)

    with start(source, dest, *MARKED) as running:
        until_waiting(running, "model-2.bin")
        write_tree(tmp_path, {"next": b"2"}).joinpath("next").rename(source / "model-2.bin")
        (source / "_SUCCESS").touch()
        running.wait().ok()

    assert tree(dest)["model-2.bin"] == b"2"


def test_the_expected_digest_is_waited_for(bucket, dest, tmp_path):
    new = {"a.bin": b"new", "b.bin": b"new too"}
    run(write_tree(tmp_path / "trained", new), tmp_path / "reference").ok()
    bucket.put({"m/a.bin": b"old"})
    digest = manifest(tmp_path / "reference")["digest"]

    with start(bucket.uri("m"), dest, *WAIT, "--expect-digest", digest, env=bucket.env()) as running:
        until_waiting(running, digest)
        bucket.put(new, "m")
        running.wait().ok()

    assert tree(dest) == new


def test_the_wait_ends_with_the_cause(bucket, dest):
    bucket.put({"m/a.bin": b"first"})

    result = run(bucket.uri("m"), dest, "--wait", 0.5, "--wait-marker", "_SUCCESS", env=bucket.env())

    result.fails(Exit.NOT_FOUND, "_SUCCESS", "waited 0.5 s")
    assert list(dest.iterdir()) == []


def test_a_marker_is_required_even_with_no_wait(dest, tmp_path):
    source = write_tree(tmp_path / "m", {"a.bin": b"first"})

    run(source, dest, "--wait-marker", "_SUCCESS").fails(Exit.NOT_FOUND, "_SUCCESS")
