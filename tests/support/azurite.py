"""Microsoft's Azure Blob emulator. It checks signatures, SAS tokens and, over TLS, a bearer token's claims.

Tests take the fixtures `container` (new and empty), `azure_proxy`, `azurite` and `tls_azurite`:

    container.put({"model/a.bin": b"..."})
    run(container.uri("model"), dest, env=container.env())                  # straight to Azurite
    run(container.uri("model"), dest, env=container.env(azure_proxy.url))   # through the proxy

The URI names ACCOUNT.blob.core.windows.net, so it must never be run without an `env` that points elsewhere.
Azurite also takes the account from the Host header, so a `tunnel.Tunnel` can stand in for that name.
"""

import base64
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tests.support import certificates, tools
from tests.support.wire import Request, is_pointer

if TYPE_CHECKING:
    from azure.storage.blob import ContainerClient

ACCOUNT = "testaccount"
KEY = base64.b64encode(b"the key of the test account, 7be1").decode()
HOST = f"{ACCOUNT}.blob.core.windows.net"


def is_listing(request: Request) -> bool:
    return request.query.get("comp") == "list"


def is_download(request: Request) -> bool:
    return request.method == "GET" and not (is_listing(request) or is_pointer(request))


class Azurite:
    """Starts at once. `wrapper` goes before the program, as `taskset` would."""

    def __init__(
        self, folder: Path, *, tls: bool = False, in_memory: bool = True, wrapper: Sequence[object] = ()
    ) -> None:
        from azure.storage.blob import BlobServiceClient

        port = tools.free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        files = certificates.loopback()
        self.ca = files.ca if tls else None
        options = ["--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
        options += ["--skipApiVersionCheck", "--disableTelemetry"]
        options += ["--inMemoryPersistence"] if in_memory else ["--location", folder]
        options += ["--cert", files.certificate, "--key", files.key, "--oauth", "basic"] if tls else []
        folder.mkdir(parents=True, exist_ok=True)
        self.server = tools.Server(
            [*wrapper, tools.npm("azurite@3.37.0") / "azurite-blob", *options],
            port=port,
            log=folder / "azurite.log",
            cwd=folder,
            env={"PATH": tools.node_path(), "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
        )
        self.client = BlobServiceClient(
            f"{self.url}/{ACCOUNT}",
            {"account_name": ACCOUNT, "account_key": KEY},
            connection_verify=str(files.ca),
            use_env_settings=False,
        )

    def keyless_env(self, endpoint: str | None = None) -> dict[str, str]:
        trust = {"SSL_CERT_FILE": str(self.ca)} if self.ca else {}
        return {"AZURE_SERVICE_URL": f"{endpoint or self.url}/{ACCOUNT}"} | trust

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        return self.keyless_env(endpoint) | {"AZURE_STORAGE_ACCESS_KEY": KEY}

    def container(self, name: str | None = None, public: str | None = None) -> "Container":
        """`public` is "blob" to let anyone read, or "container" to let anyone list as well."""
        name = name or f"container-{secrets.token_hex(6)}"
        return Container(self, name, self.client.create_container(name, public_access=public))

    def account_sas(self) -> str:
        from azure.storage.blob import generate_account_sas

        return generate_account_sas(ACCOUNT, KEY, "co", "rl", datetime.now(UTC) + timedelta(hours=1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.server.stop()


@dataclass(frozen=True)
class Container:
    azurite: Azurite
    name: str
    client: "ContainerClient"

    def uri(self, path: str = "") -> str:
        return f"https://{HOST}/{self.name}/{path}"

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        return self.azurite.env(endpoint)

    def put(self, files: Mapping[str, bytes], prefix: str = "", **options: Any) -> None:
        """Files of up to 64 MiB get an MD5, as on Azure. `prefix` is a folder; `options` are the SDK's."""

        def put_one(path: str) -> None:
            key = f"{prefix}/{path}" if prefix else path
            self.client.upload_blob(key, files[path], overwrite=True, **options)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put_one, files))

    def delete(self, *keys: str) -> None:
        for key in keys:
            self.client.delete_blob(key)

    def sas(self, blob: str | None = None, permission: str = "rl", hours: float = 1) -> str:
        from azure.storage.blob import generate_blob_sas, generate_container_sas

        terms = {"account_key": KEY, "expiry": datetime.now(UTC) + timedelta(hours=hours)}
        if blob:
            return generate_blob_sas(ACCOUNT, self.name, blob, permission="r", **terms)
        return generate_container_sas(ACCOUNT, self.name, permission=permission, **terms)
