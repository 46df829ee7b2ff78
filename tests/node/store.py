"""The data disk of the guest's MinIO. Large models are uploaded on the host, as emulation is too slow."""

import functools
import io
import random
import tarfile
from pathlib import Path

from tests.node import disks
from tests.support import tools
from tests.support.minio import ADMIN, Minio, minio_program

MIB = 2**20
BUCKET = "models"
ENDPOINT = "http://127.0.0.1:9000"
ENV = {"AWS_ENDPOINT_URL": ENDPOINT} | ADMIN.env()

# The MiB of each file, by model. `archive/model.tar.gz` holds the files of `shards`, and is itself small.
LARGE_MODELS = {
    "single": {"weights.bin": 256},
    "shards": {f"part-{number}.bin": 64 for number in range(4)},
    "half": {"weights.bin": 96},
    "half-v2": {"weights.bin": 96},
}
_PART = 16 * MIB


@functools.cache
def _block(model: str, path: str) -> bytes:
    return random.Random(f"{model}/{path}").randbytes(4096)


def content(model: str, path: str) -> bytes:
    return _block(model, path) * (LARGE_MODELS[model][path] * MIB // 4096)


def _archive() -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for path, size in LARGE_MODELS["shards"].items():
            member = tarfile.TarInfo(path)
            member.size = size * MIB
            archive.addfile(member, io.BytesIO(content("shards", path)))
    return packed.getvalue()


def disk() -> Path:
    def build(directory: Path) -> None:
        with disks.scratch(directory) as home:
            # With no key service, as in the guest: MinIO would encrypt its own settings with it.
            with Minio(home, env={"MINIO_KMS_SECRET_KEY": ""}) as minio:
                bucket = minio.bucket(BUCKET)
                for model, files in LARGE_MODELS.items():
                    for path in files:
                        data = content(model, path)
                        parts = [data[start : start + _PART] for start in range(0, len(data), _PART)]
                        bucket.put_parts(f"{model}/{path}", parts, "CRC32")
                bucket.put({"archive/model.tar.gz": _archive()})
            disks.make_disk(directory / "store.img", "8G", home)

    pins = ["node-store", minio_program().parents[1].name, repr(LARGE_MODELS), repr(ADMIN)]
    return tools.cached(pins, build) / "store.img"
