"""Moves a prefix's pointer, unless another push has moved it since this one began."""

import contextlib
import os

from initializer.core import documents, release
from initializer.core.errors import Corrupt, Denied, Transient
from initializer.core.log import log
from initializer.core.release import POINTER, Pointer
from initializer.core.version import GENERATOR
from initializer.sources.store import Condition, Document, Store
from initializer.sources.target import lost_race

# A push that retries finds its own ID for as long as fewer pushes than this have followed it.
_MAX_PUSH_IDS = 32
# In a store with no conditions, the time for a rival's write to arrive before we look again.
_RIVAL_SECONDS = 1.0


def read_pointer(store: Store) -> Pointer | None:
    """Return the pointer, or None if there is none or it is damaged."""
    return _parse(store, store.read(POINTER, release.MAX_POINTER_BYTES), warns=True)


def _parse(store: Store, document: Document | None, *, warns: bool = False) -> Pointer | None:
    try:
        return release.parse_pointer(document.data, store.uri_of(POINTER)) if document else None
    except Corrupt as error:
        if warns:
            log.warning("%s", error.cause)
        return None


class PointerMover:
    """Remembers the pointer as it was when a push began, and replaces only that."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._id = os.urandom(8).hex()
        self._first = self._latest = store.read(POINTER, release.MAX_POINTER_BYTES)
        pointer = _parse(store, self._first, warns=True)
        # The digest of the release that was current.
        self.first_seen = pointer.digest if pointer else None
        self._earlier_ids = pointer.pushes if pointer else ()

    def move(self, digest: str, lock: bytes) -> None:
        """Make the release current, or raise `lost_race`. `lock` is what its lock file holds."""
        store = self._store
        if digest == self.first_seen and self._is_done(digest):
            log.info("it is the current release already")
            return
        pointer = Pointer(
            schema_version=1,
            release=release.hex_of(digest),
            generator=GENERATOR,
            pushes=(self._id, *self._earlier_ids)[:_MAX_PUSH_IDS],
        )
        data = "".join(documents.encode(pointer)).encode()
        is_safe = self._store_obeys_conditions(digest, lock)
        if not is_safe:
            log.warning(
                "the store of %s ignores conditional writes, so it cannot keep two pushes at the same moment "
                "from undoing each other: run one at a time",
                store.uri,
            )

        def attempt() -> None:
            if self._is_done(digest):
                return
            try:
                if store.write(POINTER, data, self._condition()):
                    return
                error = Transient(f"the store refuses to replace {store.uri_of(POINTER)}, which is unchanged")
            except Transient as failure:  # The write may have arrived all the same.
                error = failure
            if not self._is_done(digest):
                raise error

        store.context.retry(attempt)
        if not is_safe:
            store.context.retry.pause(_RIVAL_SECONDS)
            self._is_done(digest)

    def _condition(self) -> Condition:
        return Condition(self._latest.version if self._latest else None)

    def _is_done(self, digest: str) -> bool:
        """Read the pointer. Return False if it is still as it was, and raise if another push has moved it."""
        store = self._store
        self._latest = store.read(POINTER, release.MAX_POINTER_BYTES)
        pointer = _parse(store, self._latest)
        if pointer and pointer.digest == digest:
            return True
        if pointer and self._id in pointer.pushes:
            log.warning("this release became current, and a later push has replaced it by %s", pointer.digest)
            return True
        if (self._latest and self._latest.data) != (self._first and self._first.data):
            own = store.uri_of(release.release_path(digest))
            raise lost_race(store.uri, pointer.digest if pointer else "nothing", own)
        return False

    def _store_obeys_conditions(self, digest: str, lock: bytes) -> bool:
        """Try the pointer's condition on the lock file, for which it is false, with the bytes that it has."""
        store, path = self._store, release.lock_path(digest)
        with contextlib.suppress(Denied):  # A rule against replacing lock files says nothing either way.
            return not store.context.retry(lambda: store.write(path, lock, self._condition()))
        return True
