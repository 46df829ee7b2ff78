"""OCI's formats: image references, indexes and manifests, and the entries that their layers become."""

import os
import re
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import Field

from initializer.core.errors import BadConfig, NotFound
from initializer.core.log import abbreviate_list, log
from initializer.core.types import Checksum, Entry
from initializer.core.urls import Url
from initializer.sources import rest

DOCKER_HUB = "registry-1.docker.io"

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:(?P<host>(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d+)?)/)?(?P<repository>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>\w+:\w+))?",
    re.ASCII,
)
INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
TAR_LAYER = "application/vnd.oci.image.layer.v1.tar"
MEDIA_TYPES = (
    INDEX,
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}
_IMAGE_CONFIGS = (CONFIG, "application/vnd.docker.container.image.v1+json")
_IMAGE_LAYER = re.compile(r"application/vnd\.(oci\.image\.layer|docker\.image\.rootfs)\..*\btar\b")
_MODEL_TAR = re.compile(
    r"application/vnd\.(cncf\.model|cnai\.model|kitops\.modelkit)\..*\.tar(\+gzip|\+zstd)?$"
)
_WEIGHTS = re.compile(r"\.weight\.|\.modelkit\.model(part)?\.|\.image\.model$|gguf|safetensors")
_NAME_ANNOTATIONS = ("org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title")
_METADATA_ANNOTATIONS = ("org.cncf.model.file.metadata+json", "org.cnai.model.file.metadata+json")
_DIRECTORY_FLAGS = ("io.deis.oras.content.unpack", "land.oras.content.unpack")


class ImageReference(NamedTuple):
    host: str
    repository: str
    # A tag or a digest.
    target: str


def parse_reference(url: Url) -> ImageReference:
    match = _REFERENCE.fullmatch(url.reveal().partition(":")[2].strip("/"))
    if not match:
        raise BadConfig(
            f"{url} is not an image reference",
            "write it as oci://registry/repository[:tag|@sha256:digest], with the repository in lower case.",
        )
    host, repository = (match["host"] or "").lower(), match["repository"]
    if host != "localhost" and not re.search("[.:]", host):
        # As for a container runtime, a first part that is no host name belongs to a Docker Hub name.
        host, repository = DOCKER_HUB, f"{host}/{repository}".lstrip("/")
    host = canonical_host(host)
    if host == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if match["digest"]:
        parse_digest(match["digest"])
    return ImageReference(host, repository, match["digest"] or match["tag"] or "latest")


def canonical_host(host: str) -> str:
    return DOCKER_HUB if host in ("docker.io", "index.docker.io") else host


def parse_digest(digest: str) -> Checksum:
    algorithm, _, digits = digest.partition(":")
    checksum = rest.hex_checksum("sha512" if algorithm == "sha512" else "sha256", digits)
    if not checksum or checksum.algorithm != algorithm:
        raise BadConfig(
            f"{rest.excerpt(digest)} is not a digest that can be checked",
            "use a whole sha256: or sha512: one.",
        )
    return checksum


class _Platform(rest.Document):
    os: str = ""
    architecture: str = ""


class _Descriptor(rest.Document):
    media_type: str = Field("", alias="mediaType")
    digest: str = ""
    size: rest.ByteCount = 0
    platform: _Platform | None = None
    annotations: dict[str, str] = Field(default_factory=dict)


class _Layer(_Descriptor):
    size: rest.ByteCount


class _FileMetadata(rest.Document):
    mode: int = 0


class ImageManifest(rest.Document):
    """A manifest, or an index of manifests."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Layer] = Field(default_factory=list)
    annotations: dict[str, Any] = Field(default_factory=dict)


def descriptor(media_type: str, digest: str, size: int) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest, "size": size}


def choose_platform(manifests: list[_Descriptor], uri: str) -> str:
    """Return the digest of the manifest for this machine, or else of the only one with no platform."""
    machine = os.uname().machine
    wanted = f"linux/{_ARCHITECTURES.get(machine, machine)}"
    offered: dict[str, list[str]] = {}
    for manifest in manifests:
        platform = manifest.platform
        name = f"{platform.os}/{platform.architecture}" if platform and platform.architecture else "any"
        offered.setdefault(name, []).append(manifest.digest)
    if digests := offered.get(wanted) or (offered["any"] if len(offered.get("any", ())) == 1 else None):
        parse_digest(digests[0])
        return digests[0]
    names = [f"{name} ({digests[0]})" for name, digests in offered.items() if name != "unknown/unknown"]
    raise NotFound(
        f"{uri} has no single manifest for {wanted}; it has {abbreviate_list(names, 5) or 'none'}",
        f"push one for {wanted}, or name a manifest with @digest.",
    )


def entries(manifest: ImageManifest, uri: str) -> tuple[Entry, ...]:
    """Return an entry for each layer that holds model files, in the manifest's order."""
    config = manifest.config
    # Early ORAS gave artifacts an image's config type, with `{}` for content. An image's layers
    # may have titles too, so titles alone do not tell the two apart.
    is_image = config is not None and config.media_type in _IMAGE_CONFIGS and config.size > len("{}")
    found = []
    for number, layer in enumerate(manifest.layers, 1):
        if entry := _entry(layer, number, is_image, uri):
            found.append(entry)
        elif _WEIGHTS.search(layer.media_type):
            raise NotFound(
                f"layer {number} of {uri} holds weights ({layer.media_type}), and has no file name",
                f"push it again with the annotation {_NAME_ANNOTATIONS[0]} or {_NAME_ANNOTATIONS[2]}.",
            )
        elif layer.media_type != "application/vnd.oci.empty.v1+json":
            log.warning("skipping layer %d of %s: %s with no file name", number, uri, layer.media_type)
    if not found:
        raise NotFound(
            f"{uri} has no layer that holds model files",
            "push an image with the model under /models, or a ModelPack or ORAS artifact.",
        )
    return tuple(found)


def _entry(layer: _Layer, number: int, is_image: bool, uri: str) -> Entry | None:
    kind, annotations = layer.media_type, layer.annotations
    if kind.endswith("+encrypted"):
        raise BadConfig(
            f"layer {number} of {uri} is encrypted", "push it unencrypted, or encrypt its files as JWE."
        )
    blob = Entry("", f"layer-{number}", layer.size, layer.digest, parse_digest(layer.digest))
    name = next((annotations[key] for key in _NAME_ANNOTATIONS if annotations.get(key)), None)
    if _IMAGE_LAYER.match(kind) and (is_image or not name):
        return replace(blob, encoding="layer")
    # In both kinds of tar, members carry their whole path.
    if _MODEL_TAR.match(kind) or any(annotations.get(flag) == "true" for flag in _DIRECTORY_FLAGS):
        return replace(blob, encoding="tar")
    if name:
        return replace(blob, path=name, key=f"{blob.key}/{name}", executable=_is_executable(annotations))
    return None


def _is_executable(annotations: dict[str, str]) -> bool:
    metadata = rest.optional(
        _FileMetadata, next((annotations[key] for key in _METADATA_ANNOTATIONS if key in annotations), "")
    )
    return bool(metadata and metadata.mode & 0o100)
