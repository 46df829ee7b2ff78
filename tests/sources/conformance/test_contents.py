"""What lands on disk, from every kind of source."""

import os
import stat
from pathlib import Path

from tests.sources.conformance.store import Can, Store, needs
from tests.support.command import MANIFEST, Exit, manifest, manifest_files, published, run, tree
from tests.support.samples import KIB, MIB, digests, noise, tar_of

MODEL = {
    "config.txt": b"layers = 2\n",
    "weights/part-1.bin": noise(300 * KIB),
    "weights/deep/er/than/five/levels/down/part-2.bin": noise(KIB),
    "empty.txt": b"",
    ".hidden": b"kept",
    "a b+c%20d#e?f=g&h.txt": b"punctuation",
    "modèle/模型.txt": b"not ASCII",
}


@needs(Can.TREES)
def test_a_tree_lands_whole_readable_and_described(store: Store, dest: Path) -> None:
    store.put(MODEL)

    run(store.uri(), dest, env=store.env(), umask=0o022).ok()

    assert tree(dest) == MODEL
    assert set(os.listdir(dest)) == {path.partition("/")[0] for path in MODEL} | {MANIFEST}
    for path in dest.rglob("*"):
        wanted = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        assert path.lstat().st_mode & wanted == wanted, f"{path} is closed to other UIDs"
    described = manifest_files(dest)
    assert {path: file["sha256"] for path, file in described.items()} == digests(MODEL)
    assert {path: file["size"] for path, file in described.items()} == {p: len(c) for p, c in MODEL.items()}
    assert len(manifest(dest)["sources"]) == 1


def test_a_file_of_several_parts_lands_and_says_how_it_was_verified(store: Store, dest: Path) -> None:
    files = {"weights.bin": noise(35 * MIB + 1)}
    store.put(files)

    run(store.uri(), dest, env=store.env()).ok()

    assert digests(tree(dest)) == digests(files)
    described = manifest_files(dest)["weights.bin"]
    assert described["sha256"] == digests(files)["weights.bin"]
    if Can.CHECKSUMS in store.can:
        assert described["verified_by"] not in ("size-only", "none")


@needs(Can.SINGLE_FILES)
def test_one_file_lands_alone_at_the_root_whatever_the_filters_say(store: Store, dest: Path) -> None:
    store.put({"v1/weights.bin": b"wanted", "v1/weights.bin.old": b"sibling", "notes.txt": b"other"})

    run(store.file_uri("v1/weights.bin"), dest, env=store.env() | {"STORAGE_ALLOW_PATTERNS": "*.txt"}).ok()

    assert tree(dest) == {"weights.bin": b"wanted"}


@needs(Can.TREES)
def test_filters_cross_folders_and_ignoring_wins(store: Store, dest: Path) -> None:
    store.put({"a.txt": b"1", "sub/b.txt": b"2", "sub/old.txt": b"3", "c.bin": b"4"})
    filters = {"STORAGE_ALLOW_PATTERNS": '["*.txt"]', "STORAGE_IGNORE_PATTERNS": "*old*"}

    run(store.uri(), dest, env=store.env() | filters).ok()

    assert tree(dest) == {"a.txt": b"1", "sub/b.txt": b"2"}


@needs(Can.ARCHIVES)
def test_a_sole_archive_is_unpacked(store: Store, dest: Path) -> None:
    members = {"top/weights.bin": noise(100 * KIB), "top/empty": b""}
    store.put({"model.tar.gz": tar_of(members, "gz")})

    run(store.uri(), dest, env=store.env()).ok()

    assert tree(dest) == members


def test_a_uri_that_names_nothing_fails_and_is_named(store: Store, dest: Path) -> None:
    store.put({"weights.bin": b"present"})

    run(store.missing_uri(), dest, env=store.env()).fails(Exit.NOT_FOUND, "absent")

    assert published(dest) == {}
    assert not (dest / MANIFEST).exists()


def test_no_secret_is_logged_or_recorded(store: Store, dest: Path) -> None:
    store.put({"weights.bin": b"content"})

    result = run(store.uri(), dest, env=store.env() | {"STORAGE_LOG_LEVEL": "debug"}).ok()

    assert tree(dest) == {"weights.bin": b"content"}
    assert [secret for secret in store.secrets if secret in result.output + str(manifest(dest))] == []


@needs(Can.VERSIONS)
def test_plan_names_the_files_without_fetching_them(store: Store) -> None:
    store.put({"weights.bin": noise(MIB)})

    result = run("plan", store.uri(), env=store.env()).ok()

    if Can.FILE_VERSIONS in store.can or Can.TREES not in store.can:
        result.says("weights.bin")
    if Can.NETWORK in store.can:
        assert store.fetched() == 0
