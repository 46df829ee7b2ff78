"""The Hub, GCS and a registry as static files behind nginx, which is cheap enough not to set the pace.

Each holds the responses that its clients ask for, rendered beforehand. There is no authentication.
"""

import base64
import contextlib
import hashlib
import json
import shutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from awscrt.checksums import crc32c

from bench.shapes import NAME_FORMAT, Shape
from bench.stores import Store
from tests.servers.environments import nginx
from tests.support import certificates, tools

_COMMIT = "c0" * 20
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; user root;
events {{ worker_connections 512; }}
http {{
  access_log off; keepalive_requests 100000; output_buffers 2 256k;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  types {{ application/json json; }} default_type application/octet-stream;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate {tls.certificate}; ssl_certificate_key {tls.key};
    ssl_ciphers ECDHE+AESGCM; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
    root {root}; add_header X-Repo-Commit {commit};
    location / {{ try_files $uri $uri.json /download$uri =404; }}
    location ~ /manifests/ {{ default_type {manifest}; }}
    location = /v2/ {{ return 200 '{{}}'; }}
  }}
}}
"""


class Static(Store):
    def _start(self, wrapper: Sequence[object], cleanup: contextlib.ExitStack) -> tools.Server:
        port, config = tools.free_port(), self.directory / "nginx.conf"
        values = {"port": port, "tls": certificates.loopback(), "commit": _COMMIT, "manifest": _MANIFEST}
        config.write_text(_CONFIG.format(root=self.directory / "root", **values))
        command = [*wrapper, nginx(), "-p", self.directory, "-c", config, "-e", "stderr"]
        return cleanup.enter_context(tools.Server(command, port=port, log=self.directory / "nginx.log"))

    @abstractmethod
    def _upload(self, shape: Shape) -> None: ...

    def remove(self, shape: Shape) -> None:
        shutil.rmtree(self.directory / "root")

    def env(self, link: str) -> dict[str, str]:
        return dict.fromkeys(("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"), str(self.ca))

    def _file(self, path: str) -> Path:
        file = self.directory / "root" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def _write_model(self, shape: Shape, directory: str) -> list[tuple[str, str, bytes]]:
        """Return each file's name, SHA-256 and CRC-32C."""
        written = []
        for number in range(shape.count):
            name, digest, crc = NAME_FORMAT.format(number), hashlib.sha256(), 0
            with self._file(f"{directory}/{name}").open("wb") as file:
                for block in shape.blocks(number):
                    file.write(block)
                    digest.update(block)
                    crc = crc32c(block, crc)
            written.append((name, digest.hexdigest(), crc.to_bytes(4)))
        return written


class Hub(Static):
    def _upload(self, shape: Shape) -> None:
        name = f"acme/{shape.prefix}"
        files = self._write_model(shape, f"{name}/resolve/{_COMMIT}")
        info = {"id": name, "sha": _COMMIT, "siblings": [{"rfilename": path} for path, _, _ in files]}
        lfs = {"size": shape.size, "pointerSize": 130}
        tree = [
            {
                "type": "file",
                "path": path,
                "oid": sha256[:40],
                "size": shape.size,
                "lfs": lfs | {"oid": sha256},
            }
            for path, sha256, _ in files
        ]
        for path, document in (("", info), ("/revision/main", info), (f"/tree/{_COMMIT}", tree)):
            self._file(f"api/models/{name}{path}.json").write_text(json.dumps(document))

    def uri(self, shape: Shape, link: str) -> str:
        return f"hf://acme/{shape.prefix}"

    def env(self, link: str) -> dict[str, str]:
        return super().env(link) | {"HF_ENDPOINT": self.url(link), "HF_HUB_DISABLE_TELEMETRY": "1"}


class Gcs(Static):
    """Reads carry no x-goog-hash, so kserve-storage checks nothing here. We check the listed CRC-32C."""

    def _upload(self, shape: Shape) -> None:
        bucket = f"storage/v1/b/{shape.prefix}"
        common = {"bucket": shape.prefix, "size": str(shape.size), "generation": "1"}
        items = [
            common | {"name": f"m/{name}", "crc32c": base64.b64encode(crc).decode()}
            for name, _, crc in self._write_model(shape, f"download/{bucket}/o/m")
        ]
        self._file(f"{bucket}/o.json").write_text(json.dumps({"kind": "storage#objects", "items": items}))

    def uri(self, shape: Shape, link: str) -> str:
        return f"gs://{shape.prefix}/m"

    def env(self, link: str) -> dict[str, str]:
        return super().env(link) | {"STORAGE_EMULATOR_HOST": self.url(link)}


class Oci(Static):
    """A modelcar image with one gzip layer."""

    def _upload(self, shape: Shape) -> None:
        def blob(written: Path, kind: str) -> dict[str, object]:
            with written.open("rb") as file:
                digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
            size = written.rename(written.with_name(digest)).stat().st_size
            return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": size}

        layer, config = (self._file(f"v2/acme/{shape.prefix}/blobs/{name}") for name in ("layer", "config"))
        with layer.open("wb") as file:
            shape.write_archive(file, "models/")
        config.write_text(json.dumps({"os": "linux", "architecture": "amd64"}))
        manifest = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": blob(config, "config.v1+json")}
        manifest["layers"] = [blob(layer, "layer.v1.tar+gzip")]
        self._file(f"v2/acme/{shape.prefix}/manifests/v1").write_text(json.dumps(manifest))

    def uri(self, shape: Shape, link: str) -> str:
        return f"oci://127.0.0.1:{self.port(link)}/acme/{shape.prefix}:v1"
