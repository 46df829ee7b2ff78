"""Which archives are unpacked, as the tools that people use write them."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import pytest
import zstandard

from tests.support.command import Exit, Result, manifest_files, run, tree, write_tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import Cut, FaultProxy, Flip
from tests.support.samples import KIB, MIB, digests, noise, tar_member, tar_of, windows_zip_of, zip_of

MEMBERS = {"top/weights.bin": noise(50 * KIB), "top/é 模型.txt": b"text", f"top/{'long' * 40}": b""}
TAR = tar_of(MEMBERS)

ARCHIVES = {
    "m.zip": zip_of(MEMBERS),
    "m.tar": TAR,
    "m.tgz": gzip.compress(TAR),
    "m.tar.bz2": bz2.compress(TAR),
    "m.tar.xz": lzma.compress(TAR),
    "m.tar.zst": zstandard.compress(TAR),
    "CAPITALS.TAR.GZ": gzip.compress(TAR),
    "really-not-compressed.tar.gz": TAR,
    "really-a-zip.tar.gz": zip_of(MEMBERS),
    "two-streams-as-bgzip-writes.tar.gz": gzip.compress(TAR[:9000]) + gzip.compress(TAR[9000:]),
    "two-frames-as-pzstd-writes.tar.zst": zstandard.compress(TAR[:9000]) + zstandard.compress(TAR[9000:]),
    "padded-with-zeros.tar.gz": gzip.compress(TAR) + bytes(512),
    "made-inside-its-directory.tar": tar_of(
        {"./": tar_member(tarfile.DIRTYPE)} | {f"./{path}": content for path, content in MEMBERS.items()}
    ),
    "windows-separators.zip": windows_zip_of(MEMBERS),
}


def unpack(tmp_path: Path, name: str, content: bytes, *options: str) -> Result:
    return run(*options, write_tree(tmp_path / "source", {name: content}) / name, tmp_path / "models")


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_sole_archive_is_unpacked(tmp_path: Path, dest: Path, name: str) -> None:
    unpack(tmp_path, name, ARCHIVES[name]).ok()

    assert digests(tree(dest)) == digests(MEMBERS)
    assert {path: file["sha256"] for path, file in manifest_files(dest).items()} == digests(MEMBERS)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", zstandard.compress)],
)
def test_one_compressed_file_loses_its_suffix(
    tmp_path: Path, dest: Path, suffix: str, compress: Callable[[bytes], bytes]
) -> None:
    unpack(tmp_path, f"x.bin.{suffix}", compress(b"weights")).ok()

    assert tree(dest) == {"x.bin": b"weights"}


@pytest.mark.parametrize("name", ["model.pt", "model.mar", "model.keras", "arrays.npz"])
def test_a_model_that_is_a_zip_inside_stays_whole(tmp_path: Path, dest: Path, name: str) -> None:
    unpack(tmp_path, name, ARCHIVES["m.zip"], "--unpack", "--allow-broken").ok()

    assert tree(dest) == {name: ARCHIVES["m.zip"]}


def test_an_archive_among_other_files_stays_whole(tmp_path: Path, dest: Path) -> None:
    files = {"environment.tar.gz": ARCHIVES["m.tgz"], "weights.bin": b"1"}

    run(write_tree(tmp_path / "source", files), dest).ok()

    assert tree(dest) == files


def test_the_switch_keeps_the_archive_and_a_rerun_follows_the_switch(tmp_path: Path, dest: Path) -> None:
    source = write_tree(tmp_path / "source", {"m.zip": ARCHIVES["m.zip"]})

    run(source, dest, env={"STORAGE_UNPACK": "false"}).ok()
    assert tree(dest) == {"m.zip": ARCHIVES["m.zip"]}

    run(source, dest).ok()
    assert tree(dest) == MEMBERS


def test_links_inside_the_archive_resolve_and_closed_modes_are_opened(tmp_path: Path, dest: Path) -> None:
    private, script = tarfile.TarInfo(), tarfile.TarInfo()
    private.mode, script.mode = 0o600, 0o4700
    members = {
        "snapshot/early.bin": tar_member(tarfile.SYMTYPE, "../blobs/abc"),
        "blobs/abc": b"weights",
        "hard.bin": tar_member(tarfile.LNKTYPE, "blobs/abc"),
        "private": private,
        "run.sh": script,
    }

    unpack(tmp_path, "m.tar", tar_of(members)).ok()

    linked = dict.fromkeys(["snapshot/early.bin", "blobs/abc", "hard.bin"], b"weights")
    assert tree(dest) == linked | {"private": b"", "run.sh": b""}
    assert [(dest / name).stat().st_mode & 0o7777 for name in ("private", "run.sh")] == [0o644, 0o755]


def test_a_zip_with_utf8_names_but_no_flag_keeps_its_names(tmp_path: Path, dest: Path) -> None:
    as_macos_writes_it = zip_of({"modXXle.bin": b"1"}).replace(b"XX", "è".encode())

    unpack(tmp_path, "m.zip", as_macos_writes_it).ok()

    assert tree(dest) == {"modèle.bin": b"1"}


def encrypted_zip() -> bytes:
    content = bytearray(zip_of({"a.bin": b"secret"}))
    content[6] |= 1
    content[content.index(b"PK\x01\x02") + 8] |= 1
    return bytes(content)


def flipped(content: bytes, at: int) -> bytes:
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


BROKEN = {
    "truncated.tar": TAR[: 20 * KIB],
    "cut-between-members.tar": tar_of({"a": b"1", "b": b"2"})[:1024],
    "bad-second-header.tar": flipped(tar_of({"a": b"1", "b": b"2"}), 1024),
    "truncated.tar.gz": ARCHIVES["m.tgz"][:-4],
    "truncated.tar.zst": ARCHIVES["m.tar.zst"][:-10],
    "truncated.bin.zst": zstandard.compress(noise(300 * KIB))[:-10],
    "truncated.zip": ARCHIVES["m.zip"][:-30],
    "flipped.tar.gz": flipped(ARCHIVES["m.tgz"], 10 * KIB),
    "flipped.zip": flipped(zip_of(MEMBERS, zipfile.ZIP_STORED), 10 * KIB),
    "encrypted.zip": encrypted_zip(),
    "error-page.zip": b"<html>Not found</html>",
    "no-bytes.tar.gz": b"",
    "no-members.zip": zip_of({}),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_archive_is_named_and_nothing_lands(tmp_path: Path, dest: Path, name: str) -> None:
    code = Exit.NOT_FOUND if name == "no-members.zip" else Exit.CORRUPT

    unpack(tmp_path, name, BROKEN[name]).fails(code, name, "Fix:").left_unpublished(dest)


@pytest.mark.parametrize("name", ["m.tar.gz", "m.zip"])
def test_an_archive_outlasts_faults_and_is_fetched_once(
    bucket: Bucket, proxy: FaultProxy, dest: Path, name: str
) -> None:
    members = {"a.bin": noise(9 * MIB), "b.txt": b"text"}
    stored = gzip.compress(tar_of(members), 1) if name == "m.tar.gz" else zip_of(members, zipfile.ZIP_STORED)
    bucket.put({name: stored})
    faults = [proxy.add(Cut(at=MIB), is_download), proxy.add(Flip(at=2 * MIB), is_download)]

    run(bucket.uri(name), dest, env=bucket.env(proxy.url)).ok()
    proxy.forget()
    run(bucket.uri(name), dest, env=bucket.env(proxy.url)).ok()

    assert [fault.hits for fault in faults] == [1, 1]
    assert digests(tree(dest)) == digests(members)
    assert proxy.sent(is_download) == 0
