"""Weights of an earlier upload never hide those that were uploaded last."""

import pytest

from initializer.layout.weights import superseded
from initializer.pipeline.wait import StoredFile, group_by_upload
from tests.layout.samples import STATE_DICT, XGBOOST_BINARY, XGBOOST_JSON
from tests.pipeline.dated import DAY, put_earlier, sharded_model, shards, weights
from tests.support.command import manifest, tree
from tests.support.warm import forked

NEW = sharded_model(2)
STALE = {"model.safetensors": weights(1)}
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "options", [(), ("--server", "transformers", "--only-needed")], ids=["plain", "server"]
)
def test_last_months_file_is_left_out_of_yesterdays_shards(bucket, dest, tmp_path, options):
    put_earlier(bucket, STALE, 30 * DAY)
    put_earlier(bucket, NEW, DAY)
    lock, locked = tmp_path / "lock", tmp_path / "locked"

    forked(bucket.uri("m"), dest, *options, env=bucket.env()).ok("leaving out older weights")
    forked(bucket.uri("m"), dest, *options, env=bucket.env()).ok("is up to date")
    forked("lock", bucket.uri("m"), *options, "-o", lock, env=bucket.env()).ok()
    forked(bucket.uri("m"), locked, *options, "--lock", lock, env=bucket.env()).ok()

    assert tree(dest) == tree(locked) == NEW
    assert manifest(dest)["sources"][0]["skipped"] == ["model.safetensors"]


def test_an_update_removes_the_file_that_has_become_a_leftover(bucket, dest):
    put_earlier(bucket, STALE, 30 * DAY)
    forked(bucket.uri("m"), dest, env=bucket.env()).ok()
    put_earlier(bucket, NEW, DAY)

    forked(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert tree(dest) == NEW


def test_two_formats_from_one_upload_both_stay(bucket, dest):
    files = STALE | {"pytorch_model.bin": STATE_DICT}
    put_earlier(bucket, files, DAY)

    forked(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert tree(dest) == files


def test_older_weights_land_if_the_patterns_ask_for_them(bucket, dest):
    put_earlier(bucket, STALE, 30 * DAY)
    put_earlier(bucket, NEW, DAY)

    forked(bucket.uri("m"), dest, "--allow-patterns", "model.safetensors", env=bucket.env()).ok()

    assert tree(dest) == STALE


@pytest.mark.parametrize(
    ("content", "left"),
    [(XGBOOST_JSON, {"model.json"}), (b'{"owner": "a"}', {"model.bst", "model.json"})],
    ids=["model", "description"],
)
def test_model_json_replaces_a_booster_only_if_it_is_one(bucket, dest, content, left):
    put_earlier(bucket, {"model.bst": XGBOOST_BINARY}, 30 * DAY)
    put_earlier(bucket, {"model.json": content}, DAY)

    forked(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert set(tree(dest)) == left


@pytest.mark.parametrize(
    ("old", "new", "hiding"),
    [
        ([*shards(1), INDEX], ["model.safetensors"], [*shards(1), INDEX]),
        ([*shards(1), INDEX], [*shards(1, 2)], [*shards(1)]),
        ([*shards(1), INDEX], ["pytorch_model.bin"], [*shards(1), INDEX]),
        (["a/adapter_model.safetensors"], ["a/adapter_model.bin"], ["a/adapter_model.safetensors"]),
        (["model.joblib"], ["model.pkl"], ["model.joblib"]),
        (["model.joblib", "model-settings.json"], ["model.pkl"], []),
        (["pytorch_model.bin"], ["model.safetensors"], []),
        (["model.safetensors"], [*shards(1)][:2], []),
        ([*shards(1)][:2], [*shards(1)][2:], []),
        (["a/model.safetensors"], ["b/pytorch_model.bin"], []),
        (["model.safetensors"], ["model.fp16.safetensors"], []),
    ],
)
def test_only_what_a_loader_would_open_first_is_superseded(old, new, hiding):
    assert superseded(old, new) == set(hiding)


@pytest.mark.parametrize(
    ("config", "dates", "uploads"),
    [
        (0, [250, 500, 750, 800], 1),
        (0, [0, 250, 500, 750], 1),
        (0, [990, 1000, 980, 200], 1),
        (0, [500, 510, 1000, 600], 1),
        (1500, [1750, 500, 750, 800], 2),
        (1400, [990, 1000, 980, 1600], 2),
        (DAY, [DAY + 250, 1, 1, 1], 2),
    ],
    ids=[
        "in-turn",
        "dated-at-their-start",
        "at-once",
        "two-at-a-time",
        "overwrite",
        "parallel-overwrite",
        "next-day",
    ],
)
def test_a_slow_upload_of_large_shards_is_told_from_an_overwrite(config, dates, uploads):
    sizes = (5 * 10**9,) * 3 + (10**9,)
    files = [StoredFile(config, "config.json", 700), *map(StoredFile, dates, shards(1, 4), sizes)]

    assert min(2, len(group_by_upload(files))) == uploads
    assert all(file.date >= config for file in group_by_upload(files)[-1])
