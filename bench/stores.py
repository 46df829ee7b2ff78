"""MinIO and Azurite over TLS on the server's core, each reachable over two links."""

import contextlib
import os
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from bench.shapes import MIB, NAME_FORMAT, Shape
from tests.support import azurite, certificates, tools
from tests.support.minio import Minio

PROGRAMS = Path(__file__).with_name("programs")
LINKS = ("loopback", "shaped")
DELAY_SECONDS = 0.030
BYTES_PER_SECOND = 50e6
BUCKET = "models"
S5CMD = "s5cmd==2.3.0"
_MAX_FILES_FOR_BOTO3 = 5000


class Store(ABC):
    """A running server that holds the shapes, with a relay in front of it for the shaped link."""

    def __init__(self, directory: Path, core: int, cleanup: contextlib.ExitStack) -> None:
        self.directory = directory
        self.ca = certificates.loopback().ca
        directory.mkdir(parents=True, exist_ok=True)
        pinned = ("taskset", "--cpu-list", core)
        self._server = self._start(pinned, cleanup)
        self._counter = directory / "delivered"
        self._counter.write_bytes(bytes(8))
        port = tools.free_port()
        link = (port, self._server.port, DELAY_SECONDS, BYTES_PER_SECOND, self._counter)
        command = [*pinned, sys.executable, "-P", PROGRAMS / "shaper.py", *link]
        self._shaper = cleanup.enter_context(tools.Server(command, port=port, log=directory / "shaper.log"))

    @abstractmethod
    def _start(self, wrapper: Sequence[object], cleanup: contextlib.ExitStack) -> tools.Server: ...

    @abstractmethod
    def _upload(self, shape: Shape) -> None: ...

    @abstractmethod
    def remove(self, shape: Shape) -> None: ...

    @abstractmethod
    def uri(self, shape: Shape, link: str) -> str: ...

    @abstractmethod
    def env(self, link: str) -> dict[str, str]: ...

    def port(self, link: str) -> int:
        return (self._shaper if link == "shaped" else self._server).port

    def url(self, link: str) -> str:
        return f"https://127.0.0.1:{self.port(link)}"

    @contextlib.contextmanager
    def holding(self, shape: Shape, *, keep: bool) -> Iterator[None]:
        """Upload a shape, and remove it afterwards unless it is kept, to spare the disk."""
        done = self.directory / f"{shape.prefix}.uploaded"
        if not done.exists():
            self._upload(shape)
            done.touch()
        yield
        if not keep:
            self.remove(shape)
            done.unlink()

    def delivered(self) -> int:
        """Bytes sent over the shaped link so far."""
        return int.from_bytes(self._counter.read_bytes(), sys.byteorder)

    def counters(self) -> dict[str, float]:
        """Running totals. The CPU times show whether the far side was the bottleneck."""
        return {
            "server_cpu_s": _cpu_seconds(self._server),
            "shaper_cpu_s": _cpu_seconds(self._shaper),
            "link_bytes": self.delivered(),
        }


def _cpu_seconds(server: tools.Server) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(") ")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Bucket(Store):
    """A store that is filled through its own API."""

    @abstractmethod
    def _put(self, key: str, file: BinaryIO, shape: Shape) -> None: ...

    def _upload(self, shape: Shape) -> None:
        def put_one(number: int) -> None:
            with tempfile.SpooledTemporaryFile(MIB, dir=self.directory) as file:
                if shape.packed:
                    shape.write_archive(file)
                else:
                    shape.write(number, file)
                file.seek(0)
                name = "model.tar.gz" if shape.packed else NAME_FORMAT.format(number)
                self._put(f"{shape.prefix}/{name}", file, shape)

        with ThreadPoolExecutor(8 if shape.size < MIB else 1) as pool:
            list(pool.map(put_one, range(1 if shape.packed else shape.count)))


class S3(Bucket):
    def _start(self, wrapper: Sequence[object], cleanup: contextlib.ExitStack) -> tools.Server:
        self._minio = cleanup.enter_context(Minio(self.directory, tls=True, wrapper=wrapper))
        if not self._minio.client.list_buckets()["Buckets"]:
            self._minio.bucket(BUCKET)
        return self._minio.server

    def _put(self, key: str, file: BinaryIO, shape: Shape) -> None:
        """As boto3 and `aws s3 cp` do by default: parts of 8 MiB, each with a CRC-32."""
        client = self._minio.plain_client if shape.md5_only else self._minio.client
        if shape.size < MIB:
            client.put_object(Bucket=BUCKET, Key=key, Body=file.read())
        else:
            client.upload_fileobj(file, BUCKET, key)

    def _upload(self, shape: Shape) -> None:
        if shape.directory:
            self._copy_in(shape.directory(), shape)
        elif shape.count > _MAX_FILES_FOR_BOTO3:
            with tempfile.TemporaryDirectory(dir=self.directory) as directory:
                for number in range(shape.count):
                    Path(directory, NAME_FORMAT.format(number)).write_bytes(b"".join(shape.blocks(number)))
                self._copy_in(Path(directory), shape)
        else:
            super()._upload(shape)

    def _copy_in(self, directory: Path, shape: Shape) -> None:
        """s5cmd uploads many files far sooner than boto3 does. It sends no CRC, so MD5 is checked."""
        copy = [
            "--log=error",
            "--endpoint-url",
            self.url("loopback"),
            "cp",
            f"{directory}/",
            self.uri(shape, "") + "/",
        ]
        tools.call(tools.conda(S5CMD) / "bin/s5cmd", *copy, env=self.env("loopback"))

    def remove(self, shape: Shape) -> None:
        shutil.rmtree(next(self.directory.glob(f"*/{BUCKET}/{shape.prefix}")))

    def uri(self, shape: Shape, link: str) -> str:
        return f"s3://{BUCKET}/{shape.prefix}"

    def env(self, link: str) -> dict[str, str]:
        return self._minio.env(self.url(link)) | {
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
        }


class Azure(Bucket):
    def _start(self, wrapper: Sequence[object], cleanup: contextlib.ExitStack) -> tools.Server:
        # Azurite saves its index only now and then, so what an earlier run uploaded may be gone.
        for marker in self.directory.glob("*.uploaded"):
            marker.unlink()
        data = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=self.directory)))
        self._azurite = cleanup.enter_context(
            azurite.Azurite(data, tls=True, in_memory=False, wrapper=wrapper)
        )
        self._container = self._azurite.container(BUCKET)
        return self._azurite.server

    def _put(self, key: str, file: BinaryIO, shape: Shape) -> None:
        self._container.put({key: file.read()})

    def remove(self, shape: Shape) -> None:
        self._container.delete(*(f"{shape.prefix}/{NAME_FORMAT.format(n)}" for n in range(shape.count)))

    def uri(self, shape: Shape, link: str) -> str:
        return self._container.uri(shape.prefix)

    def env(self, link: str) -> dict[str, str]:
        return self._azurite.env(self.url(link)) | {"REQUESTS_CA_BUNDLE": str(self.ca)}
