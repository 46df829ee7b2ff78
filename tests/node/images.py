"""Our image, for Docker and containerd in the guest.

Importing it under emulation takes minutes, so the Dockerfile is built and imported once, onto a disk that is
kept. Each session adds one small layer, which replaces our package and entrypoint with the checkout's.
"""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from initializer.core.version import __version__
from tests.image.build import NAME, Buildah
from tests.node import disks
from tests.node.guest import Guest
from tests.support import tools

OURS = f"storage-initializer:{__version__}"
# The pause container, and every model server.
BUSYBOX = "busybox:test"

_OCI = "application/vnd.oci.image"
_CONTAINERD = f"""
mkdir -p /images && mount /dev/vdf /images
cat > /etc/containerd/config.toml <<END
version = 2
root = "/images/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/{BUSYBOX}"
END
containerd > /var/log/containerd.log 2>&1 &
until test -S /run/containerd/containerd.sock; do kill -0 $!; sleep 1; done
"""
_DOCKERD = """
dockerd --data-root /images/docker --containerd /run/containerd/containerd.sock --iptables=false \
    --bridge=none --exec-opt native.cgroupdriver=cgroupfs > /var/log/dockerd.log 2>&1 &
until curl -sf --unix-socket /run/docker.sock http://localhost/_ping; do kill -0 $!; sleep 1; done
"""
_DOCKER_LOAD = "docker load --input"
_CONTAINERD_LOAD = "ctr --namespace k8s.io images import"


def kept(checkout_disk: Path) -> Path:
    """The directory with `images.img`, and the manifest and config of the image that it holds."""

    def build(directory: Path) -> None:
        with disks.scratch(directory) as work:
            buildah = Buildah(work)
            buildah.build()
            buildah("push", "--disable-compression", "--format", "oci", NAME, f"dir:{work}/image")
            manifest = json.loads((work / "image/manifest.json").read_bytes())
            config, *layers = (
                (work / "image" / blob["digest"].removeprefix("sha256:")).read_bytes()
                for blob in (manifest["config"], *manifest["layers"])
            )
            (directory / "config.json").write_bytes(config)
            (directory / "layers.json").write_text(json.dumps([_describe(layer) for layer in layers]))
            (archives := work / "archives").mkdir()
            empty = json.loads(config) | {"rootfs": {"type": "layers", "diff_ids": []}, "history": []}
            (archives / "base.tar").write_bytes(_archive("base:test", empty, [], layers))
            (archives / "busybox.tar").write_bytes(_busybox())
            drives = (
                f"file={disks.make_disk(directory / 'images.img', '8G')},cache=unsafe",
                f"file={disks.make_disk(work / 'archives.img', '1G', archives)}",
            )
            with Guest(work, checkout_disk, *drives) as guest:
                guest.once(_CONTAINERD)
                guest.once(_DOCKERD)
                guest.sh("mount /dev/vdg /mnt").ok()
                for load in (_DOCKER_LOAD, _CONTAINERD_LOAD):
                    guest.sh(f"{load} /mnt/base.tar; {load} /mnt/busybox.tar").ok()
                guest.sh("fsfreeze --freeze /images").ok()

    inputs = disks.digest_of("Dockerfile", ".dockerignore", "requirements/runtime.txt")
    return tools.cached(["node-images", inputs], build)


class Engines:
    """Starts each engine when it is first needed, with the checkout's image as `OURS`."""

    def __init__(self, guest: Guest, kept_images: Path, checkout: Path) -> None:
        self._guest = guest
        config, layers = (json.loads((kept_images / f"{n}.json").read_bytes()) for n in ("config", "layers"))
        archive = _archive(OURS, config | {"history": []}, layers, [_source_layer(checkout)])
        guest.write_tree("/tmp/image", {"ours.tar": archive})

    def start_containerd(self) -> None:
        self._guest.once(_CONTAINERD)
        self._guest.once(f"{_CONTAINERD_LOAD} /tmp/image/ours.tar")

    def start_docker(self) -> None:
        self._guest.once(_CONTAINERD)
        self._guest.once(_DOCKERD)
        self._guest.once(f"{_DOCKER_LOAD} /tmp/image/ours.tar")


def _source_layer(checkout: Path) -> bytes:
    package = f"{disks.SITE_PACKAGES}/initializer"
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        tar.add(checkout / "initializer", package, recursive=False)
        # This marker hides all that the layers below have in the directory.
        tar.addfile(tarfile.TarInfo(f"{package}/.wh..wh..opq"))
        for path in sorted((checkout / "initializer").iterdir()):
            tar.add(path, f"{package}/{path.name}")
        tar.add(checkout / "initializer-entrypoint", "storage-initializer/scripts/initializer-entrypoint")
    return layer.getvalue()


def _busybox() -> bytes:
    program = disks.system() / "busybox"
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        tar.add(program, "bin/busybox")
        for name in set(tools.call(program, "--list").split()) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "inf"]},
    }
    return _archive(BUSYBOX, config, [], [layer.getvalue()])


def _describe(blob: bytes, kind: str = "layer.v1.tar") -> dict[str, Any]:
    digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": len(blob)}


def _archive(name: str, config: Mapping, known: Sequence[Mapping], new: Sequence[bytes]) -> bytes:
    """An image archive that both engines read. It leaves out the `known` layers, which they have already."""

    def path(blob: Mapping) -> str:
        return f"blobs/{blob['digest'].replace(':', '/')}"

    def encoded(document: object) -> bytes:
        return json.dumps(document).encode()

    layers = [*known, *map(_describe, new)]
    rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
    settings = encoded({**config, "rootfs": rootfs})
    described = {"config": _describe(settings, "config.v1+json"), "layers": layers}
    manifest = encoded({"schemaVersion": 2, "mediaType": f"{_OCI}.manifest.v1+json", **described})
    tag = {"annotations": {"io.containerd.image.name": f"docker.io/library/{name}"}}
    for_docker = {"Config": path(described["config"]), "RepoTags": [name], "Layers": [*map(path, layers)]}
    files = {
        "oci-layout": encoded({"imageLayoutVersion": "1.0.0"}),
        "index.json": encoded(
            {"schemaVersion": 2, "manifests": [_describe(manifest, "manifest.v1+json") | tag]}
        ),
        "manifest.json": encoded([for_docker]),
        **{path(_describe(blob)): blob for blob in (manifest, settings, *new)},
    }
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for member, content in files.items():
            (header := tarfile.TarInfo(member)).size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return archive.getvalue()
