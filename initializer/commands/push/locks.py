"""Reads and writes a release's lock file, which exists only once the release is whole."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from initializer.core import documents, release
from initializer.core.errors import Corrupt, Transient
from initializer.core.log import log
from initializer.core.types import Entry
from initializer.core.version import GENERATOR
from initializer.policy.lockfile import LockedFile, LockedSource, Lockfile
from initializer.policy.release_lock import parse_release_lock
from initializer.sources.store import ABSENT, Condition, Document, Store
from initializer.sources.target import Model


class StoredLock(NamedTuple):
    """A release's lock file. A damaged one has no files."""

    document: Document
    # By their paths.
    files: Mapping[str, LockedFile]
    directories: tuple[str, ...] = ()


def read_lock(store: Store, digest: str) -> StoredLock | None:
    path = release.lock_path(digest)
    if not (document := store.read(path, release.MAX_LOCK_BYTES)):
        return None
    try:
        as_pods_read_it = parse_release_lock(document.data, digest, store.uri_of(path))
    except Corrupt as error:
        log.warning("%s", error.cause)
        return StoredLock(document, {})
    # Pods have no use for the versions, which only spare a later push the reading of an object.
    versions = (file.get("version") for file in json.loads(document.data)["files"])
    files = {
        file.path: LockedFile(path=file.path, size=file.size, sha256=file.sha256, key="", version=version)
        for file, version in zip(as_pods_read_it.files, versions, strict=True)
    }
    return StoredLock(document, files, as_pods_read_it.directories)


def write_lock(store: Store, model: Model, stored: Mapping[str, Entry], existing: StoredLock | None) -> bytes:
    """Give the release its lock file unless it has one, and return what that holds.

    A lock file is replaced only if it is damaged, or lacks an empty directory: the digest does not cover
    those, so adding one makes no new release.
    """
    digest, path = model.source_digest, release.lock_path(model.source_digest)

    def is_complete(lock: StoredLock) -> bool:
        return bool(lock.files) and set(model.directories) <= set(lock.directories)

    def attempt() -> bytes:
        nonlocal existing
        if not (existing and is_complete(existing)):
            directories = {*model.directories, *(existing.directories if existing else ())}
            data = _encode(store, model._replace(directories=sorted(directories)), stored)
            if store.write(path, data, Condition(existing.document.version) if existing else ABSENT):
                return data
            existing = read_lock(store, digest)
            if not (existing and is_complete(existing)):
                raise Transient(f"{store.uri_of(path)} is being written by another push")
        return existing.document.data

    return store.context.retry(attempt)


def _encode(store: Store, model: Model, stored: Mapping[str, Entry]) -> bytes:
    digest = model.source_digest
    source = LockedSource(
        uri=store.uri_of(release.release_path(digest)),
        digest=digest,
        source_digest=digest,
        directories=tuple(model.directories),
    )
    files = (
        LockedFile(
            path=file.path,
            size=file.size,
            sha256=file.sha256,
            key=stored[file.path].key,
            version=stored[file.path].version,
            executable=file.executable,
        )
        for file in model.files
    )
    lock = Lockfile(schema_version=1, generator=GENERATOR, sources=(source,), files=tuple(files))
    return "".join(documents.encode(lock)).encode()
