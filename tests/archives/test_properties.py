"""Generated archives unpack to what went in, and damaged ones fail with a documented error."""

import bz2
import gzip
import io
import lzma
import os
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer import Corrupt, Settings, UnsafeContent
from initializer.archives.unpacker import Unpacker
from initializer.core.types import Entry
from initializer.fs.staging import GeneratedFiles, StagedFile, WorkArea
from initializer.sources.base import Item
from tests.support.samples import noise, tar_member, tar_of, zip_of

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def unpacked(*archives: bytes, name: str | None = "m.tar") -> dict[str, bytes]:
    """With no `name`, the archives are an image's layers."""
    with tempfile.TemporaryDirectory() as directory, WorkArea(directory) as area:
        made, packed = GeneratedFiles(area.location("made-")), []
        for number, content in enumerate(archives):
            entry = Entry("", str(number), len(content), "1", encoding="plain" if name else "layer")
            file: StagedFile = made.write([content])
            packed.append((Item(0, None, entry, name or "", str(number), name), file))
        unpacker = Unpacker(area, made, Settings(max_unpacked_size=2**24))
        files = unpacker.unpack_all(packed, "").files
        unpacker.close()
        return {path: Path(file.location).read_bytes() for path, file in files.items()}


def tar_as(form: int, files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form, pax_headers={"comment": "abc"}) as archive:
        for path, content in files.items():
            info = tarfile.TarInfo(path)
            info.size, info.mtime = len(content), 1.5
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def in_two(compress, padding: bytes = b""):
    return lambda files: compress((tar := tar_of(files))[:700]) + padding + compress(tar[700:])


PACKERS = {
    "pax": lambda files: tar_as(tarfile.PAX_FORMAT, files),
    "gnu": lambda files: tar_as(tarfile.GNU_FORMAT, files),
    "gzip": in_two(gzip.compress),
    "bzip2": in_two(lambda data: bz2.compress(data, 1)),
    "xz": in_two(lambda data: lzma.compress(data, preset=0), bytes(8)),
    "zstd": in_two(zstandard.ZstdCompressor(write_checksum=True).compress),
    "zip": zip_of,
    "zip-bzip2": lambda files: zip_of(files, zipfile.ZIP_BZIP2),
    "zip-lzma": lambda files: zip_of(files, zipfile.ZIP_LZMA),
}
NAMES = st.text("ab1 =\né模", min_size=1, max_size=60)
PATHS = st.lists(NAMES, min_size=1, max_size=3).map(lambda names: "d/".join(names) + "f")
CONTENTS = st.builds(noise, st.sampled_from([0, 1, 511, 512, 513, 300_000]))
SAMPLE = {"a": b"text " * 40, "é/" + "long" * 30: noise(200), "empty": b""}
PACKED = {name: pack(SAMPLE) for name, pack in PACKERS.items()}


@settings(seeded, max_examples=60)
@given(st.sampled_from(list(PACKERS)), st.dictionaries(PATHS, CONTENTS, min_size=1, max_size=3))
def test_what_is_packed_is_unpacked(packer, files):
    assert unpacked(PACKERS[packer](files)) == files


@settings(seeded, max_examples=600)
@given(st.sampled_from(list(PACKED)), st.randoms(use_true_random=False), st.integers(1, 255), st.booleans())
def test_damage_gives_a_documented_error_or_no_wrong_bytes(packer, random, mask, cut):
    content = bytearray(PACKED[packer])
    at = random.randrange(len(content.rstrip(b"\0")))
    content[at:] = b"" if cut else bytes([content[at] ^ mask]) + content[at + 1 :]
    try:
        files = unpacked(bytes(content))
    except (Corrupt, UnsafeContent):
        return
    if packer not in ("pax", "gnu"):  # A bare tar has no checksum of its files' bytes.
        assert set(files.values()) <= set(SAMPLE.values())


STEPS = st.lists(st.sampled_from(["a", "b"]), min_size=1, max_size=3).map("/".join)
LAYER = st.dictionaries(STEPS, st.sampled_from(["file", "whiteout", "opaque"]), max_size=3).filter(
    lambda layer: not any(other.startswith(f"{path}/") for path in layer for other in layer)
)


@seeded
@given(st.lists(LAYER, min_size=1, max_size=4))
def test_layers_stack_as_the_image_format_says(layers):
    expected, archives = {}, []
    for number, layer in enumerate(layers):
        members = {"etc/passwd": b"not the model"}
        for path, kind in layer.items():
            replaced = [old for old in expected if f"{old}/".startswith(f"{path}/")]
            replaced += [old for old in expected if path.startswith(f"{old}/") and kind == "file"]
            expected = {old: content for old, content in expected.items() if old not in replaced}
            directory, name = os.path.split(f"models/{path}")
            if kind == "file":
                members[f"{directory}/{name}"] = expected[path] = b"%d" % number
            else:
                members[
                    f"{directory}/.wh.{name}" if kind == "whiteout" else f"{directory}/{name}/.wh..wh..opq"
                ] = b""
        archives.append(tar_of(members))

    assert unpacked(*archives, name=None) == expected


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_sparse_file_as_gnu_tar_packs_it(tmp_path, form):
    with (tmp_path / "w").open("wb") as file:
        for offset in range(0, 2**21, 2**16):
            file.seek(offset)
            file.write(b"data")
    (tmp_path / "after").write_bytes(b"1")

    content = subprocess.check_output(["tar", "-cS", f"--format={form}", "-C", tmp_path, "w", "after"])

    assert unpacked(content) == {"w": (tmp_path / "w").read_bytes(), "after": b"1"}


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_backslashes_are_separators_unless_a_name_has_a_slash(pack):
    from_windows = {".\\m\\": b"", ".\\m\\1\\w.bin": b"1", "top": b"2"}
    from_unix = {"m/odd\\name": b"1", "other\\name": b"2"}

    assert unpacked(pack(from_windows)) == {"m/1/w.bin": b"1", "top": b"2"}
    assert unpacked(pack(from_unix)) == from_unix


def test_a_link_from_windows_is_repaired_too():
    members = {"a\\w": b"1", "b\\w": tar_member(tarfile.SYMTYPE, "..\\a\\w")}

    assert unpacked(tar_of(members)) == {"a/w": b"1", "b/w": b"1"}


@pytest.mark.parametrize("name", ["..\\outside", "\\outside", "C:\\outside"])
def test_a_repaired_name_that_leaves_the_model_is_refused(name):
    with pytest.raises(UnsafeContent):
        unpacked(tar_of({name: b"1"}))
