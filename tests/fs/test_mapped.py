"""Parts that came early are hashed from the page cache, or read back where it cannot be mapped."""

import os
import sys
from pathlib import Path

import pytest

from initializer.fs.mapped import WINDOW, mapped_range
from tests.support.command import manifest_files, run, tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import Delay, FaultProxy
from tests.support.samples import MIB, digests, noise

CONTENT = noise(2 * WINDOW + 5000)
EDGES = (0, 1, 4096, WINDOW - 1, WINDOW + 1, len(CONTENT))


def mapped(descriptor: int, start: int, end: int) -> bytes:
    return b"".join(map(bytes, mapped_range(descriptor, start, end)))


def test_any_range_is_read_exactly(disk: Path) -> None:
    (disk / "file").write_bytes(CONTENT)
    with (disk / "file").open("rb") as file:
        for start, end in ((start, end) for start in EDGES for end in EDGES if start < end):
            assert mapped(file.fileno(), start, end) == CONTENT[start:end], (start, end)


def test_a_file_that_shrinks_ends_the_range_and_not_the_process(disk: Path) -> None:
    (disk / "file").write_bytes(CONTENT)
    with (disk / "file").open("rb") as file:
        chunks = mapped_range(file.fileno(), 0, len(CONTENT))
        assert next(chunks) == CONTENT[:WINDOW]
        os.truncate(disk / "file", WINDOW + 1)

        assert list(chunks) == []
        assert mapped(file.fileno(), 0, len(CONTENT)) == b""


def test_only_a_disk_is_mapped() -> None:
    with open(os.memfd_create("file"), "wb", 0) as file:
        file.write(CONTENT)

        assert mapped(file.fileno(), 0, len(CONTENT)) == b""


MAPPING_AT_MOST = """
import itertools, sys
from initializer import cli
from initializer.transfer import part_sink

def limited(*arguments, real=part_sink.mapped_range, most=int(sys.argv.pop(1))):
    print("mapped", flush=True)
    return itertools.islice(real(*arguments), most)

part_sink.mapped_range = limited
cli.run()
"""


@pytest.mark.parametrize("windows", [0, 1, 99], ids=["refused", "fails-halfway", "whole"])
@pytest.mark.parametrize("checksum", ["CRC32", "SHA256"])
def test_parts_out_of_order_are_verified(
    bucket: Bucket, proxy: FaultProxy, disk: Path, checksum: str, windows: int
) -> None:
    parts = [noise(11 * MIB + 3, seed) for seed in range(3)]
    bucket.put_parts("m/w.bin", parts, checksum)
    proxy.add(Delay(0.5), lambda request: is_download(request) and "=0-" in request.headers["range"])
    command = (sys.executable, "-c", MAPPING_AT_MOST, str(windows), "--connections", "4")

    result = run(bucket.uri("m"), disk / "models", env=bucket.env(proxy.url), command=command).ok()

    assert "mapped" in result.stdout
    assert digests(tree(disk / "models")) == digests({"w.bin": b"".join(parts)})
    assert manifest_files(disk / "models")["w.bin"]["verified_by"] == f"{checksum.lower()}-multipart"
