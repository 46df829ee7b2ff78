"""Reads what `push` has released: follows a prefix's pointer, and holds the release to its lock file.

A release is found by name and with no listing, so permission to read objects is enough. Any other model
costs one request for the pointer, and no response to that request can fail it: its listing decides.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from initializer.core import paths, release
from initializer.core.errors import (
    BadConfig,
    Corrupt,
    Denied,
    InitializerError,
    NotFound,
    Transient,
    Unavailable,
)
from initializer.core.log import log
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.layout.names import WEIGHT_SUFFIXES
from initializer.pipeline import nested_releases
from initializer.pipeline.wait import is_incidental
from initializer.sources.base import Body, Context, Source

if TYPE_CHECKING:
    from initializer.policy.lockfile import LockedSource
    from initializer.policy.release_lock import ReleasedFile, ReleaseLock

_Attempt = Callable[[], bytes | None]
_Retry = Callable[[_Attempt], bytes | None]

# The limits on retries for an object that may well not exist. If they are reached, the source is listed.
_MAX_GUESS_ATTEMPTS = 3
_MAX_GUESS_SECONDS = 1.0


class Release(Source):
    """One release in a store, as its lock file describes it.

    Like a commit in a repository, it gives each file its path as the key and its hash as the version. A file
    that two releases share is therefore one object to the cache and to the resume log.
    """

    def __init__(self, store: Source, prefix: str, lock: "ReleaseLock") -> None:
        self.uri, self.kind, self.compat, self.local_path = (
            store.uri,
            store.kind,
            store.compat,
            store.local_path,
        )
        self.origin = f"{store.origin}/{paths.join(prefix, release.RELEASES)}"
        self.digest = lock.digest
        self._store = store
        self._directory = paths.join(prefix, release.release_path(lock.digest))
        self._files, self._directories = lock.files, lock.directories

    def snapshot(self) -> Snapshot:
        return Snapshot(tuple(map(self._entry, self._files)), self.digest, directories=self._directories)

    def _entry(self, file: "ReleasedFile") -> Entry:
        link_to = self._store.entry_at(f"{self._directory}/{file.path}", file.size).link_to
        return Entry(
            file.path,
            file.path,
            file.size,
            # The server reads a linked file where it is, so that is hashed again after any write.
            f"{file.sha256}-{_change_time(link_to)}" if link_to else file.sha256,
            Checksum("sha256", bytes.fromhex(file.sha256), from_lock=True),
            executable=file.executable,
            link_to=link_to,
        )

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        body = self._store.open(self._as_stored(entry), start, end)
        body.checksum = body.version_id = None  # The SHA-256 says more than either.
        return body

    def probe(self, entry: Entry) -> None:
        self._store.probe(self._as_stored(entry))

    def _as_stored(self, entry: Entry) -> Entry:
        """Ask for no version, as a prefix that was copied or replicated has other ones."""
        return replace(entry, key=f"{self._directory}/{entry.key}", version=None)


def _change_time(location: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(location).st_ctime_ns
    return 0


@dataclass
class LastSeen:
    """What a source was at the last look, which saves the next look a request."""

    uri: str = ""
    # It was listed, and had no pointer. A listing would show one that came later.
    is_plain: bool = False
    lock: "ReleaseLock | None" = None
    # The current release of each prefix inside it.
    nested: dict[str, "ReleaseLock"] = field(default_factory=dict)


class ReleaseFinder:
    """Decides, each time that a source is looked at, whether it is a release or has to be listed."""

    def __init__(self, store: Source, context: Context, last: LastSeen) -> None:
        if last.uri != store.uri:
            last.uri, last.is_plain, last.lock, last.nested = store.uri, False, None, {}
        self._store, self._last = store, last
        self._retry, self._settings = context.retry, context.settings
        # The source in the user's lock file, whose release takes the place of the current one.
        self.locked: LockedSource | None = None
        # Set if the URI is a release's own, and its lock file may not be read: the digest that the listed
        # files must then have.
        self.unlocked_digest: str | None = None

    def find(self, list_store: Callable[[], Snapshot]) -> Release | Snapshot:
        """Return the release that the URI names now, or else the result of `list_store`."""
        if (key := self._store.directory_key) is None:
            return self._judge(list_store(), list_store)
        if own := release.split_release_directory(key):
            return self._find_own(*own, list_store)
        if self.locked and (digest := self.locked.release):
            with contextlib.suppress(InitializerError):
                if found := self._open(key, digest, self._retry_briefly):
                    return found
        # A look at a file's own key shows what it is, with no request for a pointer.
        is_file = paths.is_archive(key) or key.endswith(WEIGHT_SUFFIXES)
        may_have_pointer, pointer = True, None
        if self._last.lock or not (self._last.is_plain or is_file):
            may_have_pointer, pointer = self._try_pointer(key)
        if pointer:
            return self._follow(key, pointer)
        try:
            snapshot = list_store()
        except Denied as denied:
            try:
                pointer = self._read_pointer(key, self._retry) if may_have_pointer else None
            except (Denied, NotFound):
                raise denied from None
            if not pointer:
                raise
            return self._follow(key, pointer)
        return self._judge(snapshot, list_store)

    def expect_plain(self) -> None:
        """List before asking for a pointer, as an earlier run has found none."""
        self._last.is_plain = True

    def forget(self) -> None:
        """Free the memory of the last release's lock file."""
        self._last.lock = None

    def _try_pointer(self, prefix: str) -> tuple[bool, release.Pointer | None]:
        """Ask for the pointer. Return whether to ask again if listing is denied, and the pointer."""
        try:
            return False, self._read_pointer(prefix, self._retry if self._last.lock else self._retry_briefly)
        except Denied:
            return False, None
        except InitializerError as error:
            if self._last.lock:
                raise
            # Even a damaged pointer may be only what this server responds to any unknown key.
            log.debug("listing %s, as %s", self._store.uri, error.cause)
            return True, None

    def _judge(self, snapshot: Snapshot, list_store: Callable[[], Snapshot]) -> Release | Snapshot:
        """Return a listing, unless it shows a prefix that `push` writes to."""
        uri, key, listed = self._store.uri, self._store.directory_key, [e.path for e in snapshot.entries]
        has_pointer = not snapshot.single and release.POINTER in listed
        if has_pointer and key is not None and (pointer := self._read_pointer(key, self._retry)):
            return self._follow(key, pointer)
        if _holds_releases(listed):
            if has_pointer and key is None:
                raise _cannot_follow(uri)
            raise NotFound(
                f"{uri} has no current release, as no push to it has finished",
                "let the push finish or run it again, and give STORAGE_WAIT long enough.",
            )
        self._last.is_plain, self._last.lock = True, None
        if snapshot.single or not (prefixes := nested_releases.find_prefixes(listed)):
            return snapshot
        locks = self._nested_locks(prefixes)
        try:
            return nested_releases.with_current_releases(snapshot, locks)
        except NotFound:
            # A push may have ended since the listing. One that follows the pointers has all of their files.
            return nested_releases.with_current_releases(list_store(), locks)

    def _nested_locks(self, prefixes: Sequence[str]) -> dict[str, "ReleaseLock"]:
        """Return the lock file of each prefix's current release."""
        uri, key, earlier, locks = self._store.uri, self._store.directory_key, self._last.nested, {}
        for prefix in prefixes:
            if key is None:
                raise _cannot_follow(f"{uri}/{prefix}")
            directory = paths.join(key, prefix)
            if pointer := self._read_pointer(directory, self._retry):
                lock = earlier.get(prefix)
                if not (lock and lock.digest == pointer.digest):
                    lock_key = paths.join(directory, release.lock_path(pointer.digest))
                    if not (lock := self._read_lock(lock_key, pointer.digest, self._retry)):
                        raise _lacks_lock(f"{uri}/{prefix}", pointer.digest)
                    log.info("%s is the release %s", prefix, pointer.digest)
                locks[prefix] = lock
        self._last.nested = locks
        return locks

    def _find_own(self, prefix: str, digest: str, list_store: Callable[[], Snapshot]) -> Release | Snapshot:
        """Return the release at its own URI. Its lock file is written last, and so shows that it is whole."""
        self.unlocked_digest, is_denied = None, False
        try:
            if found := self._open(prefix, digest, self._retry):
                return found
        except Denied:
            is_denied = True
        snapshot = list_store()
        if snapshot.single or self._settings.lock or self._settings.expect_digest:
            return snapshot
        if not is_denied:
            raise NotFound(
                f"{self._store.uri} is an unfinished release: it has no {release.lock_path(digest)}",
                "let the push finish or run it again. If it is no release, give --lock or --expect-digest.",
            )
        self.unlocked_digest = digest
        return snapshot

    def _follow(self, prefix: str, pointer: release.Pointer) -> Release:
        """Return the pointer's release, unless the prefix still has the one in the user's lock file."""
        if self.locked and (locked := self.locked.source_digest) and locked != pointer.digest:
            # S3 denies a key that does not exist to a credential that may not list.
            with contextlib.suppress(Denied):
                if found := self._open(prefix, locked, self._retry):
                    return found
        if found := self._open(prefix, pointer.digest, self._retry):
            return found
        raise _lacks_lock(self._store.uri, pointer.digest)

    def _read_pointer(self, prefix: str, retry: _Retry) -> release.Pointer | None:
        key = paths.join(prefix, release.POINTER)
        data = retry(lambda: self._store.read_key(key, release.MAX_POINTER_BYTES))
        return None if data is None else release.parse_pointer(data, f"the pointer {key}")

    def _open(self, prefix: str, digest: str, retry: _Retry) -> Release | None:
        """Return the release with this digest, or None if it has no lock file."""
        if not (self._last.lock and self._last.lock.digest == digest):
            if not release.digest_of_lock(path := release.lock_path(digest)):
                return None  # The user's lock file may give any text as a digest.
            if not (lock := self._read_lock(paths.join(prefix, path), digest, retry)):
                return None
            self._last.is_plain, self._last.lock = False, lock
            log.info("%s is the release %s", self._store.uri, digest)
        return Release(self._store, prefix, self._last.lock)

    def _read_lock(self, key: str, digest: str, retry: _Retry) -> "ReleaseLock | None":
        from initializer.policy.release_lock import parse_release_lock

        def read() -> "ReleaseLock | None":
            data = retry(lambda: self._store.read_key(key, release.MAX_LOCK_BYTES))
            return None if data is None else parse_release_lock(data, digest, f"the lock {key}")

        try:
            return read()
        except Corrupt:
            return read()  # It may have been damaged on its way.

    def _retry_briefly(self, attempt: _Attempt) -> bytes | None:
        """Retry a request that an ordinary model does not need, and so must not wait for."""
        deadline, attempts = time.monotonic() + _MAX_GUESS_SECONDS, itertools.count(1)

        def limited() -> bytes | None:
            try:
                return attempt()
            except Transient as error:
                is_late = time.monotonic() + (error.retry_after or 0) > deadline
                if is_late or next(attempts) == _MAX_GUESS_ATTEMPTS:
                    raise Unavailable(error.cause, error.fix) from None
                raise

        return self._retry(limited)


def _cannot_follow(uri: str) -> BadConfig:
    return BadConfig(
        f"{uri} holds releases, and this kind of source cannot follow their pointer",
        f"give the URI of one directory in {release.RELEASES}/.",
    )


def _lacks_lock(uri: str, digest: str) -> NotFound:
    return NotFound(
        f"the pointer of {uri} names a release with no {release.lock_path(digest)}", nested_releases.COPY_FIX
    )


def _holds_releases(listed: Sequence[str]) -> bool:
    """Return whether a listing has a finished release, or an unfinished one and no model beside it."""
    ours = [path for path in listed if path.startswith((release.RELEASES, release.LOCKS))]
    files = {path: found[0] for path in ours if (found := release.split_release_file(path))}
    locks = {path: digest for path in ours if (digest := release.digest_of_lock(path))}
    if set(files.values()).intersection(locks.values()):
        return True
    return bool(files or locks) and all(p in files or p in locks or is_incidental(p) for p in listed)
