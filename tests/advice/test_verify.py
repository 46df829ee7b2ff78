"""Advice from the trust options of `verify` works when it is followed."""

import hashlib
import os
import re
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Scene, local_scene
from tests.commands.test_trust_options import sums
from tests.layout.samples import PICKLE
from tests.policy.signature.keys import make_identity
from tests.support.command import COMMAND, Exit, Result, published, run, write_tree
from tests.support.samples import tar_of

DOWNLOAD, VERIFY = "$tmp/model $tmp/dest", "verify $tmp/dest"
LOCK, LOCKED = "lock $tmp/model -o $tmp/lock", "--lock $tmp/lock"


@pytest.fixture
def scene(tmp_path: Path, fence: dict) -> Scene:
    scene = local_scene(tmp_path)
    scene.apply({"FILES": MODEL} | fence)
    return scene


def succeed(scene: Scene, *commands: str) -> None:
    for words in commands:
        scene.run(words).ok()


def digest_after(words: str, result: Result) -> str:
    return re.search(f"{words}.*?(sha256:[0-9a-f]{{64}})", result.output)[1]


@pytest.mark.parametrize("pack", [dict, lambda files: {"m.tar": tar_of(files)}], ids=["files", "archive"])
def test_advice_to_fetch_with_the_lock(scene: Scene, pack) -> None:
    scene.put(pack({"notes.txt": b"old"}))
    succeed(scene, DOWNLOAD)
    scene.put(pack(MODEL))
    succeed(scene, LOCK)

    scene.run(f"{VERIFY} {LOCKED}").fails(Exit.MISMATCH, "Fix: fetch the model again with this lock.")

    succeed(scene, f"{DOWNLOAD} {LOCKED}", f"{VERIFY} {LOCKED}")
    assert published(scene.tmp / "dest") == MODEL


def test_advice_to_lock_with_the_downloads_options(scene: Scene) -> None:
    scene.put({"m.tar": tar_of({"iris.joblib": PICKLE})})
    succeed(scene, LOCK, f"{DOWNLOAD} --server mlserver")

    scene.run(f"{VERIFY} {LOCKED}").fails(Exit.MISMATCH, "such as --server, lock it with those.")

    succeed(scene, f"{LOCK} --server mlserver", f"{VERIFY} {LOCKED}")


def test_advice_on_a_check_that_only_a_download_can_make(scene: Scene) -> None:
    archive = {"m.tar": tar_of(MODEL)}
    scene.apply({"FILES": archive, "$tmp/lock": sums(archive)})
    succeed(scene, DOWNLOAD)

    scene.run(f"{VERIFY} {LOCKED}").fails(Exit.BAD_CONFIG, "Fix: run the download with this option, and give")

    logged = run(*scene.filled(f"$tmp/model $tmp/two {LOCKED}").split()).ok()
    succeed(scene, f"{VERIFY} --expect-digest {digest_after('is ready', logged)}")


def test_advice_on_the_source_digest_of_a_model_that_lost_a_file(scene: Scene) -> None:
    scene.put({"iris.joblib": PICKLE, "._iris.joblib": b"left by macOS"})
    source_digest = digest_after(
        "source digest", run(*scene.filled(f"{DOWNLOAD} --server mlserver").split()).ok()
    )

    failed = scene.run(f"{VERIFY} --expect-digest {source_digest}").fails(Exit.BAD_CONFIG)

    succeed(scene, f"{VERIFY} --expect-digest {digest_after('Fix: .* give its own digest', failed)}")


@pytest.mark.parametrize("advice", ["restore the model", "update verification.digest"])
def test_advice_on_kserves_digest(scene: Scene, advice: str) -> None:
    scene.env["VERIFICATION_DIGEST"] = f"sha256:{hashlib.sha256(b'first').hexdigest()}"
    scene.put({"model.txt": b"second"})

    failed = scene.run("verify --in-place $tmp/model").fails(Exit.MISMATCH, advice)

    if advice == "restore the model":
        scene.put({"model.txt": b"first"})
    else:
        scene.env["VERIFICATION_DIGEST"] = digest_after("the digest is", failed)
    succeed(scene, "verify --in-place $tmp/model")


@pytest.fixture
def author(scene: Scene, model_signer):
    """Has signed the model without its notes."""
    author, model = make_identity(scene.tmp), scene.tmp / "model"
    model_signer.with_key(model, author, "--ignore-paths", model / "notes.txt")
    return author


@pytest.mark.parametrize("advice", ["remove those files", "sign the model again without ignoring them"])
def test_advice_on_unsigned_files_in_place(scene: Scene, author, model_signer, advice: str) -> None:
    words = f"verify --in-place $tmp/model --signature-key {author.public}"

    scene.run(words).fails(Exit.MISMATCH, "does not vouch for notes.txt", advice)

    if advice == "remove those files":
        (scene.tmp / "model/notes.txt").unlink()
    else:
        model_signer.with_key(scene.tmp / "model", author)
    succeed(scene, words)


def test_advice_on_unsigned_files_that_were_downloaded(scene: Scene, author) -> None:
    key = f"--signature-key {author.public}"
    succeed(scene, DOWNLOAD)

    scene.run(f"{VERIFY} {key}").fails(Exit.MISMATCH, "Fix: fetch the model again with the same key")

    succeed(scene, f"{DOWNLOAD} {key}", f"{VERIFY} {key}")
    assert "notes.txt" not in published(scene.tmp / "dest")


def test_advice_on_a_file_that_cannot_be_read(tmp_path: Path, dest: Path) -> None:
    run(write_tree(tmp_path / "model", MODEL), dest).ok()
    (dest / "notes.txt").chmod(0)
    # Without its capabilities, root is held to a file's mode too.
    command = (
        *(() if os.geteuid() else ("setpriv", "--bounding-set=-dac_override,-dac_read_search")),
        *COMMAND,
    )

    run("verify", dest, command=command).fails(Exit.BAD_DESTINATION, "notes.txt", "check its permissions")

    (dest / "notes.txt").chmod(0o444)
    run("verify", dest, command=command).ok("all files (2) match")
