"""Advice from `verify`, `lock`, `push`, `releases` and a download of several sources works when followed."""

from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.support.command import MANIFEST, Exit, manifest

CONFIG, MISSING, MISMATCH, IN_THE_WAY = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.MISMATCH, Exit.BAD_DESTINATION
DOWNLOAD, VERIFY = "$tmp/model $tmp/dest", "verify $tmp/dest"
PUSH = "push $tmp/model $tmp/store/iris"
WRONG = "0" * 64


def after(*commands: str) -> dict:
    return {"DO": lambda scene: [scene.run(words).ok() for words in commands]}


def retyped(code: Exit, advice: str, words: str, followed: str, **change: object):
    return row(code, advice, {"WORDS": words} | change, {"WORDS": followed})


def name_digest(scene: Scene) -> None:
    scene.names["digest"] = manifest(scene.tmp / "dest")["digest"]


REFETCHED = after(DOWNLOAD)
CASES = [
    retyped(CONFIG, "leave it out", f"download {DOWNLOAD}", DOWNLOAD),
    retyped(CONFIG, "storage-initializer verify", "verfy $tmp/dest", VERIFY),
    row(
        CONFIG,
        "name it STORAGE_EXPECT_DIGEST",
        {"WORDS": DOWNLOAD, "DO": name_digest, "STORAGE_EXPECTED_DIGEST": "$digest"},
        {"STORAGE_EXPECTED_DIGEST": None, "STORAGE_EXPECT_DIGEST": "$digest"},
    ),
    retyped(
        CONFIG,
        "one run for each",
        f"{DOWNLOAD} $tmp/model $tmp/two --expect-digest {WRONG}",
        f"{DOWNLOAD} --expect-digest $digest",
        DO=name_digest,
    ),
    row(
        Exit.UNSAFE_CONTENT,
        "give the sources different destinations",
        {"$tmp/other/notes.txt": "other", "WORDS": f"{DOWNLOAD} $tmp/other $tmp/dest"},
        {"WORDS": f"{DOWNLOAD} $tmp/other $tmp/two"},
    ),
    retyped(
        CONFIG,
        "choose another destination",
        f"{DOWNLOAD} $tmp/model $tmp/dest/{MANIFEST}",
        f"{DOWNLOAD} $tmp/model $tmp/two",
    ),
    row(MISMATCH, "fetch the model again", {"WORDS": VERIFY, "$tmp/dest/notes.txt": "edit"}, REFETCHED),
    row(Exit.CORRUPT, "fetch the model again", {"WORDS": VERIFY, f"$tmp/dest/{MANIFEST}": "{"}, REFETCHED),
    row(MISSING, "fetch the model into it", {"WORDS": "verify $tmp/two"}, after("$tmp/model $tmp/two")),
    retyped(
        MISMATCH,
        "update the digest",
        f"{VERIFY} --expect-digest {WRONG}",
        f"{VERIFY} --expect-digest $digest",
        DO=name_digest,
    ),
    retyped(
        CONFIG, "add --in-place", f"{VERIFY} --source s3://b/m", f"{VERIFY} --source s3://b/m --in-place"
    ),
    retyped(
        CONFIG,
        "set --source",
        f"{VERIFY} --in-place",
        f"{VERIFY} --in-place --source s3://b/m",
        STORAGE_ALLOW_SOURCES="s3://b",
    ),
    retyped(
        CONFIG,
        "add the lock file's name",
        "lock $tmp/model -o file://$tmp/",
        "lock $tmp/model -o file://$tmp/lock",
    ),
    retyped(CONFIG, "give a path in a store", "push $tmp/model models:/iris/1", PUSH),
    retyped(CONFIG, "or on a volume", "push $tmp/model hf://acme/iris", PUSH),
    retyped(CONFIG, "give a target outside it", "push $tmp/model $tmp/model/out", PUSH),
    retyped(
        MISSING,
        "the name that a model was pushed to",
        "releases $tmp/store",
        "releases $tmp/store/iris",
        **after(PUSH),
    ),
    retyped(IN_THE_WAY, "push to that name", "push $tmp/model $tmp/store", PUSH, **after(PUSH)),
    retyped(IN_THE_WAY, "a new one beside it", f"{PUSH}/v2", f"{PUSH}-v2", **after(PUSH)),
    row(
        IN_THE_WAY, "push to a new name", {"WORDS": PUSH, "$tmp/store/iris": "file"}, {"WORDS": f"{PUSH}-v2"}
    ),
    row(
        IN_THE_WAY,
        "remove those files",
        {"WORDS": PUSH, "$tmp/store/iris/old": "1"},
        {"DO": lambda scene: (scene.tmp / "store/iris/old").unlink()},
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_advice_from_a_command(case: Row, tmp_path: Path, fence: dict) -> None:
    scene = local_scene(tmp_path)
    scene.env |= fence
    scene.apply({"FILES": MODEL} | after(DOWNLOAD))

    scene.follow(case)
