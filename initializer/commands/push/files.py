"""Fills a release's directory. Each file is kept if it is there, copied inside the store, or else sent."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from initializer.commands.push.locks import StoredLock, read_lock
from initializer.core import release
from initializer.core.errors import BadDestination, Corrupt, InitializerError, Transient
from initializer.core.log import abbreviate_list, human_size, log
from initializer.core.retry import Cancelled
from initializer.core.threads import map_in_parallel
from initializer.core.types import Checksum, Entry
from initializer.policy.lockfile import LockedFile
from initializer.sources.base import Body
from initializer.sources.store import Exists, Store
from initializer.sources.target import Advance, ModelFile
from initializer.transfer import reader
from initializer.transfer.checksums import Digests

T = TypeVar("T")

_DEFAULT_CONNECTIONS = 8
_CHUNK_BYTES = 2**20


class ReleaseFiles:
    """The objects in one release's directory. `lock` is its lock file, if it has one."""

    def __init__(self, store: Store, digest: str, lock: StoredLock | None) -> None:
        self._store = store
        self._directory = release.release_path(digest)
        self._locked = lock.files if lock else {}
        self._connections = store.context.settings.connections or _DEFAULT_CONNECTIONS
        self._errors: list[BaseException] = []
        # By their paths in the model.
        self._stored = self._list()

    def verify(self) -> None:
        """Raise Corrupt unless each file is as the lock file says."""

        def check(locked: LockedFile) -> None:
            if locked.path not in self._stored:
                uri = self._store.uri_of(f"{self._directory}/{locked.path}")
                raise Corrupt(f"{uri} is missing from its release", "push the model itself again.")
            self._require(self._stored[locked.path], locked)

        self._for_each(check, list(self._locked.values()))

    def complete(
        self, files: Sequence[ModelFile], previous: str | None, advance: Advance
    ) -> dict[str, Entry]:
        """Store the files that are missing, and return each object by its path in the model.

        `previous` is the digest of the release to copy from.
        """
        self._refuse_others(files)
        missing = [file for file in files if file.path not in self._stored]
        originals = _Originals(self._store, previous if missing else None)
        missing_bytes = max(1, sum(file.size for file in missing))
        outcomes: list[tuple[str, int]] = []

        def count(size: int) -> None:
            if self._errors:
                raise Cancelled  # This ends the upload, and lets the SDK abort it.
            advance(size)

        def store_one(file: ModelFile) -> None:
            # A file gets its share of the connections, so that a large one is not left to end alone on one.
            streams = math.ceil(self._connections * file.size / missing_bytes) or 1
            outcomes.append((self._store_file(file, originals, streams, count), file.size))

        self._for_each(store_one, sorted(files, key=lambda file: -file.size))
        sizes = Counter[str]()
        for outcome, size in outcomes:
            sizes[outcome] += size
        log.info("%s", ", ".join(f"{human_size(size)} {outcome}" for outcome, size in sorted(sizes.items())))
        self._store.sync(self._directory)
        if missing:
            self._confirm(files)
        return self._stored

    def entry_holding(self, locked: LockedFile, file: ModelFile) -> Entry | None:
        """Return the object of `locked`, if it still has the bytes of `file`."""
        entry = self._stored.get(locked.path)
        return entry if entry and self._holds(entry, file, locked) else None

    def _list(self) -> dict[str, Entry]:
        start = len(self._directory) + 1
        return {entry.path[start:]: entry for entry in self._store.walk(self._directory)}

    def _for_each(self, function: Callable[[T], None], items: Sequence[T]) -> None:
        """Call `function` in parallel. After an error nothing more is begun, and the first is raised."""

        def guarded(item: T) -> None:
            try:
                if not self._errors:
                    function(item)
            except Exception as error:
                self._errors.append(error)

        for _ in map_in_parallel(guarded, items, self._connections):
            pass
        if self._errors:
            raise self._errors[0]

    def _store_file(self, file: ModelFile, originals: "_Originals", streams: int, advance: Advance) -> str:
        """Put one file in place, and return how, for the log."""
        store, path = self._store, f"{self._directory}/{file.path}"
        if entry := self._stored.get(file.path):
            self._require(entry, file)
            advance(file.size)
            return "there already"
        counted: list[int] = []

        def count(size: int) -> None:
            counted.append(size)
            advance(size)

        is_copied = self._copy(file, path, originals, streams, count)
        advance((file.size if is_copied else 0) - sum(counted))
        if is_copied:
            return "copied in the store"
        try:
            store.upload(path, file, streams, advance)
        except Exists:
            self._require_new(path, file)
        return "sent"

    def _copy(
        self, file: ModelFile, path: str, originals: "_Originals", streams: int, advance: Advance
    ) -> bool:
        try:
            if not (original := originals.find(file)):
                return False
            self._store.copy(original, path, file, streams, advance)
        except Exists:
            if not self._store.find(path):  # It was the condition on the original that failed.
                return False
            self._require_new(path, file)
        except InitializerError as error:
            originals.give_up(error)
            return False
        return True

    def _require_new(self, path: str, file: ModelFile) -> None:
        """Check an object that has appeared since the listing, from a rival or from our own lost request."""
        if not (entry := self._store.find(path)):
            raise BadDestination(
                f"the store dropped the upload of {self._store.uri_of(path)}",
                "push again, and let no lifecycle rule abort uploads that are under way.",
            )
        self._require(entry, file)

    def _require(self, entry: Entry, file: ModelFile | LockedFile) -> None:
        if not self._holds(entry, file, self._locked.get(file.path)):
            raise Corrupt(
                f"{self._store.uri_of(entry.path)} does not hold that release's file, and push replaces none",
                "find out what wrote it, delete it, and push the model again.",
            )

    def _holds(self, entry: Entry, file: ModelFile | LockedFile, locked: LockedFile | None) -> bool:
        """Return whether an object has the file's bytes. It is downloaded only if nothing else can tell."""
        if entry.size != file.size:
            return False
        if locked and entry.version and locked.version == entry.version:
            return True
        source, retry = self._store.source, self._store.context.retry
        checksum = retry(lambda: source.checksum(entry))
        if checksum and not checksum.hint and _matches(file, checksum):
            return True
        sink = _HashingSink()
        # A local file's version also changes when the hidden link that it was written under is removed.
        entry = replace(entry, version=None) if source.local_path else entry
        reader.read(source, entry, 0, None, sink, retry)
        return sink.sha256.hexdigest() == file.sha256

    def _refuse_others(self, files: Sequence[ModelFile]) -> None:
        if others := sorted(self._stored.keys() - {file.path for file in files}):
            raise BadDestination(
                f"{self._store.uri_of(self._directory)} holds files that are not the release's: "
                + abbreviate_list(others),
                "remove them. If the store has changed a file's name, rename that file in the model.",
            )

    def _confirm(self, files: Sequence[ModelFile]) -> None:
        """List the directory again, as other tools will, and raise unless it has exactly these files."""

        def attempt() -> None:
            self._stored = self._list()
            self._refuse_others(files)
            sizes = {path: entry.size for path, entry in self._stored.items()}
            if absent := [file.path for file in files if sizes.get(file.path) != file.size]:
                raise Transient(
                    f"the listing of {self._store.uri_of(self._directory)} lacks {abbreviate_list(absent)}",
                    "look for a node of the store that is out of step, or for what deletes or changes files.",
                )

        self._store.context.retry(attempt)


class _Originals:
    """The files of the previous release, by their content."""

    def __init__(self, store: Store, digest: str | None) -> None:
        lock = read_lock(store, digest) if digest else None
        self._files = ReleaseFiles(store, digest, lock) if digest and lock else None
        self._by_hash = {file.sha256: file for file in lock.files.values()} if lock else {}

    def give_up(self, error: InitializerError) -> None:
        """Find nothing from now on. Each failed copy could use up the time for retries."""
        if self._by_hash:
            self._by_hash = {}
            log.info("sending the unchanged files too, as the store cannot copy them: %s", error.cause)

    def find(self, file: ModelFile) -> Entry | None:
        locked = self._by_hash.get(file.sha256)
        return self._files.entry_holding(locked, file) if self._files and locked and file.size else None


def _matches(file: ModelFile | LockedFile, checksum: Checksum) -> bool:
    """Return whether a checksum that the store vouches for is known to be the file's."""
    if checksum.label == "sha256":
        return checksum.value.hex() == file.sha256
    if not isinstance(file, ModelFile):
        return False
    digests, stream = Digests(checksum, file.size), file.open()
    while chunk := stream.read(_CHUNK_BYTES):
        digests.update(chunk)
    return digests.match()


class _HashingSink:
    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()

    def opened(self, body: Body, offset: int) -> None:
        if offset == 0:
            self.sha256 = hashlib.sha256()

    def write(self, data: memoryview, offset: int) -> None:
        self.sha256.update(data)
