"""A real MinIO, with a KMS key so that SSE-S3 and SSE-KMS work.

Tests take the fixtures `bucket` (new and empty), `proxy` (a FaultProxy before it), `minio` and `tls_minio`:

    bucket.put({"model/a.bin": b"..."})
    run(bucket.uri("model"), dest, env=bucket.env())              # straight to MinIO
    run(bucket.uri("model"), dest, env=bucket.env(proxy.url))     # through the proxy
    reader = minio.add_user([allow("s3:GetObject", f"{bucket.name}/model/*")])
    run(bucket.uri("model/a.bin"), dest, env=bucket.env() | reader.env())
"""

import base64
import functools
import json
import re
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import boto3
import botocore.exceptions
from botocore.config import Config

from tests.support import certificates, tools
from tests.support.wire import Request, is_pointer

KMS_KEY = "test-key"


def minio_program() -> Path:
    return tools.conda("minio-server==2025.01.20.14.49.07") / "bin/minio"


def mc_program() -> Path:
    return tools.conda("minio-client==2025.08.13.08.35.41") / "bin/mc"


class User(NamedTuple):
    access_key: str
    secret_key: str

    def env(self) -> dict[str, str]:
        return {"AWS_ACCESS_KEY_ID": self.access_key, "AWS_SECRET_ACCESS_KEY": self.secret_key}


ADMIN = User("test-admin", "test-admin-secret-5f0c1e")


def allow(action: str, resource: str, **condition: Any) -> dict[str, Any]:
    """A policy statement. `resource` is "bucket" or "bucket/pattern"."""
    statement = {"Effect": "Allow", "Action": [action], "Resource": [f"arn:aws:s3:::{resource}"]}
    return statement | ({"Condition": condition} if condition else {})


def _reads_objects(request: Request) -> bool:
    return request.method == "GET" and not re.search(r"[?&]upload(s|Id)\b", request.target)


def is_listing(request: Request) -> bool:
    return _reads_objects(request) and "/" not in request.path.strip("/")


def is_download(request: Request) -> bool:
    is_other = is_listing(request) or is_pointer(request) or "attributes" in request.query
    return _reads_objects(request) and not is_other


def scope(request: Request) -> tuple[str, str]:
    """The access key and the region that a request is signed with."""
    match = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", request.headers.get("authorization", ""))
    return (match[1], match[2]) if match else ("", "")


class S3Server:
    """What MinIO and the other real stores have in common. A subclass sets `server`."""

    admin = ADMIN
    region = "us-east-1"
    server: tools.Server

    def __init__(self, folder: Path, *, tls: bool = False) -> None:
        self.folder = folder
        self.port = tools.free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.ca = certificates.loopback().ca if tls else None
        self.client = self.client_for(self.admin)
        (folder / "data").mkdir(parents=True, exist_ok=True)

    def is_ready(self) -> bool:
        try:
            return tools.listening(self.port) and bool(self.client.list_buckets())
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False

    def client_for(self, user: User, service: str = "s3", endpoint: str | None = None, **config: str) -> Any:
        return boto3.session.Session().client(
            service,
            endpoint_url=endpoint or self.url,
            region_name=self.region,
            aws_access_key_id=user.access_key,
            aws_secret_access_key=user.secret_key,
            verify=str(self.ca) if self.ca else None,
            config=Config(signature_version="s3v4" if service == "s3" else "v4", proxies={}, **config),
        )

    @functools.cached_property
    def plain_client(self) -> Any:
        """Uploads with no checksum but the ETag, as `mc` and older SDKs do."""
        return self.client_for(self.admin, request_checksum_calculation="when_required")

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        trust = {"AWS_CA_BUNDLE": str(self.ca)} if self.ca else {}
        return {"AWS_ENDPOINT_URL": endpoint or self.url} | self.admin.env() | trust

    def bucket(self, name: str | None = None) -> "Bucket":
        name = name or f"bucket-{secrets.token_hex(6)}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.server.stop()


class Minio(S3Server):
    """Starts at once. `wrapper` goes before the program, as `taskset` would."""

    def __init__(
        self,
        folder: Path,
        *,
        tls: bool = False,
        wrapper: Sequence[object] = (),
        options: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder, tls=tls)
        certs = self.ca.parent if self.ca else folder / "no-certificates"
        usual = ["--address", self.address, "--certs-dir", certs, "--quiet"]
        self.server = tools.Server(
            [*wrapper, minio_program(), "server", folder / "data", *usual, *options],
            port=self.port,
            log=folder / "minio.log",
            ready=self.is_ready,
            env={
                "HOME": str(folder),
                "MINIO_ROOT_USER": ADMIN.access_key,
                "MINIO_ROOT_PASSWORD": ADMIN.secret_key,
                "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{base64.b64encode(bytes(range(32))).decode()}",
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                # Its default is sized from free memory and answers 503 beyond that.
                "MINIO_API_REQUESTS_MAX": "2000",
                **(env or {}),
            },
        )

    def mc(self, *arguments: object) -> str:
        """Run MinIO's own client, in which this server is `local`."""
        host = self.url.replace("://", f"://{ADMIN.access_key}:{ADMIN.secret_key}@")
        env = {"MC_HOST_local": host} | ({"SSL_CERT_FILE": str(self.ca)} if self.ca else {})
        return tools.call(mc_program(), "--config-dir", self.folder / "mc", *arguments, env=env)

    def add_user(self, statements: Sequence[Mapping[str, Any]]) -> User:
        user = User(f"user-{secrets.token_hex(6)}", secrets.token_hex(16))
        with tempfile.NamedTemporaryFile("w") as policy:
            json.dump({"Version": "2012-10-17", "Statement": statements}, policy)
            policy.flush()
            self.mc("admin", "policy", "create", "local", user.access_key, policy.name)
        self.mc("admin", "user", "add", "local", *user)
        self.mc("admin", "policy", "attach", "local", user.access_key, "--user", user.access_key)
        return user


@dataclass(frozen=True)
class Bucket:
    minio: Minio
    name: str

    def uri(self, path: str = "") -> str:
        return f"s3://{self.name}/{path}"

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        return self.minio.env(endpoint)

    def put(self, files: Mapping[str, bytes], prefix: str = "", **options: Any) -> None:
        """One PutObject for each file. `prefix` is a folder, and `options` are boto3's."""

        def put_one(path: str) -> None:
            key = f"{prefix}/{path}" if prefix else path
            self.minio.client.put_object(Bucket=self.name, Key=key, Body=files[path], **options)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put_one, files))

    def put_parts(
        self, key: str, parts: Sequence[bytes], algorithm: str | None = None, **options: Any
    ) -> None:
        """A multipart upload; all parts but the last need 5 MiB. With no `algorithm` it has only an ETag."""
        client, target = self.minio.client, {"Bucket": self.name, "Key": key}
        checksum = {"ChecksumAlgorithm": algorithm} if algorithm else {}
        target["UploadId"] = client.create_multipart_upload(**target, **checksum, **options)["UploadId"]
        done = []
        for number, part in enumerate(parts, 1):
            reply = client.upload_part(**target, **checksum, PartNumber=number, Body=part)
            fields = ["ETag", *([f"Checksum{algorithm}"] if algorithm else [])]
            done.append({"PartNumber": number} | {name: reply[name] for name in fields})
        client.complete_multipart_upload(**target, MultipartUpload={"Parts": done})

    def delete(self, *keys: str) -> None:
        for key in keys:
            self.minio.client.delete_object(Bucket=self.name, Key=key)

    def enable_versioning(self) -> None:
        self.minio.client.put_bucket_versioning(
            Bucket=self.name, VersioningConfiguration={"Status": "Enabled"}
        )

    def make_public(self) -> None:
        statements = [allow("s3:GetObject", f"{self.name}/*"), allow("s3:ListBucket", self.name)]
        policy = {
            "Version": "2012-10-17",
            "Statement": [s | {"Principal": {"AWS": ["*"]}} for s in statements],
        }
        self.minio.client.put_bucket_policy(Bucket=self.name, Policy=json.dumps(policy))

    def presigned_url(self, key: str) -> str:
        return self.minio.client.generate_presigned_url("get_object", {"Bucket": self.name, "Key": key})
