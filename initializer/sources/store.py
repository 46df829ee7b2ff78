"""The interface through which files are written below a URI. `Source.store` gives one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from initializer.core import paths
from initializer.core.errors import Denied, SourceChanged
from initializer.core.types import Entry
from initializer.sources.base import Context, Source
from initializer.sources.objectstore import ObjectStore
from initializer.sources.target import Advance, ModelFile

# A file of up to this size is sent in one request, and a larger one in parts of this size.
PART_BYTES = 8 * 2**20
_MAX_BYTES_IN_FLIGHT = 64 * 2**20
# A pointer or a lock file may be replaced, so no cache may serve it unasked. Google's would, for an hour.
NO_CACHE = "no-cache"


class Condition(NamedTuple):
    """What a key must hold for a write to take place."""

    # None stands for no object.
    version: str | None


ABSENT = Condition(None)


class Document(NamedTuple):
    """A small object, and the version that a `Condition` names to replace exactly that."""

    data: bytes
    version: str


class Store(ABC):
    """Writes objects, each of which appears whole or not at all. It never deletes one.

    Paths are relative to the source's directory, and "" is the key that its URI names. Methods are
    thread-safe. They retry, except where they say that they make one attempt.
    """

    def __init__(self, source: Source, context: Context) -> None:
        assert source.directory_key is not None
        # Reads what is stored.
        self.source = source
        self.context = context
        self.prefix = source.directory_key
        self.uri = source.uri.rstrip("/")

    def key_of(self, path: str) -> str:
        return paths.join(self.prefix, path)

    def uri_of(self, path: str) -> str:
        return paths.join(self.uri, path)

    @abstractmethod
    def find(self, path: str) -> Entry | None:
        """Return the object at `path`, or None."""

    @abstractmethod
    def walk(self, directory: str = "") -> Iterator[Entry]:
        """Yield each file below `directory`, with its path below the source's directory."""

    @abstractmethod
    def read(self, path: str, max_bytes: int) -> Document | None:
        """Return a small object, or None. One that is too large is cut off after `max_bytes` + 1."""

    @abstractmethod
    def write(self, path: str, data: bytes, condition: Condition | None = None) -> bool:
        """Write a document in one attempt, and return False if the store says that `condition` fails."""

    @abstractmethod
    def upload(self, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        """Send a file with the store's strongest checksum, in up to `streams` requests at once.

        Raise Exists if `path` has an object, which is then left as it is.
        """

    @abstractmethod
    def copy(self, original: Entry, path: str, file: ModelFile, streams: int, advance: Advance) -> None:
        """Copy an object that holds `file` inside the store, and raise Exists as `upload` does.

        It need not call `advance` for all of the bytes.
        """

    def sync(self, directory: str) -> None:  # noqa: B027 - an object store has done so when it responds
        """Make the files below `directory` survive a power cut."""


class Exists(Exception):
    """The key already has an object. It may be another writer's, or our own, whose response was lost."""


class KeyStore(Store):
    """The base class for writing to an `ObjectStore`."""

    source: ObjectStore

    def __init__(self, source: ObjectStore, context: Context) -> None:
        super().__init__(source, context)
        self.uri = source.uri.removesuffix(source.path).rstrip("/")
        self.uri += ("" if self.uri.endswith(":") or not self.prefix else "/") + self.prefix

    def find(self, path: str) -> Entry | None:
        key = self.key_of(path)
        try:
            entry = self.context.retry(lambda: self.source.stat(key))
        except Denied:
            # S3 denies a key that does not exist to a caller that may list only some prefixes.
            if not path or any(listed.key == key for listed in self.source.walk(key)):
                raise
            return None
        return entry.at(path) if entry and not entry.key.endswith("/") else None

    def walk(self, directory: str = "") -> Iterator[Entry]:
        top, below = (f"{key}/" if key else "" for key in (self.prefix, self.key_of(directory)))
        for entry in self.source.walk(below):
            if entry.key.startswith(below) and not entry.key.endswith("/"):
                yield entry.at(entry.key[len(top) :])

    def read(self, path: str, max_bytes: int) -> Document | None:
        # The version is read first. If the object changes in between, a write on that condition fails.
        if not (entry := self.find(path)):
            return None
        data = self.context.retry(lambda: self.source.read_key(entry.key, max_bytes))
        if data is None:
            raise SourceChanged(f"{self.uri_of(path)} was deleted while it was being read", "run again.")
        return Document(data, entry.version or "")


def parts_within_limit(size: int, max_parts: int, streams: int) -> tuple[int, int]:
    """Return the size of a file's parts, and how many to send at once.

    A store limits the number of parts, so a huge file has larger ones. Fewer of those are in memory at once.
    """
    part_bytes = PART_BYTES * max(1, -(-size // (max_parts * PART_BYTES)))
    if part_bytes == PART_BYTES:
        return part_bytes, streams
    return part_bytes, max(1, min(streams, _MAX_BYTES_IN_FLIGHT // part_bytes))
