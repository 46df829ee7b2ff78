"""The models that are fetched, and the check that one arrived."""

import functools
import io
import os
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal

import numpy

from tests.support.command import MANIFEST, tree

KIB, MIB, GIB = 2**10, 2**20, 2**30
_HUB_CLIENTS_CACHE = ".cache"
NAME_FORMAT = "part-{:06}.bin"


@dataclass(frozen=True)
class Shape:
    """A model of `count` files of `size` bytes each, and how it is stored."""

    name: str
    title: str
    count: int
    size: int
    store: Literal["s3", "azure", "hub", "gcs", "oci"] = "s3"
    # Stored as one .tar.gz.
    packed: bool = False
    # Uploaded with no CRC, as `mc` and older SDKs do, so that the ETag is the only checksum.
    md5_only: bool = False
    # Real files, in place of `count` generated ones.
    directory: Callable[[], Path] | None = None

    @property
    def total(self) -> int:
        if self.directory:
            return sum(file.stat().st_size for file in self.directory().rglob("*") if file.is_file())
        return self.count * self.size

    @property
    def prefix(self) -> str:
        """Where the shape is stored."""
        return f"{self.name}-{self.count}x{self.size}"

    def shrunk(self, divisor: int) -> "Shape":
        if self.count > 100:
            return replace(self, count=max(1, self.count // divisor))
        return replace(self, size=max(KIB, self.size // divisor))

    def blocks(self, number: int) -> Iterator[bytes]:
        """One file's content. Each block is stamped with its place, so a misplaced one shows."""
        weights = _weights()
        for offset in range(0, self.size, MIB):
            stamp = b"%08d%016d" % (number, offset)
            start = (number * 4100 + offset) % (len(weights) - MIB)
            yield stamp + weights[start : start + min(MIB, self.size - offset) - len(stamp)]

    def write(self, number: int, file: BinaryIO) -> None:
        file.writelines(self.blocks(number))

    def write_archive(self, file: BinaryIO, directory: str = "") -> None:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=6) as archive:
            for number in range(self.count):
                member = tarfile.TarInfo(directory + NAME_FORMAT.format(number))
                member.size = self.size
                archive.addfile(member, io.BytesIO(b"".join(self.blocks(number))))

    def check(self, dest: Path) -> None:
        """Raise unless `dest` holds exactly this model, byte for byte."""
        if self.directory:
            fetched = tree(dest)
            if "model.safetensors" not in fetched or not fetched.items() <= tree(self.directory()).items():
                raise RuntimeError("the weights are missing, or a file has the wrong bytes")
            return
        names = [NAME_FORMAT.format(number) for number in range(self.count)]
        if odd := (set(os.listdir(dest)) - {MANIFEST, _HUB_CLIENTS_CACHE}) ^ set(names):
            raise RuntimeError(f"{len(odd)} files are missing or extra, such as {min(odd)}")
        for number, name in enumerate(names):
            with open(dest / name, "rb") as file:
                if any(file.read(len(block)) != block for block in self.blocks(number)) or file.read(1):
                    raise RuntimeError(f"{name} has the wrong bytes")


@functools.cache
def _weights() -> bytes:
    """Normally distributed float32, which compresses as little as real weights do."""
    return (numpy.random.default_rng(0).standard_normal(4 * MIB, numpy.float32) * 0.02).tobytes()


def _trainer_directory() -> Path:
    from tests.mutation.families.huggingface import trainer_directory

    return trainer_directory()


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("tiny", "one 40 KB file", 1, 40_000),
        Shape("many", "2,000 files of 16 KiB", 2_000, 16 * KIB),
        Shape("large", "one 1 GiB file", 1, GIB),
        Shape("shards", "4 shards of 256 MiB", 4, 256 * MIB),
        Shape("large-md5", "one 1 GiB file, MD5 only", 1, GIB, md5_only=True),
        Shape("archive", ".tar.gz of 4 x 64 MiB", 4, 64 * MIB, packed=True),
        Shape("azure-tiny", "Azure: one 40 KB file", 1, 40_000, "azure"),
        Shape("azure-many", "Azure: 2,000 files of 16 KiB", 2_000, 16 * KIB, "azure"),
        Shape("azure-shards", "Azure: 4 shards of 256 MiB", 4, 256 * MIB, "azure"),
        Shape("hub-large", "Hub: one 1 GiB file", 1, GIB, "hub"),
        Shape("hub-shards", "Hub: 4 shards of 256 MiB", 4, 256 * MIB, "hub"),
        Shape("hub-shards-x2", "Hub: 8 shards of 256 MiB", 8, 256 * MIB, "hub"),
        Shape("gcs-shards", "GCS: 4 shards of 256 MiB", 4, 256 * MIB, "gcs"),
        Shape("modelcar", "OCI: a modelcar of 4 x 64 MiB", 4, 64 * MIB, "oci", packed=True),
        Shape("trainer", "a Trainer's output directory", 1, MIB, directory=_trainer_directory),
        Shape("many-x10", "20,000 files of 16 KiB", 20_000, 16 * KIB),
        Shape("large-tenth", "one 102 MiB file", 1, GIB // 10),
        Shape("crowd", "100,000 files of 1 KiB", 100_000, KIB),
    )
}
