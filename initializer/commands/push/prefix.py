"""A prefix in an object store, or a directory, as the target of `push`. `core/release.py` has its layout.

No reader sees half of a release, because of the order of the writes:

1. The files go to the release's own directory. None is ever replaced.
2. The lock file is written once all are there, and so marks the release as whole.
3. One conditional write moves the pointer to it.
"""

import contextlib
import os
from datetime import UTC, datetime

from initializer.commands.push import locks
from initializer.commands.push.files import ReleaseFiles
from initializer.commands.push.pointer import PointerMover, read_pointer
from initializer.core import paths, release
from initializer.core.errors import BadConfig, BadDestination, Corrupt, Denied, NotFound
from initializer.core.log import abbreviate_list, log
from initializer.core.threads import map_in_parallel
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.sources import is_model_name, open_source
from initializer.sources.base import Context, Source
from initializer.sources.registry import explaining_address
from initializer.sources.store import Store
from initializer.sources.target import Advance, Model, PushTarget, Release

_MAX_PARALLEL_READS = 8
# Enough to show what a prefix holds. It may be a whole bucket.
_MAX_FOREIGN_FILES = 1000


def create(url: Url, context: Context) -> PushTarget:
    if is_model_name(url, context):
        raise BadConfig(f"{url} is a name in a model registry", "give a path in a store, or on a volume.")
    source = open_source(url, context)
    with explaining_address(url):
        return PrefixTarget(source.store(), url)


class PrefixTarget(PushTarget):
    _pointer: PointerMover

    def __init__(self, store: Store, url: Url) -> None:
        self.uri = store.uri
        self._url = url
        self._store = store
        self._foreign: list[str] = []

    def begin(self, source: Url) -> str | None:
        own = self._own_release(source)
        with explaining_address(self._url):
            self._pointer = PointerMover(self._store)
            self._refuse_nesting()
            self._foreign = self._survey()[1]
        if not own:
            self._refuse_foreign_files()
        return own

    def release(self, model: Model, advance: Advance) -> str:
        self._refuse_foreign_files()
        digest = model.source_digest
        existing = locks.read_lock(self._store, digest)
        files = ReleaseFiles(self._store, digest, existing)
        previous = self._pointer.first_seen
        stored = files.complete(model.files, previous if previous != digest else None, advance)
        return self._make_current(digest, locks.write_lock(self._store, model, stored, existing))

    def roll_back(self, source_digest: str) -> str:
        if self._foreign:  # Only the pointer is written, and a rollback may be urgent.
            log.warning(
                "%s holds files that push did not write: %s", self.uri, abbreviate_list(self._foreign)
            )
        lock, uri = locks.read_lock(self._store, source_digest), self._uri_of(source_digest)
        if not lock or not lock.files:
            raise Corrupt(f"the lock file of {uri} is missing or damaged", "push the model itself again.")
        ReleaseFiles(self._store, source_digest, lock).verify()
        return self._make_current(source_digest, lock.document.data)

    def releases(self) -> list[Release]:
        with explaining_address(self._url):
            pointer, found = read_pointer(self._store), self._survey(stops_early=False)[0]

        def describe(digest: str) -> Release | None:
            lock = locks.read_lock(self._store, digest)
            if not lock or not lock.files:
                return None
            date = self._store.source.written_at(found[digest])
            return Release(
                uri=self._uri_of(digest),
                source_digest=digest,
                date=None if date is None else f"{datetime.fromtimestamp(date, UTC):%Y-%m-%dT%H:%M:%SZ}",
                size=sum(file.size or 0 for file in lock.files.values()),
                current=pointer is not None and pointer.digest == digest,
            )

        by_date = sorted(found, key=lambda digest: self._store.source.written_at(found[digest]) or 0)
        if not (whole := list(filter(None, map_in_parallel(describe, by_date, _MAX_PARALLEL_READS)))):
            raise NotFound(f"{self.uri} has no releases", "give the name that a model was pushed to.")
        return whole

    def _uri_of(self, digest: str) -> str:
        return self._store.uri_of(release.release_path(digest))

    def _make_current(self, digest: str, lock: bytes) -> str:
        self._pointer.move(digest, lock)
        return self._uri_of(digest)

    def _survey(self, *, stops_early: bool = True) -> tuple[dict[str, Entry], list[str]]:
        """List the prefix. Return the lock files by their digests, and the paths that are not ours."""
        found, foreign = {}, list[str]()
        for entry in self._store.walk():
            if digest := release.digest_of_lock(entry.path):
                found[digest] = entry
            elif not (entry.path == release.POINTER or release.split_release_file(entry.path)):
                if len(foreign) < _MAX_FOREIGN_FILES:
                    foreign.append(entry.path)
                elif stops_early:
                    break
        return found, sorted(foreign)

    def _refuse_foreign_files(self) -> None:
        if inner := next((path for path in self._foreign if path.endswith(f"/{release.POINTER}")), None):
            raise BadDestination(
                f"{self.uri} lies above {self._store.uri_of(os.path.dirname(inner))}, which has releases",
                "push to that name, or to a new one beside it.",
            )
        if self._foreign:
            raise BadDestination(
                f"{self.uri} holds files that push did not write, which running pods may read: "
                + abbreviate_list(self._foreign),
                "push to a new name and point the pods there, or remove those files once no pod reads them.",
            )

    def _refuse_nesting(self) -> None:
        """Raise if the target is a file, or lies below another name. That name's pods would not expect it."""
        store, key = self._store, _resolved_key(self._store.source)
        fix = "push to the name that pods are given, or to a new one beside it."
        if any(map(release.split_release_directory, (key, *paths.parents(key)))):
            raise BadDestination(f"{self.uri} is in a release, which never changes", fix)
        with contextlib.suppress(Denied):  # The credential may be for the prefix alone.
            if key and (entry := store.find("")) and (entry.size or store.source.local_path):
                raise BadDestination(
                    f"{self.uri} is a file, which running pods may read", "push to a new name."
                )

        def has_pointer(directory: str) -> bool:
            pointer = paths.join(directory, release.POINTER)
            with contextlib.suppress(Denied, BadConfig):  # A gateway may reject a key outside the prefix.
                return store.context.retry(lambda: store.source.read_key(pointer, 0)) is not None
            return False

        above = [*paths.parents(key), *([""] if key and not store.source.local_path else [])]
        if (outer := next(filter(has_pointer, above), None)) is not None:
            raise BadDestination(f"{self.uri} lies inside {outer or 'a bucket'}, which has releases", fix)

    def _own_release(self, url: Url) -> str | None:
        """Return the digest if `url` is one of our releases. Raise if the target is a part of the source."""
        context = self._store.context
        if is_model_name(url, context):
            return None
        with contextlib.closing(open_source(url, context)) as source:
            if source.origin != self._store.source.origin or source.directory_key is None:
                return None
            key, prefix = _resolved_key(source), _resolved_key(self._store.source)
        if key != prefix and (not key or key in paths.parents(prefix)):
            raise BadConfig(
                f"the target {self.uri} lies inside the source {source.uri}", "give a target outside it."
            )
        own = release.split_release_directory(key)
        return own[1] if own and own[0] == prefix else None


def _resolved_key(source: Source) -> str:
    """Return a source's directory, in the one spelling that a comparison needs."""
    key = source.directory_key or ""
    return os.path.realpath(key) if source.local_path else key
