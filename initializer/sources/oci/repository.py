"""The operations on one repository of a registry: its manifests, tags and blobs. Each retries by itself."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlencode

from pydantic import Field

from initializer.core.errors import BadConfig, Corrupt, NotFound, Transient
from initializer.core.log import log
from initializer.core.urls import Url
from initializer.http.client import REDIRECTS
from initializer.http.request_body import RequestBody
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.oci import image
from initializer.sources.oci.client import RegistryClient
from initializer.sources.oci.image import ImageManifest, ImageReference, parse_digest

# The size up to which the distribution specification has registries accept a manifest.
_MAX_MANIFEST_BYTES = 4 * 2**20
_MAX_TAG_PAGES = 1000
_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="?next')
_CHUNK_BYTES = 2**20


class StoredManifest(NamedTuple):
    """A manifest or an index, as the registry holds it and as parsed."""

    digest: str
    content: bytes
    parsed: ImageManifest


class _Tags(rest.Document):
    tags: list[str] = Field(default_factory=list)


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Repository:
    """`uri` names the repository, or an image in it, in messages."""

    def __init__(
        self, context: Context, reference: ImageReference, uri: str, *, pushes: bool = False
    ) -> None:
        self.client = RegistryClient(context, reference, pushes=pushes)
        self._retry = context.retry
        self._uri = uri

    def manifest(self, target: str) -> StoredManifest:
        """Return the manifest of a tag or a digest. One that fails its digest is fetched once more."""
        try:
            digest, content = self._retry(lambda: self._read_manifest(target))
        except Corrupt as error:
            log.warning("%s; fetching it again", error.cause)
            digest, content = self._retry(lambda: self._read_manifest(target))
        subject, fix = f"the manifest of {self._uri}", "push the model again with a current tool."
        parsed = rest.parsed(ImageManifest, rest.optional(object, content), subject, fix)
        return StoredManifest(digest, content, parsed)

    def find_manifest(self, target: str) -> StoredManifest | None:
        try:
            return self.manifest(target)
        except NotFound:
            return None

    def _read_manifest(self, target: str) -> tuple[str, bytes]:
        response = self.client.manifest(target, image.MEDIA_TYPES, self._uri)
        content = response.read(_MAX_MANIFEST_BYTES)
        if not content.lstrip().startswith(b"{"):
            raise Transient(
                f"{response.address} did not answer in JSON", "check that the host is a registry."
            )
        if "+prettyjws" in response.headers.get("content-type", ""):
            raise BadConfig(f"{self._uri} has a schema 1 manifest", "push it again with a current tool.")
        digest = target if ":" in target else response.headers.get("docker-content-digest")
        if not digest:
            return digest_of(content), content
        expected = parse_digest(digest)
        if hashlib.new(expected.algorithm, content).digest() != expected.value:
            raise Corrupt(
                f"the manifest of {self._uri} does not match its digest {digest}",
                "check the registry and any proxy before it, or push the model again.",
            )
        return digest, content

    def put_manifest(
        self, target: str, media_type: str, content: bytes, is_due: Callable[[], bool] = lambda: True
    ) -> None:
        """Store a manifest under a tag or its digest. Before each attempt, `is_due` may call it off."""

        def attempt() -> None:
            if is_due():
                headers = {"Content-Type": media_type}
                self.client.call("PUT", f"manifests/{target}", self._uri, headers, content).error_text()

        self._retry(attempt)

    def tags(self) -> set[str]:
        found: set[str] = set()
        address: Url | str = "tags/list"

        def read_page() -> Url | None:
            response = self.client.call("GET", address, self._uri)
            fix = "check that the host is a registry."
            found.update(rest.parsed(_Tags, response.json(), f"the tags of {self._uri}", fix).tags)
            more = _NEXT_PAGE.search(response.headers.get("link", ""))
            return rest.link(response.address, more[1]) if more else None

        for _ in range(_MAX_TAG_PAGES):
            try:
                if not (following := self._retry(read_page)):
                    return found
            except NotFound:
                return found
            address = following
        raise BadConfig(f"{self._uri} has too many tags to list", "push to a repository of the model's own.")

    def read_blob(self, digest: str) -> Iterator[bytes]:
        """Yield a blob's bytes, in one attempt and unchecked."""
        with self.client.blob(digest, {}) as response:
            if response.status != 200:
                raise self.client.error_for(response, f"blob {digest} of {self._uri}")
            yield from map(bytes, response.chunks(_CHUNK_BYTES))

    def put_blob(self, digest: str, body: RequestBody) -> None:
        """Store a blob, unless the registry has it. The registry holds the bytes to the digest.

        It goes in one request, as container engines send it, since some registries take no chunks.
        """

        def attempt() -> None:
            known = self.client.call("HEAD", f"blobs/{digest}", self._uri, allow=(404, *REDIRECTS))
            known.error_text()
            if known.status == 404:
                started = self.client.call("POST", "blobs/uploads/", self._uri)
                started.error_text()
                upload = rest.link(started.address, started.headers.get("location", "")).reveal()
                address = Url(f"{upload}{'&' if '?' in upload else '?'}{urlencode({'digest': digest})}")
                headers = {"Content-Type": "application/octet-stream"}
                self.client.call("PUT", address, self._uri, headers, body).error_text()

        self._retry(attempt)

    def put_document(self, content: bytes) -> None:
        self.put_blob(digest_of(content), RequestBody(len(content), lambda: iter([content])))
