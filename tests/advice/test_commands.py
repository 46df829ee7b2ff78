"""Advice on a command line, its operands and its options works when it is followed."""

from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.support.command import COMMAND, MANIFEST, Exit, manifest, published, run, write_tree
from tests.support.samples import MIB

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
    retyped(CONFIG, "write it as --md5.", f"{DOWNLOAD} \u2014md5", f"{DOWNLOAD} --md5"),
    retyped(CONFIG, "as --max-files=VALUE", f"{DOWNLOAD} \u2013max-files=2", f"{DOWNLOAD} --max-files=2"),
    retyped(CONFIG, "one directory", f"prefetch {DOWNLOAD}", f"prefetch {DOWNLOAD} --prefetch-dir $tmp"),
    retyped(
        CONFIG,
        "a directory that both containers can write to",
        f"{DOWNLOAD} --prefetch-dir $tmp/unmounted",
        f"{DOWNLOAD} --prefetch-dir $tmp",
    ),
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


@pytest.fixture
def scene(tmp_path: Path, fence: dict) -> Scene:
    scene = local_scene(tmp_path)
    scene.apply({"FILES": MODEL} | fence)
    return scene


@pytest.mark.parametrize(
    ("broken", "shown", "followed"),
    [
        (f"{DOWNLOAD} $tmp/model", "SRC [DEST] [SRC DEST ...]", f"{DOWNLOAD} $tmp/model $tmp/two"),
        (f"{DOWNLOAD} --max-files", "--max-files N", f"{DOWNLOAD} --max-files 2"),
        (f"{DOWNLOAD} --exclude=*.md", "--ignore-patterns PATTERNS", f"{DOWNLOAD} --ignore-patterns=*.md"),
    ],
)
def test_advice_to_see_the_help(scene: Scene, broken: str, shown: str, followed: str) -> None:
    scene.run(broken).fails(CONFIG, "Fix: see storage-initializer --help.")

    run("--help").ok(shown)
    scene.run(followed).ok()

    assert published(scene.tmp / "dest") == MODEL


@pytest.mark.parametrize(
    ("advice", "dest"),
    [
        ("remove them", '"$tmp/dest"'),
        ("type it again", "$tmp/dest\u200b"),
        ("give the container's path", r"C:\models"),
        ("write its value", "$(MODEL_DIR)"),
    ],
)
def test_advice_on_a_destination(scene: Scene, advice: str, dest: str, monkeypatch) -> None:
    monkeypatch.chdir(scene.tmp)

    scene.follow(Row(CONFIG, advice, {"WORDS": f"$tmp/model {dest}"}, {"WORDS": DOWNLOAD}, None))


def test_advice_on_a_flag_and_its_value_in_one_argument(tmp_path: Path, dest: Path) -> None:
    source = write_tree(tmp_path / "model", MODEL)

    run(source, dest, "--allow-patterns *.txt").fails(CONFIG, "Fix: write it as --allow-patterns=VALUE.")
    run(source, dest, "--allow-patterns=*.txt").ok()

    assert list(published(dest)) == ["notes.txt"]


def test_advice_on_a_memory_limit(scene: Scene) -> None:
    scene.run("lock $tmp/model -o $tmp/lock").ok()
    with (scene.tmp / "lock").open("ab") as lock:
        lock.write(b" " * 60 * MIB)
    words = scene.filled(f"{DOWNLOAD} --lock $tmp/lock").split()

    failed = run(*words, command=("prlimit", f"--data={80 * MIB}", *COMMAND))
    failed.fails(Exit.UNSAFE_CONTENT, "Fix: raise its memory limit.")

    run(*words, command=("prlimit", f"--data={2048 * MIB}", *COMMAND)).ok()
    assert published(scene.tmp / "dest") == MODEL
