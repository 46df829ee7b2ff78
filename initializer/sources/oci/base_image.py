"""The image that a pushed model's layers go on. A modelcar runs a shell, so it needs one."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from initializer.core.errors import BadConfig, Corrupt
from initializer.core.urls import Url
from initializer.http.request_body import RequestBody
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.oci.image import TAR_LAYER, ImageManifest, descriptor, parse_digest, parse_reference
from initializer.sources.oci.repository import Repository, digest_of

# The machine that pushes says nothing of the nodes that will pull, so an image is made for each of these.
_ARCHITECTURES = ("amd64", "arm64")
_MAX_CONFIG_BYTES = 4 * 2**20
_FIX = "set --base-image to a Linux image, such as docker.io/library/busybox:1.37."


class Base(NamedTuple):
    """What lies under the model on one architecture."""

    architecture: str
    # The `config` of its image configuration: its user, variables and entrypoint.
    settings: dict[str, Any]
    layers: Sequence[dict[str, Any]] = ()
    diff_ids: Sequence[str] = ()


NO_BASE = tuple(Base(architecture, {}) for architecture in _ARCHITECTURES)


class _RootFileSystem(rest.Document):
    diff_ids: list[str]


class _ImageConfig(rest.Document):
    os: str
    architecture: str
    config: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it.
    rootfs: _RootFileSystem


class BaseImage:
    """Reads the image's manifests at once, so that a mistake is found before the model is checked."""

    def __init__(self, context: Context, name: str) -> None:
        url = Url(name if "://" in name else f"oci://{name}")
        reference = parse_reference(url)
        self._uri, self._retry = url.reveal(), context.retry
        self._repository = Repository(context, reference, self._uri)
        top = self._repository.manifest(reference.target).parsed
        wanted = (
            self._repository.manifest(child.digest).parsed
            for child in top.manifests or ()
            if child.platform
            and child.platform.os == "linux"
            and child.platform.architecture in _ARCHITECTURES
            if parse_digest(child.digest)
        )
        by_architecture: dict[str, Base] = {}
        for base in map(self._read, [top] if top.manifests is None else wanted):
            by_architecture.setdefault(base.architecture, base)
        self.bases = tuple(by_architecture.values())
        if not self.bases:
            raise BadConfig(f"{self._uri} has no image for Linux on {' or '.join(_ARCHITECTURES)}", _FIX)

    def _read(self, manifest: ImageManifest) -> Base:
        if not manifest.config or manifest.config.size > _MAX_CONFIG_BYTES:
            raise BadConfig(f"{self._uri} is not an image", _FIX)
        digest = manifest.config.digest
        for described in (manifest.config, *manifest.layers):
            parse_digest(described.digest)
        content = self._retry(lambda: b"".join(self._repository.read_blob(digest)))
        if digest_of(content) != digest:
            raise Corrupt(
                f"the configuration of {self._uri} does not match its digest",
                "check the base image's registry and any proxy before it, and push again.",
            )
        config = rest.parsed(_ImageConfig, rest.optional(object, content), f"the image {self._uri}", _FIX)
        if config.os != "linux":
            raise BadConfig(f"{self._uri} is an image for {rest.excerpt(config.os)}", _FIX)
        layers = [descriptor(_oci_type(one.media_type), one.digest, one.size) for one in manifest.layers]
        return Base(config.architecture, config.config, layers, config.rootfs.diff_ids)

    def copy_to(self, target: Repository) -> None:
        for layer in (layer for base in self.bases for layer in base.layers):
            chunks = partial(self._repository.read_blob, layer["digest"])
            target.put_blob(layer["digest"], RequestBody(layer["size"], chunks))


def _oci_type(media_type: str) -> str:
    """Return OCI's name for a layer's type, since an OCI manifest may not hold Docker's."""
    return (
        f"{TAR_LAYER}+gzip"
        if media_type == "application/vnd.docker.image.rootfs.diff.tar.gzip"
        else media_type
    )
