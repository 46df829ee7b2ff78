"""Names and links from a store or an archive never write outside DEST, and limits hold."""

import gzip
import os
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path

import pytest

from initializer import Settings
from tests.support.command import MANIFEST, Exit, manifest_files, run, tree, write_tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import FaultProxy
from tests.support.samples import MIB, tar_member, tar_of, windows_zip_of, zip_of
from tests.support.stand_ins import AnyKeyS3, odd_env


def zip_with_link(target: str) -> bytes:
    buffer, link = BytesIO(), zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(link, target)
        archive.writestr("link/planted", b"x")
    return buffer.getvalue()


def link(target: object) -> tarfile.TarInfo:
    return tar_member(tarfile.SYMTYPE, str(target))


# Each takes the directory beside DEST that must stay as it is.
ESCAPES: dict[str, Callable[[Path], bytes]] = {
    "kserve4975-dots.tar": lambda _: tar_of({"a": b"1", "../outside/planted": b"x"}),
    "dots.zip": lambda _: zip_of({"a/../../outside/planted": b"x"}),
    "windows-dots.zip": lambda _: windows_zip_of({"../outside/planted": b"x"}),
    "write-through-link.tar": lambda _: tar_of({"link": link("../outside"), "link/planted": b"x"}),
    "write-through-link.zip": lambda outside: zip_with_link(str(outside)),
    "absolute-link.tar": lambda outside: tar_of({"a": b"1", "link": link(outside / "theirs")}),
    "chained-links.tar": lambda _: tar_of(
        {"a": b"1", "here": link("."), "up": link("here/../outside/theirs")}
    ),
    "link-loop.tar": lambda _: tar_of({"a": b"1", "b": link("c"), "c": link("b")}),
    "hard-link.tar": lambda _: tar_of({"a": b"1", "link": tar_member(tarfile.LNKTYPE, "../outside/theirs")}),
    "file-and-directory.tar": lambda _: tar_of({"a": b"1", "a/b": b"2"}),
}


@pytest.fixture
def outside(tmp_path: Path) -> Iterator[Path]:
    directory = write_tree(tmp_path / "outside", {"theirs": b"untouched"})
    yield directory
    assert tree(directory) == {"theirs": b"untouched"}


@pytest.mark.parametrize("name", ESCAPES)
def test_an_archive_that_reaches_outside_is_refused(
    tmp_path: Path, dest: Path, outside: Path, name: str
) -> None:
    source = write_tree(tmp_path / "source", {name: ESCAPES[name](outside)})

    run(source, dest).fails(Exit.UNSAFE_CONTENT, "Fix:").left_unpublished(dest)


@pytest.mark.parametrize("name", ["m.tar", "m.zip"])
def test_an_absolute_member_is_refused(tmp_path: Path, dest: Path, outside: Path, name: str) -> None:
    members = {str(outside / "theirs"): b"x"}
    source = write_tree(tmp_path / "source", {name: (tar_of if name == "m.tar" else zip_of)(members)})

    run(source, dest).fails(Exit.UNSAFE_CONTENT, "absolute").left_unpublished(dest)


def test_devices_and_pipes_are_never_made(tmp_path: Path, dest: Path) -> None:
    members = {"a": b"1", "pipe": tar_member(tarfile.FIFOTYPE), "device": tar_member(tarfile.CHRTYPE)}

    run(write_tree(tmp_path / "source", {"m.tar": tar_of(members)}), dest).ok("leaving out pipe")

    assert not {"pipe", "device"} & set(os.listdir(dest))


@pytest.mark.parametrize(
    "keys",
    [["m/../outside/planted"], ["m/a", "m/a/b"], ["m/a/b", "m/a//b"], ["m/" + "n" * 300], ["m/a\0b"]],
    ids=["dots", "file-and-directory", "two-keys-one-path", "long-name", "nul"],
)
def test_keys_that_cannot_land_are_refused(dest: Path, outside: Path, keys: list[str]) -> None:
    with FaultProxy(AnyKeyS3({key: key.encode() for key in keys})) as server:
        run("s3://odd/m", dest, env=odd_env(server.url)).fails(Exit.UNSAFE_CONTENT).left_unpublished(dest)


def test_a_key_cannot_forge_a_log_line(dest: Path) -> None:
    with FaultProxy(AnyKeyS3({"m/../x\nforged \x1b[2J": b"1"})) as server:
        result = run("s3://odd/m", dest, env=odd_env(server.url)).fails(Exit.UNSAFE_CONTENT)

    assert "\nforged" not in result.output
    assert "\x1b" not in result.output


def test_a_source_cannot_supply_our_own_files(bucket: Bucket, dest: Path) -> None:
    bucket.put({"a.bin": b"1", MANIFEST: b"{}", ".initializer-work/journal": b"{}"}, "m")

    run(bucket.uri("m"), dest, env=bucket.env()).ok()

    assert tree(dest) == {"a.bin": b"1"}
    assert list(manifest_files(dest)) == ["a.bin"]


def test_a_linked_directory_in_dest_is_not_written_through(tmp_path: Path, dest: Path, outside: Path) -> None:
    (dest / "sub").symlink_to(outside)

    result = run(write_tree(tmp_path / "source", {"sub/theirs": b"x", "a": b"1"}), dest)

    result.fails(Exit.BAD_DESTINATION, "is a link")


@pytest.mark.parametrize("name", ["a", ".initializer-work", ".initializer-lock", MANIFEST])
def test_a_link_at_a_name_that_we_write_is_not_followed(
    tmp_path: Path, dest: Path, outside: Path, name: str
) -> None:
    (dest / name).symlink_to(outside if name.endswith("work") else outside / "theirs")

    result = run(write_tree(tmp_path / "source", {"a": b"1"}), dest)

    assert result.code in (0, Exit.BAD_DESTINATION), result.output


def test_an_edited_manifest_cannot_have_other_files_removed(
    tmp_path: Path, dest: Path, outside: Path
) -> None:
    run(write_tree(tmp_path / "old", {"obsolete": b"1"}), dest).ok()
    (dest / MANIFEST).write_text((dest / MANIFEST).read_text().replace('"obsolete"', '"../outside/theirs"'))

    run(write_tree(tmp_path / "new", {"a": b"2"}), dest).ok()

    assert (dest / "a").read_bytes() == b"2"


FIVE = {f"f{number}": b"1" for number in range(5)}
ZEROS = bytes(8 * MIB)
PAST_A_LIMIT = {
    "files": (FIVE, "STORAGE_MAX_FILES"),
    "tar-files": ({"m.tar": tar_of(FIVE)}, "STORAGE_MAX_FILES"),
    "zip-files": ({"m.zip": zip_of(FIVE)}, "STORAGE_MAX_FILES"),
    "depth": ({"a/b/c/d/e/f": b"1"}, "STORAGE_MAX_DEPTH"),
    "tar-depth": ({"m.tar": tar_of({"a/b/c/d/e/f": b"1"})}, "STORAGE_MAX_DEPTH"),
    "tar-size": ({"m.tar.gz": gzip.compress(tar_of({"a": ZEROS}), 1)}, "STORAGE_MAX_UNPACKED_SIZE"),
    "zip-size": ({"m.zip": zip_of({"a": ZEROS})}, "STORAGE_MAX_UNPACKED_SIZE"),
    "gzip-size": ({"a.bin.gz": gzip.compress(ZEROS, 1)}, "STORAGE_MAX_UNPACKED_SIZE"),
}


@pytest.mark.parametrize(("files", "variable"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_limit_refuses_and_names_its_variable(
    bucket: Bucket, proxy: FaultProxy, dest: Path, files: dict[str, bytes], variable: str
) -> None:
    bucket.put(files, "m")
    limits = {"STORAGE_MAX_FILES": 4, "STORAGE_MAX_DEPTH": 4, "STORAGE_MAX_UNPACKED_SIZE": "1Mi"}

    result = run(bucket.uri("m"), dest, env=bucket.env(proxy.url) | limits)

    result.fails(Exit.UNSAFE_CONTENT, variable).left_unpublished(dest)
    assert len(proxy.seen(is_download)) <= 1


def test_the_default_limits_are_above_what_real_models_need() -> None:
    defaults = Settings()

    assert defaults.max_files > 100_000
    assert defaults.max_depth >= 32
    assert defaults.max_unpacked_size >= 2 * 2**40
