"""Pods whose server's image is pulled from a registry in the guest, for the tests and the benchmark."""

import gzip
import hashlib
import io
import json
import os
import secrets
import tarfile
from typing import Any

import jsonpatch

from initializer.admission import AdmissionSettings, review
from tests.cluster import stock
from tests.node import disks
from tests.node.guest import Guest
from tests.node.images import OURS
from tests.support import debian
from tests.support.minio import ADMIN

REGISTRY_PORT = 5000

_OCI = "application/vnd.oci.image"
_CONFIG = {
    "version": 0.1,
    "http": {"addr": f"127.0.0.1:{REGISTRY_PORT}"},
    "storage": {"filesystem": {"rootdirectory": "/tmp/registry/data"}},
}
_START = f"""
chmod +x /tmp/registry/program
/tmp/registry/program serve /tmp/registry/config.yml > /var/log/registry.log 2>&1 &
until curl -sf http://127.0.0.1:{REGISTRY_PORT}/v2/; do kill -0 $!; sleep 1; done
"""
_PUSH = f"""
cd $DIRECTORY; url=http://127.0.0.1:{REGISTRY_PORT}/v2/$NAME
for blob in sha256:*; do
    upload=$(curl -sf -X POST -w '%header{{location}}' $url/blobs/uploads/)
    curl -sSf --upload-file $blob "$upload&digest=$blob"
done
curl -sSf --upload-file manifest -H 'content-type: {_OCI}.manifest.v1+json' $url/manifests/v1
"""
# It prints its weights' checksum over and over.
_SERVE = "echo started; while /opt/busybox sha256sum /mnt/models/weights.dat; do /opt/busybox sleep 3; done"


def start_registry(guest: Guest) -> None:
    program = (debian.unpacked("docker-registry") / "usr/bin/docker-registry").read_bytes()
    guest.write_tree("/tmp/registry", {"program": program, "config.yml": json.dumps(_CONFIG).encode()})
    guest.once(_START)


def push_server_image(guest: Guest, padding: int = 0) -> str:
    """Push a new image with one program, and no /bin or /lib. Return its name, without the registry's."""
    files = {
        "opt/busybox": (disks.system() / "busybox").read_bytes(),
        "opt/padding": os.urandom(padding + 16),
    }
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    rootfs = {"type": "layers", "diff_ids": [_digest(packed.getvalue())]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    layer = gzip.compress(packed.getvalue())
    described = {
        "config": _describe(config, "config.v1+json"),
        "layers": [_describe(layer, "layer.v1.tar+gzip")],
    }
    manifest = json.dumps({"schemaVersion": 2, "mediaType": f"{_OCI}.manifest.v1+json", **described})
    name = f"server-{secrets.token_hex(4)}"
    blobs = {_digest(blob): blob for blob in (config, layer)}
    directory = guest.write_tree(f"/tmp/{name}", blobs | {"manifest": manifest.encode()})
    guest.sh(_PUSH, {"DIRECTORY": directory, "NAME": name}).ok()
    return f"{name}:v1"


def _digest(blob: bytes) -> str:
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


def _describe(blob: bytes, kind: str) -> dict[str, Any]:
    return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(blob), "size": len(blob)}


def admitted_spec(image: str, uri: str, endpoint: str, **options: str) -> dict[str, Any]:
    """The spec of a KServe pod with these annotations, as the webhook leaves it."""
    server = {"image": image, "command": ["/opt/busybox", "sh", "-c", _SERVE]}
    pod = stock.annotated(stock.kserve(server, {stock.MODELS: uri}), **options)
    pod["spec"]["initContainers"][0]["env"] = stock.variables(AWS_ENDPOINT_URL=endpoint, **ADMIN.env())
    decision = review(pod, None, AdmissionSettings.model_validate({"image": OURS}))
    return jsonpatch.apply_patch(pod, decision.patch)["spec"]
