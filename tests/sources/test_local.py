"""file://, bare paths and the claim that the server mounts too."""

import os
from pathlib import Path

import pytest

from tests.fs.mounting import with_mounts
from tests.support.command import Exit, manifest_files, run, tree, write_tree
from tests.support.quick import quick
from tests.support.samples import tar_of

MODEL = {"a.bin": b"1", "sub/b.bin": b"2"}


@pytest.mark.parametrize("form", ["{}", "file://{}/", "FILE:{}", "my model", "./my model/../my model"])
def test_a_folder_that_the_server_cannot_see_is_copied(tmp_path: Path, dest: Path, form: str) -> None:
    source = write_tree(tmp_path / "my model", MODEL)

    run(form.format(source), "models", cwd=tmp_path).ok()

    assert tree(dest) == MODEL
    assert not any(path.is_symlink() for path in dest.rglob("*"))


def test_links_in_the_source_are_followed(tmp_path: Path, dest: Path) -> None:
    cache = write_tree(tmp_path / "cache", {"blobs/abc": b"1", "shared/b.bin": b"2", "snapshot/c": b"3"})
    (cache / "snapshot/a.bin").symlink_to("../blobs/abc")
    (cache / "snapshot/sub").symlink_to("../shared")

    run(cache / "snapshot", dest).ok()

    assert tree(dest) == MODEL | {"c": b"3"}
    assert not any(path.is_symlink() for path in dest.rglob("*"))


@pytest.mark.parametrize("oddity", ["dangling-link", "link-loop", "pipe"])
def test_what_is_no_file_neither_hangs_nor_lands(tmp_path: Path, dest: Path, oddity: str) -> None:
    source = write_tree(tmp_path / "source", MODEL)
    if oddity == "pipe":
        os.mkfifo(source / "odd")
    else:
        (source / "odd").symlink_to("." if oddity == "link-loop" else "nowhere")

    result = run(source, dest, timeout=60).says("odd")

    if oddity == "dangling-link":
        result.fails(Exit.NOT_FOUND, "Fix:").left_unpublished(dest)
    else:
        result.ok()
        assert tree(dest) == MODEL


def test_an_empty_folder_is_no_model(tmp_path: Path, dest: Path) -> None:
    run(write_tree(tmp_path / "source", {}), dest).fails(Exit.NOT_FOUND, "source")


@pytest.mark.parametrize("inside", [".", "copy"])
def test_a_destination_inside_its_source_loses_nothing(tmp_path: Path, inside: str) -> None:
    source = write_tree(tmp_path / "source", MODEL)

    for _ in range(2):
        assert run(source, source / inside).code in (0, Exit.BAD_CONFIG, Exit.BAD_DESTINATION)

    assert {path: data for path, data in tree(source).items() if not path.startswith("copy/")} == MODEL
    assert not (source / "copy/copy").exists()


@pytest.mark.parametrize("form", ["{}/m", "file://{}/m", "pvc://claim/m"])
def test_a_claim_is_linked_and_reruns_work(tmp_path: Path, dest: Path, form: str) -> None:
    claim = write_tree(tmp_path / "pvc/m", MODEL).parent
    uri, env = form.format(claim), {"STORAGE_PVC_MOUNT": claim}

    for _ in range(2):
        run(uri, dest, env=env).ok()
        assert tree(dest) == MODEL
        assert {(dest / path).resolve() for path in MODEL} == {claim / "m" / path for path in MODEL}
    run("verify", dest).ok()

    (claim / "m/sub/b.bin").rename(claim / "m/c.bin")
    run(uri, dest, env=env).ok()
    assert tree(dest) == tree(claim / "m") == {"a.bin": b"1", "c.bin": b"2"}
    assert manifest_files(dest).keys() == {"a.bin", "c.bin"}


def test_the_incumbents_links_are_replaced_without_touching_the_claim(tmp_path: Path, dest: Path) -> None:
    source = write_tree(tmp_path / "pvc/m", MODEL)
    for name in ("a.bin", "sub"):
        (dest / name).symlink_to(source / name)

    run(source, dest, env={"STORAGE_PVC_MOUNT": source.parent}).ok()

    assert tree(dest) == tree(source) == MODEL
    assert not any(path.is_symlink() for path in source.rglob("*"))


def test_an_archive_on_a_claim_is_unpacked_and_stays_there(tmp_path: Path, dest: Path) -> None:
    claim = write_tree(tmp_path / "pvc", {"m.tar.gz": tar_of(MODEL, "gz")})

    run("pvc://claim/m.tar.gz", dest, env={"STORAGE_PVC_MOUNT": claim}).ok()

    assert tree(dest) == MODEL
    assert os.listdir(claim) == ["m.tar.gz"]


def test_a_volumes_snapshots_are_no_part_of_the_model(tmp_path: Path, dest: Path) -> None:
    past = {f"{folder}.snapshot/hourly.0/{path}": b"old" for folder in ("", "sub/") for path in MODEL}

    run(write_tree(tmp_path / "source", MODEL | past), dest).ok()

    assert tree(dest) == MODEL


def claim_with_links(tmp_path: Path) -> Path:
    """A claim whose model has a link that stays on it, and three that lead to this container's secrets."""
    secrets = write_tree(tmp_path / "secrets", {"key.json": b"private key", "m.tar": tar_of(MODEL)})
    claim = write_tree(tmp_path / "pvc", {"m/a.bin": b"1", "shared/b.bin": b"2"})
    (claim / "m/sub").symlink_to("../shared")
    (claim / "m/key").symlink_to(secrets / "key.json")
    (claim / "m/all").symlink_to("../../secrets")
    (claim / "shared/hop").symlink_to("../m/key")
    return claim


@pytest.mark.parametrize("form", ["pvc://claim/m", "{}/m"])
def test_a_copy_follows_no_link_out_of_the_claim(tmp_path: Path, dest: Path, form: str) -> None:
    claim = claim_with_links(tmp_path)

    quick(form.format(claim), dest, {"STORAGE_PVC_MOUNT": claim, "STORAGE_COMPAT": "rclone"}).ok("m/key")

    assert tree(dest) == MODEL


@pytest.mark.parametrize(
    ("path", "compat", "code"),
    [
        ("m/key", "rclone", Exit.UNSAFE_CONTENT),
        ("m/all", "rclone", Exit.UNSAFE_CONTENT),
        ("m/all/key.json", "rclone", Exit.UNSAFE_CONTENT),
        ("m/all/m.tar", "kserve", Exit.UNSAFE_CONTENT),
        ("../secrets", "kserve", Exit.BAD_CONFIG),
    ],
)
def test_a_uri_does_not_lead_a_copy_out_of_the_claim(
    tmp_path: Path, dest: Path, path: str, compat: str, code: int
) -> None:
    env = {"STORAGE_PVC_MOUNT": claim_with_links(tmp_path), "STORAGE_COMPAT": compat}

    quick(f"pvc://claim/{path}", dest, env).fails(code, "out of the claim").left_unpublished(dest)


def test_a_link_to_another_volume_stays_a_link(tmp_path: Path, dest: Path) -> None:
    claim = claim_with_links(tmp_path)

    quick("pvc://claim/m", dest, {"STORAGE_PVC_MOUNT": claim}).ok()

    assert (dest / "key").readlink() == claim / "m/key"


@pytest.mark.parametrize("volume", ["pvc", "data"])
def test_a_link_to_a_mounted_secret_is_left_out(tmp_path: Path, dest: Path, volume: str) -> None:
    source, secret = write_tree(tmp_path / volume / "m", MODEL), write_tree(tmp_path / "secret", {})
    (source / "key.json").symlink_to(secret / "key.json")
    as_the_kubelet = (
        f"mount -t tmpfs s {secret} && echo key >{secret}/key.json && mount -o remount,ro {secret}"
    )

    result = run(
        source, dest, env={"STORAGE_PVC_MOUNT": tmp_path / "pvc"}, command=with_mounts(as_the_kubelet)
    )

    result.ok("leaving out", "key.json")
    assert tree(dest) == MODEL
