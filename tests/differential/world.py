"""The same files in every kind of store, and one environment that reaches them all."""

import contextlib
import gzip
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from azure.storage.blob import ContentSettings

from tests.support import azure_files, azurite, gcs, tools
from tests.support.command import write_tree
from tests.support.minio import Minio
from tests.support.proxy import FaultProxy
from tests.support.rclone import rclone_program, remote, s3_remote
from tests.support.samples import KIB, noise, tar_of, zip_of
from tests.support.tunnel import Tunnel

Tree = Mapping[str, bytes]


def under(folder: str, files: Tree) -> dict[str, bytes]:
    return {f"{folder}/{path}": content for path, content in files.items()}


MODEL = {
    "weights.bin": noise(100 * KIB),
    "sub/notes.txt": b"notes",
    "a b+é.txt": b"odd name",
    ".hidden": b".",
}
MEMBERS = {"top/weights.bin": b"packed", "top/empty": b""}
DEEP = {"a": b"1", "1/2/3/4/5/6/b": b"2"}
TEXT = b"stored gzip-encoded"
GZIPPED = gzip.compress(TEXT, mtime=0)
ZIP, TAR = zip_of(MEMBERS), tar_of(MEMBERS, "gz")
FILES = {
    **under("tree", MODEL),
    **under("deep", DEEP),
    **under("with-empty", {"a": b"1", "empty": b""}),
    "twin/a": b"1",
    "twin-v2/b": b"2",
    "zipped/model.zip": ZIP,
    "packed/model.tar.gz": TAR,
    "packed/model.bin.gz": GZIPPED,
}


@dataclass(frozen=True)
class World:
    # For each store, what goes before a path in FILES. `NAME-root` is a bucket that holds only MODEL.
    bases: Mapping[str, str]
    env: Mapping[str, str]
    # The same stores as rclone remotes.
    remote_bases: Mapping[str, str]
    remote_env: Mapping[str, str]


@contextlib.contextmanager
def build(minio: Minio, emulator: gcs.Emulator, azure: azurite.Azurite, folder: Path) -> Iterator[World]:
    stores = {"s3": minio.bucket(), "gs": emulator.bucket(), "blob": azure.container(public="container")}
    for store in stores.values():
        store.put(FILES)
    stores["s3"].put({"encoded/a.txt": GZIPPED}, ContentEncoding="gzip")
    stores["gs"].put({"encoded/a.txt": GZIPPED}, contentEncoding="gzip")
    stores["blob"].put({"encoded/a.txt": GZIPPED}, content_settings=ContentSettings(content_encoding="gzip"))
    stores["gs"].put({"both": b"object", "both/a": b"1"})
    stores["blob"].put({"hns/sub/a": b"1"})
    stores["blob"].put({"hns": b"", "hns/sub": b""}, metadata={"hdi_isfolder": "true"})
    roots = {"s3-root": minio.bucket(), "gs-root": emulator.bucket(), "blob-root": azure.container()}
    for root in roots.values():
        root.put(MODEL)
    web = minio.bucket()
    web.make_public()
    web.put(FILES, ContentType="application/octet-stream")
    web.put({"typed/model.tar.gz": TAR}, ContentType="application/gzip")
    share = azure_files.Share()
    share.replace(FILES)
    local = write_tree(folder / "files", FILES)
    port = tools.free_port()
    serve = [rclone_program(), "serve", "http", local, "--addr", f"127.0.0.1:{port}", "--config", ""]

    with (
        FaultProxy(gcs.Front(emulator)) as google,
        FaultProxy(share) as files,
        Tunnel({azurite.HOST: azure.url, azure_files.HOST: files.url}) as tunnel,
        tools.Server(serve, port=port, log=folder / "index.log") as index,
    ):
        buckets = stores | roots
        bases = {name: bucket.uri() for name, bucket in buckets.items()}
        bases |= {"files": share.uri(), "http": f"{minio.url}/{web.name}/", "local": f"file://{local}/"}
        keys = {"AZURE_STORAGE_ACCESS_KEY": azurite.KEY, "STORAGE_EMULATOR_HOST": google.url}
        remote_bases = {
            name: f"{name.partition('-')[0]}://{bucket.name}/" for name, bucket in buckets.items()
        }
        remotes = s3_remote("s3", minio.url) | remote("web", type="http", url=index.url)
        remotes |= remote(
            "gs", type="google cloud storage", anonymous="true", endpoint=f"{google.url}/storage/v1/"
        )
        account = {
            "account": azurite.ACCOUNT,
            "key": azurite.KEY,
            "endpoint": f"{azure.url}/{azurite.ACCOUNT}",
        }
        remotes |= remote("blob", type="azureblob", **account)
        yield World(
            bases,
            minio.env() | keys | tunnel.env(),
            remote_bases | {"web": "web:", "local": f"{local}/"},
            remotes | tunnel.env(),
        )
    assert tunnel.refused == []
