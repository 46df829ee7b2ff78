"""Advice about a store or a destination that changes during the run works when it is followed."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, no_faults, row
from tests.advice.test_local import sums
from tests.pipeline.dated import DAY, put_earlier, sharded_model, shards
from tests.support.command import Exit, write_tree
from tests.support.minio import Bucket, is_download, is_listing
from tests.support.proxy import Call, FaultProxy, Reply, Request, Rewrite

CHANGED, IN_THE_WAY = Exit.SOURCE_CHANGED, Exit.BAD_DESTINATION
OLD, NEW = sharded_model(1), sharded_model(2)
NEXT = MODEL | {"notes.txt": b"next"}


def before_each(when: Callable, act: Callable[[Scene, int], object]) -> dict:
    """Someone else acts before each such request. `act` is told how many came earlier."""

    def start(scene: Scene) -> None:
        counter = itertools.count()
        scene.apply(fault(Call(lambda _: act(scene, next(counter))), when))

    return {"DO": start}


def ends_with(files: dict) -> dict:
    def end(scene: Scene) -> None:
        no_faults(scene)
        scene.store.put(files)

    return {"DO": end}


def half_overwritten(scene: Scene) -> None:
    scene.store.delete(*(f"m/{path}" for path in MODEL))
    put_earlier(scene.store, OLD, DAY)
    scene.put(dict([next(iter(shards(2).items()))]))


def rewrite(key: str) -> Callable:
    return lambda scene, count: scene.store.put({key: b"version %d" % count})


def add_a_file(scene: Scene, count: int) -> None:
    scene.put(dict(list(LATE.items())[count : count + 1]))


def stale_node(scene: Scene) -> None:
    """Behind the endpoint is a node that has not heard of one file."""

    def omit(_: Request, reply: Reply) -> None:
        reply.body = re.sub(rb"<Contents><Key>m/notes.txt.*?</Contents>", b"", reply.body)

    scene.run().ok()
    scene.apply(fault(Rewrite(omit), is_listing))


def edit_during_an_update(scene: Scene) -> None:
    scene.run().ok()
    scene.put({"notes.txt": NEXT["notes.txt"]})
    scene.front.forget()
    # By the last listing, the run has decided which published files to keep.
    scene.front.add(
        Call(lambda _: write_tree(scene.tmp / "dest", {"sub/weights.bin": b"edit"})),
        lambda request: is_listing(request) and scene.front.seen(is_download),
    )


def delete_the_mutex(scene: Scene) -> None:
    scene.front.add(Call(lambda _: (scene.tmp / "dest/.initializer-lock").unlink()), is_download)


LATE = {f"{number}.txt": b"late" for number in range(6)}
RESTLESS = before_each(is_download, rewrite("m/notes.txt"))
HALF_DONE = {"DO": half_overwritten, "STORAGE_SETTLE": 600, "STORAGE_WAIT": 0.01}
CASES = [
    row(CHANGED, "let the upload finish", RESTLESS, ends_with({"m/notes.txt": b"next"}), NEXT),
    row(
        CHANGED,
        "upload each version to a path of its own",
        RESTLESS,
        {"DO": lambda scene: scene.store.put(MODEL, "v2"), "SRC": "s3://$bucket/v2"},
    ),
    row(
        CHANGED,
        "let the upload finish, or",
        HALF_DONE,
        {"FILES": NEW, "STORAGE_WAIT": 60},
        NEW,
    ),
    row(
        CHANGED,
        "let the upload end, and run again",
        before_each(is_download, rewrite("lock")) | {"STORAGE_LOCK": "s3://$bucket/lock"},
        ends_with({"lock": sums(MODEL)}),
    ),
    row(
        Exit.NOT_FOUND,
        "raise STORAGE_WAIT",
        before_each(is_listing, add_a_file) | {"STORAGE_WAIT": 0.001},
        {"STORAGE_WAIT": 60},
        MODEL | LATE,
    ),
    row(Exit.UNAVAILABLE, "a node of the store that is out of step", {"DO": stale_node}, {"DO": no_faults}),
    row(IN_THE_WAY, "run again", {"DO": edit_during_an_update}, {}, NEXT),
    row(IN_THE_WAY, "run it again", {"DO": delete_the_mutex}, {}),
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("no_pauses")
def test_advice_on_a_change(case: Row, tmp_path: Path, bucket: Bucket, proxy: FaultProxy) -> None:
    bucket.put({"lock": b"begun"})
    env, names = bucket.env(proxy.url), {"bucket": bucket.name}

    Scene(tmp_path, bucket.uri("m"), env, lambda m: bucket.put(m, "m"), names, proxy, bucket).follow(case)
