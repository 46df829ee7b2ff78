"""An OCI repository as the target of `push`. A release is an image, and the name's tag is the pointer.

The image is an index whose digest follows from the model and the base image alone. Its annotations, and the
form of the tag that records each push, are a stored format.
"""

import json
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from initializer.core.errors import BadConfig, BadDestination, NotFound
from initializer.core.log import log
from initializer.core.threads import map_in_parallel
from initializer.core.urls import Url
from initializer.http.request_body import RequestBody
from initializer.sources.base import Context
from initializer.sources.oci.base_image import NO_BASE, Base, BaseImage
from initializer.sources.oci.image import CONFIG, INDEX, MANIFEST, TAR_LAYER, descriptor, parse_reference
from initializer.sources.oci.packing import Layer, layers_of
from initializer.sources.oci.repository import Repository, StoredManifest, digest_of
from initializer.sources.target import Advance, Model, PushTarget, Release, lost_race

_SOURCE_DIGEST = "storage-initializer/source-digest"
_SIZE = "storage-initializer/size"
# Each push adds such a tag. It dates the release, and keeps a registry from collecting it as untagged.
_RECORD = re.compile(r"release-(?P<date>\d{8}T\d{6}Z)-(?P<image>[0-9a-f]{12})-(?P<tag>.+)")
_MAX_TAG_CHARACTERS_IN_RECORD = 90
_DEFAULT_CONNECTIONS = 4
# How long a push that has seen a later one begin waits for it to move the tag or to give way.
_RIVAL_SECONDS = 5.0


def create(url: Url, context: Context) -> PushTarget:
    return OciTarget(context, url)


class OciTarget(PushTarget):
    def __init__(self, context: Context, url: Url) -> None:
        self._reference = parse_reference(url)
        self._context = context
        self._tag = self._reference.target
        self.uri = url.reveal()
        self._repository = Repository(context, self._reference, self.uri, pushes=context.writes)
        self._base_image: BaseImage | None = None
        # What `begin` found: the tag's digest, all tags, and the release that SRC names.
        self._current: str | None = None
        self._known_tags: set[str] = set()
        self._source: StoredManifest | None = None

    def begin(self, source: Url) -> str | None:
        if ":" in self._tag or _RECORD.fullmatch(self._tag):
            raise BadConfig(
                f"{self.uri} names one release, which never changes",
                f"push to a tag, such as oci://{self._reference.host}/{self._reference.repository}:latest.",
            )
        if current := self._repository.find_manifest(self._tag):
            if not _source_digest(current):
                raise BadDestination(
                    f"{self.uri} is an image that push did not make, and running pods may pull it",
                    "push to another tag, or delete that one first.",
                )
            self._current = current.digest
        self._known_tags = self._repository.tags()
        if base_image := self._context.settings.base_image:
            self._base_image = BaseImage(self._context, base_image)
        elif source.scheme in ("oci", "oci+fetch") and parse_reference(source)[:2] == self._reference[:2]:
            self._source = self._repository.find_manifest(parse_reference(source).target)
        return _source_digest(self._source) if self._source else None

    def release(self, model: Model, advance: Advance) -> str:
        layers = layers_of(model, has_base=bool(self._base_image))
        if self._base_image:
            self._base_image.copy_to(self._repository)
        else:
            log.info("this image has no shell: to run it as a KServe modelcar, push it with --base-image")
        connections = self._context.settings.connections or _DEFAULT_CONNECTIONS
        described = list(map_in_parallel(partial(self._put_layer, advance=advance), layers, connections))
        bases = self._base_image.bases if self._base_image else NO_BASE
        index = {
            "schemaVersion": 2,
            "mediaType": INDEX,
            "manifests": [self._put_image(base, described) for base in bases],
            "annotations": {
                _SOURCE_DIGEST: model.source_digest,
                _SIZE: str(sum(file.size for file in model.files)),
            },
        }
        return self._make_current(_encode(index))

    def roll_back(self, source_digest: str) -> str:
        assert self._source
        return self._make_current(self._source.content)

    def _put_layer(self, layer: Layer, advance: Advance) -> dict[str, Any]:
        counted = 0

        def count(total: int) -> None:
            nonlocal counted
            total = min(total, layer.file_bytes)
            advance(total - counted)
            counted = total

        def chunks() -> Iterator[bytes]:
            sent = 0
            for chunk in layer.chunks():
                count(sent := sent + len(chunk))
                yield chunk

        digest = layer.digest()
        self._repository.put_blob(digest, RequestBody(layer.size, chunks))
        count(layer.file_bytes)
        return descriptor(TAR_LAYER, digest, layer.size)

    def _put_image(self, base: Base, layers: list[dict[str, Any]]) -> dict[str, Any]:
        """Store the image for one architecture, and return its entry for the index."""
        platform = {"architecture": base.architecture, "os": "linux"}
        diff_ids = [*base.diff_ids, *(layer["digest"] for layer in layers)]
        config = _encode(
            platform | {"config": base.settings, "rootfs": {"type": "layers", "diff_ids": diff_ids}}
        )
        self._repository.put_document(config)
        manifest = _encode(
            {
                "schemaVersion": 2,
                "mediaType": MANIFEST,
                "config": descriptor(CONFIG, digest_of(config), len(config)),
                "layers": [*base.layers, *layers],
            }
        )
        self._repository.put_manifest(digest_of(manifest), MANIFEST, manifest)
        return descriptor(MANIFEST, digest_of(manifest), len(manifest)) | {"platform": platform}

    def _make_current(self, index: bytes) -> str:
        """Record the push in a tag, and move the name's tag unless another push gets there first.

        Registries have no conditional write. So each push adds its record and then looks for new ones: of two
        that race, at least one sees the other. The one with the later record gives way. The earlier one
        cannot know whether it was seen, so it waits to learn whether the tag moves.
        """
        digest = digest_of(index)
        own_uri = self._uri_of(digest)

        def is_due() -> bool:
            current = self._repository.find_manifest(self._tag)
            if current and current.digest not in (self._current, digest):
                raise lost_race(self.uri, _source_digest(current) or current.digest, own_uri)
            return not current or current.digest != digest

        if digest == self._current and not is_due():
            return own_uri
        image, tag = digest.removeprefix("sha256:")[:12], self._tag[:_MAX_TAG_CHARACTERS_IN_RECORD]
        record = f"release-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{image}-{tag}"

        def find_rivals() -> set[str]:
            added = filter(None, map(_RECORD.fullmatch, self._repository.tags() - self._known_tags))
            return {found.string for found in added if found["tag"] == tag and found["image"] != image}

        self._repository.put_manifest(record, INDEX, index)
        rivals = find_rivals()
        if rivals and min(rivals) < record and is_due():
            rival = self._repository.manifest(min(rivals))
            raise lost_race(self.uri, _source_digest(rival) or rival.digest, own_uri)
        deadline = time.monotonic() + _RIVAL_SECONDS
        while rivals and is_due() and time.monotonic() < deadline:
            self._context.retry.pause(_RIVAL_SECONDS / 10)
        self._repository.put_manifest(self._tag, INDEX, index, is_due)
        for late in find_rivals() - rivals:
            log.warning(
                "another push, of the tag %s, ran while this one moved %s; `releases` shows which is current",
                late,
                self.uri,
            )
        return own_uri

    def releases(self) -> list[Release]:
        first_records: dict[str, re.Match[str]] = {}
        for record in filter(None, map(_RECORD.fullmatch, sorted(self._repository.tags()))):
            first_records.setdefault(record["image"], record)
        current = self._repository.find_manifest(self._tag)

        def describe(record: re.Match[str]) -> Release | None:
            index = self._repository.find_manifest(record.string)
            if not index or not (source_digest := _source_digest(index)):
                return None
            size = str(index.parsed.annotations.get(_SIZE))
            return Release(
                uri=self._uri_of(index.digest),
                source_digest=source_digest,
                date=re.sub(r"(....)(..)(..T..)(..)(..)", r"\1-\2-\3:\4:\5", record["date"]),
                size=int(size) if re.fullmatch(r"\d{1,19}", size) else 0,
                current=bool(current and current.digest == index.digest),
            )

        if found := list(
            filter(None, map_in_parallel(describe, first_records.values(), _DEFAULT_CONNECTIONS))
        ):
            return found
        raise NotFound(f"nothing has been pushed to {self.uri}", "check the URI, or push a model to it.")

    def _uri_of(self, digest: str) -> str:
        return f"oci://{self._reference.host}/{self._reference.repository}@{digest}"


def _source_digest(manifest: StoredManifest) -> str | None:
    """Return the source digest of an image that push made, or None for any other."""
    stated = str(manifest.parsed.annotations.get(_SOURCE_DIGEST))
    return stated if re.fullmatch("sha256:[0-9a-f]{64}", stated) else None


def _encode(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
