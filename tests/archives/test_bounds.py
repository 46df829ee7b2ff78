"""No archive takes much memory, however it was made."""

import gzip
import io
import lzma
import struct
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pytest
import zstandard

from tests.fs.test_volume import PEAK_MEMORY
from tests.support.command import COMMAND, Exit, Result, run, tree, write_tree
from tests.support.quick import quick
from tests.support.samples import MIB, noise, tar_of, zip_of


def traced(tmp_path: Path, name: str, content: bytes, **env: object) -> tuple[Result, int]:
    """The result, and the most that Python had allocated at once."""
    source = write_tree(tmp_path / "source", {name: content, "warm.tar": tar_of({"a": b"1"})})
    quick(str(source / "warm.tar"), tmp_path / "warm").ok()  # So that imports do not count.
    tracemalloc.start()
    try:
        return quick(str(source / name), tmp_path / "models", env), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def header(kind: bytes, content: bytes, name: str = "x") -> bytes:
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(content)
    return info.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % 512)


def pax(key: bytes, value: bytes) -> bytes:
    body = b" %s=%s\n" % (key, value)
    return b"%07d" % (len(body) + 7) + body


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA], ids=["bzip2", "lzma"])
def test_a_zip_of_zeros_is_decoded_a_little_at_a_time(tmp_path, dest, method):
    result, peak = traced(tmp_path, "m.zip", zip_of({"zeros": bytes(48 * MIB), "text": b"abc"}, method))

    result.ok()
    assert peak < 16 * MIB
    assert tree(dest) == {"zeros": bytes(48 * MIB), "text": b"abc"}


def test_an_lzma_zip_that_declares_a_huge_window_does_not_get_it(tmp_path, dest):
    content = bytearray(zip_of({"a": bytes(MIB)}, zipfile.ZIP_LZMA))
    struct.pack_into("<I", content, 30 + len("a") + 5, 2**31)

    result, peak = traced(tmp_path, "m.zip", bytes(content))

    result.ok()
    assert peak < 48 * MIB
    assert tree(dest) == {"a": bytes(MIB)}


def test_global_headers_are_not_kept(tmp_path, dest):
    headers = b"".join(header(tarfile.XGLTYPE, pax(b"key%d" % n, b"x" * 900_000)) for n in range(40))

    result, peak = traced(tmp_path, "m.tar.gz", gzip.compress(headers + tar_of({"a": b"1"}), 1))

    result.ok()
    assert peak < 8 * MIB
    assert tree(dest) == {"a": b"1"}


COSTLY_HEADERS = {
    "chained": lambda: header(tarfile.XHDTYPE, pax(b"comment", b"x" * 900_000)) * 40,
    "chained-names": lambda: header(tarfile.GNUTYPE_LONGNAME, b"x" * 900_000) * 40,
    "chained-empty": lambda: header(tarfile.XHDTYPE, b"") * 5000,
    "digits": lambda: header(tarfile.XHDTYPE, pax(b"comment", b"1" * 900_000)),
    "overlapping": lambda: header(tarfile.XHDTYPE, b"2 " * 400_000 + b"=\n"),
    "negative-size": lambda: header(tarfile.XHDTYPE, pax(b"size", b"-512")),
}


@pytest.mark.parametrize("name", COSTLY_HEADERS)
def test_headers_that_would_cost_much_are_refused(tmp_path, name):
    result, peak = traced(
        tmp_path, "m.tar.gz", gzip.compress(COSTLY_HEADERS[name]() + tar_of({"a": b"1"}), 1)
    )

    result.fails(Exit.CORRUPT, "m.tar.gz")
    assert peak < 8 * MIB


@pytest.mark.parametrize(
    ("members", "comment", "code"),
    [(300_000, b"", Exit.UNSAFE_CONTENT), (300, bytes(60_000), Exit.CORRUPT)],
    ids=["many-members", "long-comments"],
)
def test_a_huge_zip_directory_is_refused_before_it_is_loaded(tmp_path, members, comment, code):
    """Its last record says that it has one member, which zipfile would ignore."""
    buffer, info = io.BytesIO(), zipfile.ZipInfo("a")
    info.comment = comment
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(info, b"")
    content = buffer.getvalue()
    start, end = content.index(b"PK\x01\x02"), bytearray(content[-22:])
    directory = content[start:-22] * members
    struct.pack_into("<I", end, 12, len(directory))

    result, peak = traced(tmp_path, "m.zip", content[:start] + directory + end, STORAGE_MAX_FILES=1000)

    result.fails(code)
    assert peak < 40 * MIB  # Most of it is the download's buffers.


def with_window(suffix: str, window: int, data: bytes) -> bytes:
    if suffix == "zst":
        options = zstandard.ZstdCompressionParameters(window_log=window.bit_length() - 1)
        encoder = zstandard.ZstdCompressor(compression_params=options).compressobj()
        return encoder.compress(data) + encoder.flush()
    # Encoding with such a window takes gigabytes, so only the block's header is changed.
    stream = bytearray(lzma.compress(data, preset=0))
    stream[16] = 2 * (window.bit_length() - 13)
    stream[20:24] = zlib.crc32(stream[12:20]).to_bytes(4, "little")
    return bytes(stream)


@pytest.mark.parametrize("suffix", ["xz", "zst"])
def test_a_window_is_refused_only_if_it_would_be_filled_past_the_memory_limit(tmp_path, dest, suffix):
    small, large = noise(1000), bytes(120 * MIB)
    archives = {"small": (2**29, small), "huge": (2**29, large), "long": (2**27, large)}
    for name, (window, data) in archives.items():
        write_tree(tmp_path, {f"{name}.bin.{suffix}": with_window(suffix, window, data)})
    limited = [sys.executable, "-Sc", PEAK_MEMORY, "/usr/bin/env", "prlimit", f"--rss={100 * MIB}", *COMMAND]

    quick(str(tmp_path / f"small.bin.{suffix}"), dest).ok()
    assert tree(dest) == {"small.bin": small}
    quick(str(tmp_path / f"huge.bin.{suffix}"), dest).fails(Exit.UNSAFE_CONTENT, "window")
    result = run(tmp_path / f"long.bin.{suffix}", dest, command=limited).fails(
        Exit.UNSAFE_CONTENT, "memory limit"
    )
    assert int(result.stdout) <= 100 * 1024
    quick(str(tmp_path / f"long.bin.{suffix}"), dest).ok()
    assert (dest / "long.bin").stat().st_size == len(large)
    (dest / "long.bin").unlink()
