"""Archives whose readers would stop early in silence, and archives of little else than directories."""

import gzip
import struct
import sys
import tarfile
import zipfile

import pytest

from tests.fs.test_volume import PEAK_MEMORY
from tests.support.command import COMMAND, Exit, run, tree, write_tree
from tests.support.quick import quick
from tests.support.samples import tar_member, tar_of, zip_of

MEMBERS = {"a": b"1", "b": b"2", "c": b"3"}
TAR = tar_of(MEMBERS)


@pytest.fixture
def unpack(tmp_path, dest):
    return lambda name, content: quick(str(write_tree(tmp_path / "source", {name: content}) / name), dest)


def as_zip64(content: bytes) -> bytes:
    """As a writer that always uses Zip64 ends a zip: the usual record holds no count."""
    count, size, start = struct.unpack("<10xHII2x", content[-22:])
    record = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, len(content) - 22, 1)
    return content[:-22] + record + locator + b"PK\x05\x06" + bytes(4) + b"\xff" * 12 + bytes(2)


ENDINGS = {
    "plain": lambda content: content,
    "a comment": lambda content: content[:-2] + struct.pack("<H", 60_000) + b"x" * 60_000,
    "zip64": as_zip64,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_zip_must_list_the_members_that_its_end_record_counts(tmp_path, unpack, dest, ending):
    whole = zip_of(MEMBERS)
    damaged = bytearray(whole)
    # The first entry's comment now takes in the other two.
    struct.pack_into("<H", damaged, whole.index(b"PK\x01\x02") + 32, 2 * 47)

    unpack("m.zip", ENDINGS[ending](bytes(damaged))).fails(Exit.CORRUPT, "counts 3 members", "lists 1")
    assert zipfile.ZipFile(tmp_path / "source/m.zip").namelist() == ["a"]

    unpack("whole.zip", ENDINGS[ending](whole)).ok()
    assert tree(dest) == MEMBERS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("zeroed.tar", TAR[:1024] + bytes(1024) + TAR[2048:]),
        ("joined.tar.gz", gzip.compress(TAR) + gzip.compress(tar_of({"d": b"4"}))),
    ],
    ids=["a header of zeros", "two tars joined"],
)
def test_members_after_a_tars_end_are_not_dropped(unpack, dest, name, content):
    unpack(name, content).fails(Exit.CORRUPT, "members follow its end").left_unpublished(dest)


def test_other_bytes_may_follow_a_tars_end(unpack, dest):
    unpack("m.tar", TAR + b"x" * 257 + b"ustar, and a signature" * 50).ok()
    assert tree(dest) == MEMBERS


def test_a_thousand_members_that_are_each_64_levels_deep_are_refused_within_100_mib(tmp_path, dest):
    members = {"/".join([f"{number:044}", *["d" * 44] * 62, "f"]): b"" for number in range(1000)}
    source = write_tree(tmp_path / "source", {"m.tar": tar_of(members)}) / "m.tar"
    result = run(source, dest, command=[sys.executable, "-Sc", PEAK_MEMORY, *COMMAND])
    result.fails(Exit.UNSAFE_CONTENT, "too many directories")
    assert int(result.stdout) <= 100 * 1024


def test_links_do_not_multiply_directories_past_that_limit(unpack):
    links = {f"link{number}": tar_member(tarfile.SYMTYPE, "top") for number in range(200)}
    deep = "/".join(["top", *["d" * 44] * 60, "f"])
    unpack("m.tar", tar_of({deep: b"", **links})).fails(Exit.UNSAFE_CONTENT, "too many directories")
