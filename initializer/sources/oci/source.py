"""`oci://registry/repository[:tag|@digest]`: a modelcar image, or a ModelPack or ORAS artifact."""

from initializer.core.errors import BadConfig
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.response import pinned_body, range_header
from initializer.sources.base import Body, Context, Source
from initializer.sources.oci import image
from initializer.sources.oci.image import parse_digest, parse_reference
from initializer.sources.oci.repository import Repository

_MAX_NESTED_INDEXES = 4


def create(url: Url, context: Context) -> Source:
    return OciSource(context, url)


class OciSource(Source):
    kind = "repository"

    def __init__(self, context: Context, url: Url) -> None:
        reference = parse_reference(url)
        self.uri = url.reveal()  # A valid reference holds no secret, and its `@` is not a user's.
        self.origin = f"oci://{reference.host}/{reference.repository}"
        self._target = reference.target
        self._repository = Repository(context, reference, self.uri)

    def pin(self, revision: str) -> None:
        parse_digest(revision)
        self._target = revision

    def snapshot(self) -> Snapshot:
        target = self._target
        for _ in range(_MAX_NESTED_INDEXES + 1):
            digest, _, manifest = self._repository.manifest(target)
            if manifest.manifests is None:
                # This digest, unlike an index's, names the same files on every architecture.
                return Snapshot(image.entries(manifest, self.uri), revision=digest)
            target = image.choose_platform(manifest.manifests, self.uri)
        raise BadConfig(f"{self.uri} is indexes within indexes", "name the model's own manifest by digest.")

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        assert entry.version
        response = self._repository.client.blob(entry.version, range_header(start, end))
        if response.status in (401, 403, 404):
            raise self._repository.client.error_for(response, f"blob {entry.version} of {self.uri}")
        return pinned_body(response, entry, start, end)
