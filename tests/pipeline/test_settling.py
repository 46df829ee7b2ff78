"""An upload in progress is waited for with no option set, and nothing else is."""

import os
import time

import pytest

from tests.pipeline.dated import DAY, put_earlier, sharded_model, shards, weights
from tests.support.command import Exit, published, run, start, tree, write_tree
from tests.support.minio import allow, is_listing
from tests.support.proxy import Call
from tests.support.tools import wait_until
from tests.support.warm import forked

OLD, NEW = sharded_model(1), sharded_model(2)
FIRST, SECOND, LAST = shards(1)
# So that a slow machine does not end a wait that a test means to end.
PATIENT = {"STORAGE_SETTLE": 600}


def without(files, *paths):
    return {path: content for path, content in files.items() if path not in paths}


def until_waiting(running, dest, reason):
    wait_until(lambda: "in progress" in running.output or running.finished, "the run to wait")
    assert not running.finished, running.output
    assert reason in running.output
    assert published(dest) == {}


def lands_at_once(bucket, dest, *options, env=None):
    result = forked(bucket.uri("m"), dest, *options, env=bucket.env() | (env or {})).ok()
    assert "waiting" not in result.output
    return tree(dest)


def test_an_overwrite_is_waited_for_by_an_identity_that_only_reads(bucket, dest):
    reader = bucket.minio.add_user(
        [allow("s3:GetObject", f"{bucket.name}/*"), allow("s3:ListBucket", bucket.name)]
    )
    put_earlier(bucket, OLD, DAY)
    bucket.put(without(NEW, SECOND, LAST), "m")

    with start(bucket.uri("m"), dest, env=bucket.env() | reader.env()) as running:
        until_waiting(running, dest, SECOND)
        bucket.put(NEW, "m")
        running.wait().ok()

    assert tree(dest) == NEW


def test_an_overwrite_that_begins_during_the_download_is_waited_for(bucket, proxy, dest):
    put_earlier(bucket, OLD, DAY)
    proxy.add(Call(lambda _: bucket.put({FIRST: NEW[FIRST]}, "m")), is_listing, skip=1)

    with start(bucket.uri("m"), dest, env=bucket.env(proxy.url)) as running:
        until_waiting(running, dest, SECOND)
        bucket.put(NEW, "m")
        running.wait().ok()

    assert tree(dest) == NEW


def test_an_overwrite_on_a_volume_is_waited_for(tmp_path, dest):
    source = write_tree(tmp_path / "m", OLD)
    for path in without(OLD, FIRST):
        os.utime(source / path, (time.time() - DAY,) * 2)

    forked(source, dest, "--wait", 0.1).fails(Exit.SOURCE_CHANGED, SECOND, "Fix:").left_unpublished(dest)


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ([LAST], "1 of the 3 shards"),
        ([*shards(1)], "index.json"),
        ([*without(NEW, "config.json")], "no weights"),
    ],
    ids=["a-shard", "every-shard", "all-but-the-config"],
)
def test_a_first_upload_is_waited_for(bucket, dest, later, reason):
    bucket.put(without(NEW, *later), "m")

    with start(bucket.uri("m"), dest, "--server", "transformers", env=bucket.env() | PATIENT) as running:
        until_waiting(running, dest, reason)
        bucket.put(NEW, "m")
        running.wait().ok()

    assert tree(dest) == NEW


def test_a_model_that_its_server_would_refuse_is_given_time_for_its_last_file(bucket, dest):
    bucket.put(without(NEW, "vocab.txt"), "m")

    with start(bucket.uri("m"), dest, "--server", "huggingface", env=bucket.env() | PATIENT) as running:
        until_waiting(running, dest, "tokenizer")
        bucket.put({"vocab.txt": NEW["vocab.txt"]}, "m")
        running.wait().ok()

    assert tree(dest) == NEW


def test_new_weights_wait_for_the_labels_that_follow_them(bucket, dest):
    put_earlier(bucket, {"a.bin": b"old", "labels.txt": b"old"}, DAY)
    bucket.put({"m/a.bin": b"new"})

    with start(bucket.uri("m"), dest, env=bucket.env() | PATIENT) as running:
        until_waiting(running, dest, "labels.txt")
        bucket.put({"m/labels.txt": b"new"})
        running.wait().ok()

    assert tree(dest) == {"a.bin": b"new", "labels.txt": b"new"}


@pytest.mark.parametrize("is_update", [True, False], ids=["update", "first-upload"])
def test_a_multipart_upload_is_waited_for_long_after_the_last_whole_file(bucket, dest, is_update):
    if is_update:
        put_earlier(bucket, {"model.safetensors": weights(1)}, 30 * DAY)
    put_earlier(bucket, {"labels.txt": b"new"}, 3600 if is_update else 300)
    client, target = bucket.minio.plain_client, {"Bucket": bucket.name, "Key": "m/model.safetensors"}
    target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]
    part = client.upload_part(**target, PartNumber=1, Body=weights(2))

    with start(bucket.uri("m"), dest, env=bucket.env()) as running:
        until_waiting(running, dest, "multipart upload of model.safetensors")
        client.complete_multipart_upload(
            **target, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": part["ETag"]}]}
        )
        running.wait().ok()

    assert tree(dest) == {"labels.txt": b"new", "model.safetensors": weights(2)}


def test_a_settled_model_is_not_delayed_by_an_upload_that_has_replaced_nothing(bucket, dest):
    put_earlier(bucket, OLD, DAY)
    bucket.minio.client.create_multipart_upload(Bucket=bucket.name, Key=f"m/{FIRST}")

    assert lands_at_once(bucket, dest) == OLD


def test_a_slow_first_upload_that_is_whole_is_not_delayed(bucket, dest):
    for age, (path, content) in zip((12, 9, 6, 3, 0, 0), NEW.items(), strict=True):
        put_earlier(bucket, {path: content}, age)

    assert lands_at_once(bucket, dest) == NEW


def test_a_shard_that_was_repaired_yesterday_delays_nothing(bucket, dest):
    put_earlier(bucket, without(OLD, SECOND), 30 * DAY)
    put_earlier(bucket, {SECOND: OLD[SECOND]}, DAY)
    bucket.put({"m/README.md": b"edited just now"})

    assert lands_at_once(bucket, dest) == OLD | {"README.md": b"edited just now"}


def test_a_shard_that_was_repaired_just_now_lands_once_the_store_is_quiet(bucket, dest):
    put_earlier(bucket, OLD, DAY)
    bucket.put({SECOND: NEW[SECOND]}, "m")

    forked(bucket.uri("m"), dest, "--settle", 1, env=bucket.env()).ok()

    assert tree(dest) == OLD | {SECOND: NEW[SECOND]}


def test_an_upload_that_was_abandoned_is_refused_without_a_wait(bucket, dest):
    put_earlier(bucket, without(OLD, LAST), DAY / 2)

    assert (
        "waiting" not in forked(bucket.uri("m"), dest, env=bucket.env()).fails(Exit.BAD_LAYOUT, LAST).output
    )


def test_shards_that_the_patterns_leave_out_are_not_waited_for(bucket, dest):
    put_earlier(bucket, OLD, DAY)
    bucket.put({FIRST: NEW[FIRST]}, "m")

    assert lands_at_once(bucket, dest, "--allow-patterns", "vocab.txt") == {"vocab.txt": b"a"}


def test_a_guess_never_fails_a_run(bucket, dest):
    put_earlier(bucket, OLD, DAY)
    bucket.put({"m/vocab.txt": b"edited"})
    run(bucket.uri("m"), dest, "--settle", 0, env=bucket.env()).ok()
    digest = run("verify", dest, "--json").json()["digest"]

    other = dest.with_name("other")
    forked(bucket.uri("m"), other, "--wait", 0.5, "--expect-digest", digest, env=bucket.env() | PATIENT).ok()

    assert tree(other) == OLD | {"vocab.txt": b"edited"}


def test_a_locked_version_is_not_delayed_by_the_upload_of_the_next(bucket, dest, tmp_path):
    bucket.enable_versioning()
    put_earlier(bucket, OLD, DAY)
    forked("lock", bucket.uri("m"), "-o", tmp_path / "lock", env=bucket.env()).ok()
    bucket.put({FIRST: NEW[FIRST]}, "m")

    assert lands_at_once(bucket, dest, "--lock", tmp_path / "lock") == OLD


@pytest.mark.parametrize("path", ["m", "m/a.bin"], ids=["directory", "single-object"])
def test_a_marker_older_than_the_model_ends_no_upload(bucket, dest, path):
    put_earlier(bucket, {"a.bin": b"old", "labels.txt": b"old", "_SUCCESS": b""}, 7 * DAY)
    bucket.put({"m/a.bin": b"new"})
    command = (bucket.uri(path), dest, "--wait-marker", "_SUCCESS")

    forked(*command, env=bucket.env()).fails(Exit.NOT_FOUND, "_SUCCESS is older").left_unpublished(dest)
    bucket.put({"m/_SUCCESS": b""})
    assert "waiting" not in forked(*command, env=bucket.env()).ok().output


def test_an_old_marker_does_not_refuse_a_model_that_has_long_been_left_alone(bucket, dest):
    put_earlier(bucket, {"_SUCCESS": b""}, 7 * DAY)
    put_earlier(bucket, NEW, DAY)

    assert lands_at_once(bucket, dest, "--wait-marker", "_SUCCESS") == NEW
