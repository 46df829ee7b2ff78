"""Debian's docker-registry, behind a token service of our own, and ways to push models to it."""

import base64
import datetime
import gzip
import hashlib
import http.client
import json
import os
import shutil
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import debian
from tests.support.hubs import json_reply
from tests.support.proxy import FaultProxy
from tests.support.samples import tar_of
from tests.support.tools import Server, free_port
from tests.support.wire import Reply, Request

try:
    from compression import zstd
except ImportError:
    from backports import zstd

USER, PASSWORD = "puller", "registry:password-83c1"
AUTH = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
REFRESH_TOKEN = "refresh-token-0b77"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
IMAGE_CONFIG = "application/vnd.oci.image.config.v1+json"
TAR_LAYER = "application/vnd.oci.image.layer.v1.tar"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]

_COMPRESS = {"": bytes, "gzip": lambda data: gzip.compress(data, 1, mtime=0), "zstd": zstd.compress}

Descriptor = dict[str, Any]


class Registry:
    """Anyone may pull below public/; all else takes the password or the refresh token."""

    def __init__(self, folder: Path) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._certificate = _self_signed(self._key)
        (folder / "tokens.pem").write_bytes(self._certificate.public_bytes(serialization.Encoding.PEM))
        self.tokens = FaultProxy(self._issue)
        port = free_port()
        # The realm has TLS, as a password goes there. Tests trust it with `certificates.loopback().ca`.
        token = {"realm": f"{self.tokens.tls_url}/token", "service": "registry", "issuer": "tests"}
        config = {
            "version": 0.1,
            "log": {"level": "error"},
            "http": {"addr": f"127.0.0.1:{port}"},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
            "auth": {"token": token | {"rootcertbundle": str(folder / "tokens.pem")}},
        }
        (folder / "config.yml").write_text(json.dumps(config))
        program = (
            shutil.which("docker-registry") or debian.unpacked("docker-registry") / "usr/bin/docker-registry"
        )
        self.server = Server([program, "serve", folder / "config.yml"], port=port, log=folder / "log")
        self.url = self.server.url
        self.address = f"127.0.0.1:{port}"

    def token(self, name: str, actions: Sequence[str], lifetime: int = 300) -> str:
        now = int(time.time())
        claims = {"iss": "tests", "aud": "registry", "sub": USER, "jti": uuid.uuid4().hex}
        claims |= {"nbf": now - 600, "iat": now - 600, "exp": now + lifetime}
        claims["access"] = [{"type": "repository", "name": name, "actions": list(actions)}]
        chain = [base64.b64encode(self._certificate.public_bytes(serialization.Encoding.DER)).decode()]
        return jwt.encode(claims, self._key, "ES256", {"x5c": chain})

    def _issue(self, request: Request) -> Reply:
        form = request.query | dict(parse_qsl(request.body.decode()))
        offered = request.headers.get("authorization") or form.get("refresh_token")
        if offered not in (None, f"Basic {AUTH}", REFRESH_TOKEN) or form.get("service") != "registry":
            return json_reply({"errors": [{"code": "UNAUTHORIZED", "message": "wrong password"}]}, 401)
        name = form.get("scope", "::").split(":")[1]
        actions = ["pull", "push"] if offered else ["pull"] * name.startswith("public/")
        return json_reply({"access_token" if request.body else "token": self.token(name, actions)})

    def repository(self, namespace: str = "team") -> "Repository":
        return Repository(self, f"{namespace}/model-{uuid.uuid4().hex[:8]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.server.stop()
        self.tokens.close()


class Repository:
    def __init__(self, registry: Registry, name: str) -> None:
        self.registry = registry
        self.name = name

    def uri(self, suffix: str = ":v1", address: str | None = None) -> str:
        return f"oci://{address or self.registry.address}/{self.name}{suffix}"

    def call(
        self, method: str, target: str, body: bytes = b"", kind: str = "application/octet-stream"
    ) -> str:
        """Returns the Location."""
        token = self.registry.token(self.name, ["*"])
        with closing(http.client.HTTPConnection(self.registry.address)) as connection:
            connection.request(
                method, target, body, {"Authorization": f"Bearer {token}", "Content-Type": kind}
            )
            reply = connection.getresponse()
            assert reply.status < 300, reply.read()
            return reply.getheader("location", "")

    def blob(self, content: bytes, kind: str, annotations: Mapping[str, str] | None = None) -> Descriptor:
        described = _describe(content, kind) | ({"annotations": annotations} if annotations else {})
        upload = urlsplit(self.call("POST", f"/v2/{self.name}/blobs/uploads/"))
        self.call("PUT", f"{upload.path}?{upload.query}&digest={described['digest']}", content)
        return described

    def layer(
        self, members: Mapping[str, Any], compression: str = "gzip", kind: str = TAR_LAYER
    ) -> Descriptor:
        return self.blob(_COMPRESS[compression](tar_of(members)), f"{kind}+{compression}".rstrip("+"))

    def manifest(self, document: Mapping[str, Any], tag: str) -> Descriptor:
        content = json.dumps({"schemaVersion": 2, **document}).encode()
        self.call("PUT", f"/v2/{self.name}/manifests/{tag}", content, document["mediaType"])
        return _describe(content, document["mediaType"])

    def push(
        self, *layers: Descriptor, tag: str = "v1", config: str = IMAGE_CONFIG, kind: str = MANIFEST
    ) -> Descriptor:
        settings = self.blob(json.dumps({"os": "linux", "architecture": ARCHITECTURE}).encode(), config)
        return self.manifest({"mediaType": kind, "config": settings, "layers": layers}, tag)

    def index(self, platforms: Mapping[str, Descriptor], tag: str = "v1") -> Descriptor:
        """Keys are such as "linux/arm64", or "" for no platform."""
        manifests = [
            child
            | ({"platform": dict(zip(("os", "architecture"), name.split("/"), strict=True))} if name else {})
            for name, child in platforms.items()
        ]
        return self.manifest({"mediaType": INDEX, "manifests": manifests}, tag)

    def model_pack(self, files: Mapping[str, bytes]) -> Descriptor:
        kind = "application/vnd.cncf.model.weight.v1.raw"
        layers = [
            self.blob(content, kind, {"org.cncf.model.filepath": path}) for path, content in files.items()
        ]
        return self.push(*layers, config="application/vnd.cncf.model.config.v1+json")


def docker_config(path: Path, logins: Mapping[str, Mapping[str, str]]) -> Path:
    path.write_text(json.dumps({"auths": logins}))
    return path


def _describe(content: bytes, kind: str) -> Descriptor:
    return {
        "mediaType": kind,
        "digest": f"sha256:{hashlib.sha256(content).hexdigest()}",
        "size": len(content),
    }


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tokens")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    return builder.add_extension(x509.BasicConstraints(True, None), True).sign(key, hashes.SHA256())
