"""`oci://registry/repository[:tag|@digest]`: a modelcar image, or a ModelPack or ORAS artifact."""

import hashlib

from initializer.core.errors import BadConfig, Corrupt, Transient
from initializer.core.log import log
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.response import pinned_body, range_header
from initializer.sources import rest
from initializer.sources.base import Body, Context, Source
from initializer.sources.oci import image
from initializer.sources.oci.client import RegistryClient
from initializer.sources.oci.image import parse_digest, parse_reference

# The size up to which the distribution specification has registries accept a manifest.
_MAX_MANIFEST_BYTES = 4 * 2**20
_MAX_NESTED_INDEXES = 4


def create(url: Url, context: Context) -> Source:
    return OciSource(context, url)


class OciSource(Source):
    kind = "repository"

    def __init__(self, context: Context, url: Url) -> None:
        reference = parse_reference(url)
        self.uri = url.reveal()  # A valid reference holds no secret, and its `@` is not a user's.
        self.origin = f"oci://{reference.host}/{reference.repository}"
        self._context = context
        self._target = reference.target
        self._registry = RegistryClient(context, reference)

    def pin(self, revision: str) -> None:
        parse_digest(revision)
        self._target = revision

    def snapshot(self) -> Snapshot:
        target = self._target
        for _ in range(_MAX_NESTED_INDEXES + 1):
            digest, manifest = self._manifest(target)
            if manifest.manifests is None:
                # This digest, unlike an index's, names the same files on every architecture.
                return Snapshot(image.entries(manifest, self.uri), revision=digest)
            target = image.choose_platform(manifest.manifests, self.uri)
        raise BadConfig(f"{self.uri} is indexes within indexes", "name the model's own manifest by digest.")

    def _manifest(self, target: str) -> tuple[str, image.ImageManifest]:
        """Return a manifest's digest and content. One that fails its digest is fetched once more."""
        try:
            digest, content = self._context.retry(lambda: self._read_manifest(target))
        except Corrupt as error:
            log.warning("%s; fetching it again", error.cause)
            digest, content = self._context.retry(lambda: self._read_manifest(target))
        fix = "push the model again with a current tool."
        return digest, rest.parsed(
            image.ImageManifest, rest.optional(object, content), f"the manifest of {self.uri}", fix
        )

    def _read_manifest(self, target: str) -> tuple[str, bytes]:
        response = self._registry.manifest(target, image.MEDIA_TYPES, self.uri)
        content = response.read(_MAX_MANIFEST_BYTES)
        if not content.lstrip().startswith(b"{"):
            raise Transient(
                f"{response.address} did not answer in JSON", "check that the host is a registry."
            )
        if "+prettyjws" in response.headers.get("content-type", ""):
            raise BadConfig(f"{self.uri} has a schema 1 manifest", "push it again with a current tool.")
        digest = target if ":" in target else response.headers.get("docker-content-digest")
        if not digest:
            return f"sha256:{hashlib.sha256(content).hexdigest()}", content
        expected = parse_digest(digest)
        if hashlib.new(expected.algorithm, content).digest() != expected.value:
            raise Corrupt(
                f"the manifest of {self.uri} does not match its digest {digest}",
                "check the registry and any proxy before it, or push the model again.",
            )
        return digest, content

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        assert entry.version
        response = self._registry.blob(entry.version, range_header(start, end))
        if response.status in (401, 403, 404):
            raise self._registry.error_for(response, f"blob {entry.version} of {self.uri}")
        return pinned_body(response, entry, start, end)
