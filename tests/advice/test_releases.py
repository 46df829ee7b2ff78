"""Advice about a release that is unfinished, damaged or replaced works when it is followed."""

import json
import shutil
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.pipeline.released import POINTER, digest_of, hex_of, stored
from tests.support.command import Exit, tree
from tests.support.minio import Bucket, allow
from tests.support.proxy import Call, FaultProxy
from tests.support.webhdfs import WebHdfs
from tests.support.wire import is_pointer

pytestmark = pytest.mark.usefixtures("no_pauses")

MISSING, MISMATCH = Exit.NOT_FOUND, Exit.MISMATCH
NEXT = MODEL | {"notes.txt": b"next"}
OWN, LOCK = f"releases/{hex_of(MODEL)}", f"locks/{hex_of(MODEL)}.json"
WEIGHTS = f"{OWN}/sub/weights.bin"
BY_NAME = {"SRC": f"$tmp/iris/{OWN}"}


def push(scene: Scene, files: dict = MODEL) -> None:
    scene.put(files)
    scene.run("push $tmp/model $tmp/iris").ok()


def without(*paths: str) -> dict:
    return {"DO": lambda scene: [(scene.tmp / "iris" / path).unlink() for path in paths]}


def delete_and_push(scene: Scene) -> None:
    scene.apply(without(WEIGHTS))
    push(scene)


def lock_then_push(scene: Scene) -> None:
    scene.run("lock $tmp/iris -o $tmp/lock").ok()
    push(scene, NEXT)


def copy_elsewhere(scene: Scene) -> None:
    """A directory with a release's name, which no push wrote."""
    shutil.copytree(scene.tmp / "model", scene.tmp / "copy" / OWN)
    scene.src = f"$tmp/copy/{OWN}"


def lock_the_copy(scene: Scene) -> None:
    scene.run("lock $tmp/model -o $tmp/lock").ok()


PUSHED, ANOTHER = {"DO": push}, {"DO": lambda scene: push(scene, NEXT)}
EDITED = {f"$tmp/iris/{WEIGHTS}": "WEIGHTS"}
MOVED_ON = {"DO": lock_then_push, "STORAGE_EXPECT_DIGEST": digest_of(MODEL)}
ON_A_VOLUME = [
    row(MISSING, "let the push finish or run it again, and", without(POINTER, LOCK), PUSHED),
    row(MISSING, "let the push finish or run it again. If", without(POINTER, LOCK) | BY_NAME, PUSHED),
    row(MISSING, "give --lock", {"DO": copy_elsewhere}, {"DO": lock_the_copy, "STORAGE_LOCK": "$tmp/lock"}),
    row(MISSING, "or --expect-digest", {"DO": copy_elsewhere}, {"STORAGE_EXPECT_DIGEST": digest_of(MODEL)}),
    row(MISSING, "push the model again. If", without(LOCK), PUSHED),
    row(Exit.CORRUPT, "push the model again", {f"$tmp/iris/{LOCK}": "{"}, PUSHED),
    row(Exit.CORRUPT, "push the model, or", {f"$tmp/iris/{POINTER}": "{"}, PUSHED),
    row(MISMATCH, "and push the model again", without(WEIGHTS), PUSHED),
    row(MISMATCH, "delete any changed file from the release", EDITED, {"DO": delete_and_push}),
    row(MISMATCH, "or push another release", EDITED, ANOTHER, NEXT),
    row(MISMATCH, "update the digest", MOVED_ON, {"STORAGE_EXPECT_DIGEST": digest_of(NEXT)}, NEXT),
    row(MISMATCH, "To stay on one release, give its URI", MOVED_ON, BY_NAME),
    row(MISMATCH, "or --lock", MOVED_ON, {"STORAGE_LOCK": "$tmp/lock"}),
]


@pytest.fixture
def pushed(tmp_path: Path) -> Scene:
    scene = local_scene(tmp_path)
    push(scene)
    scene.src = "$tmp/iris"
    return scene


@pytest.mark.parametrize("case", ON_A_VOLUME)
def test_advice_on_a_release(case: Row, pushed: Scene) -> None:
    pushed.follow(case)


def test_a_prefix_that_is_being_copied_is_waited_for(
    pushed: Scene, bucket: Bucket, proxy: FaultProxy
) -> None:
    objects = tree(pushed.tmp / "iris")
    bucket.put({POINTER: objects[POINTER]}, "iris")
    pushed.src, pushed.env = bucket.uri("iris"), bucket.env(proxy.url)

    def copy_later(_: Scene) -> None:
        proxy.add(Call(lambda _: bucket.put(objects, "iris")), is_pointer, skip=2)

    waiting = {"DO": copy_later, "STORAGE_WAIT": 60}
    pushed.follow(Row(MISSING, "give STORAGE_WAIT long enough", {}, waiting, None))


def test_a_source_that_cannot_follow_a_pointer_takes_one_release(pushed: Scene, front: FaultProxy) -> None:
    front.upstream = hdfs = WebHdfs()
    hdfs.write({f"/iris/{path}": content for path, content in tree(pushed.tmp / "iris").items()})
    pushed.src, pushed.env = "hdfs://iris", {"HDFS_SECRET_DIR": "$tmp/secret"}
    pushed.apply({"$tmp/secret/HDFS_NAMENODE": front.url})

    one = {"SRC": f"{pushed.src}/{OWN}"}
    pushed.follow(Row(Exit.BAD_CONFIG, "give the URI of one directory in releases/", {}, one, None))


def reading(*prefixes: str) -> dict:
    """The bucket's policy lets anyone list the release, and read below these prefixes."""

    def set_policy(scene: Scene) -> None:
        name = scene.store.name
        listing = allow("s3:ListBucket", name, StringLike={"s3:prefix": [f"iris/{OWN}/*"]})
        rights = [allow("s3:GetObject", f"{name}/iris/{prefix}/*") for prefix in prefixes]
        statements = [right | {"Principal": {"AWS": ["*"]}} for right in (listing, *rights)]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        scene.store.minio.client.put_bucket_policy(Bucket=name, Policy=policy)

    return {"DO": set_policy}


def half_pushed(scene: Scene) -> None:
    scene.store.delete(f"iris/{WEIGHTS}", f"iris/{LOCK}")
    scene.apply(reading(OWN))


WITH_FEW_RIGHTS = [
    row(MISMATCH, "let the push finish", {"DO": half_pushed}, {"FILES": MODEL}),
    row(
        MISMATCH,
        "To filter a release, allow reading the locks/",
        reading(OWN) | {"STORAGE_ALLOW_PATTERNS": "*.txt"},
        reading(OWN, "locks"),
        {"notes.txt": b"text"},
    ),
]


@pytest.mark.parametrize("case", WITH_FEW_RIGHTS)
def test_advice_on_a_release_whose_lock_is_denied(case: Row, bucket: Bucket, tmp_path: Path) -> None:
    uri, env = bucket.uri(f"iris/{OWN}"), {"AWS_ENDPOINT_URL": bucket.minio.url}

    Scene(tmp_path, uri, env, lambda m: bucket.put(stored(m), "iris"), store=bucket).follow(case)
