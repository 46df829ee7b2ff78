"""The interface of a source. It lists and reads: other layers retry, verify, unpack and publish."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from initializer.core.compat import PROFILES, Profile, SourceKind
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url

if TYPE_CHECKING:
    from initializer.http.client import HttpClient
    from initializer.http.tls import Tls
    from initializer.sources.store import Store

_SMALL_READ_BYTES = 2**16


@dataclass
class Context:
    """The settings and services that a run gives to its sources."""

    env: Environment
    settings: Settings
    retry: Retry
    # The path prefix for temporary files, which are deleted when the run ends. Create its directory on
    # first use. The container's file system may be read-only, so a source writes nowhere else.
    scratch: str
    # The directories that this run writes to.
    destinations: tuple[str, ...] = ()
    # Raises for an address that the run may not fetch from. A source calls it for those that it finds itself.
    admit: Callable[[Url], None] = lambda _: None
    # A model registry's entry chose the host, so credentials that are tied to no host must not be sent.
    from_registry: bool = False
    # Nothing is published, so files on this machine are hashed where they are, and not copied.
    in_place: bool = False
    # The source is opened for its `store`, so it asks for tokens that may write.
    writes: bool = False

    @property
    def profile(self) -> Profile:
        return PROFILES[self.settings.compat]

    def http_client(self, tls: "Tls | None" = None) -> "HttpClient":
        """Return a new HTTP client that obeys the proxy and CA variables, and is closed with the run."""
        from initializer.http.client import HttpClient
        from initializer.http.tls import Tls

        client = HttpClient(self.env, self.settings, tls or Tls.from_environment(self.env))
        self.retry.on_cancel(client.close)
        return client


class Body(Protocol):
    """An open read of one object, or of one range of it."""

    # The whole object's checksum, if the response carried one.
    checksum: Checksum | None
    # What `Entry.version_id` must be to read these bytes after an overwrite, if the store keeps them.
    version_id: str | None

    def chunks(self, size: int, /) -> Iterator[memoryview]:
        """Yield the bytes, about `size` at a time. Raise Transient if the stream breaks.

        Call it once. Each chunk is valid only until the next one, so that its buffer can be reused.
        """

    def close(self) -> None: ...


def read_small(body: Body, max_bytes: int) -> bytes:
    """Read and close a body, but stop after `max_bytes` + 1."""
    data = bytearray()
    with contextlib.closing(body):
        for chunk in body.chunks(_SMALL_READ_BYTES):
            data += chunk[: max_bytes + 1 - len(data)]
            if len(data) > max_bytes:
                break
    return bytes(data)


class Source(ABC):
    """One URI's files.

    Methods are thread-safe, make one attempt, and raise only the classes in `errors`. The caller
    retries after Transient. A listing of many requests wraps each in `context.retry`, so that one
    failure does not restart it.
    """

    # The URI without credentials or query, for messages and the manifest.
    uri: str
    # Names the store (endpoint and bucket, say), so that origin, key and version identify bytes.
    origin: str
    # The layout profile that this URI's form implies, in place of the default one.
    compat: str | None = None
    kind: SourceKind = "store"
    # The absolute path that it reads, if the files are on this machine.
    local_path: str | None = None

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """List the files as they are now, without reading them. Raise NotFound if there are none."""

    @abstractmethod
    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        """Read bytes [start, end) of exactly `entry.version`; (0, None) is the whole object.

        Raise SourceChanged if that version is gone, and RangeIgnored if ranges do not work.
        """

    @property
    def directory_key(self) -> str | None:
        """The key or absolute path that the URI names, taken as a directory and with no trailing slash.

        It is None unless the source has `read_key` and `entry_at`, which take such keys.
        """
        return None

    def read_key(self, key: str, max_bytes: int) -> bytes | None:
        """Read a small object with one request and no listing. Return None if there is none.

        A larger one is cut off after `max_bytes` + 1. A miss does not affect how the source lists later.
        """
        raise NotImplementedError

    def entry_at(self, key: str, size: int) -> Entry:
        """Return an entry with no version and no path, with which `open` reads whatever the key holds."""
        raise NotImplementedError

    def store(self) -> "Store":
        """Return the means to write at and below the URI."""
        raise BadConfig(
            f"{self.uri} cannot be written to", "give a path in S3, GCS or Azure Blob, or on a volume."
        )

    def checksum(self, entry: Entry) -> Checksum | None:
        """Return the best checksum for an entry that is read in ranges, whose responses carry none."""
        return entry.checksum

    def other_checksums(self, entry: Entry, failed: Checksum) -> Iterable[Checksum]:
        """After a mismatch, return other interpretations of `failed`, and any better checksum."""
        return ()

    def probe(self, entry: Entry) -> None:
        """Raise unless our credential can still read this version. Override it to fetch no byte at all."""
        self.open(entry, 0, 1 if entry.size and entry.ranged else None).close()

    def written_at(self, entry: Entry) -> float | None:
        """Return when the object was last written, in seconds since the epoch by the store's clock."""
        return entry.modified

    def now(self) -> float | None:
        """Return the time by the store's clock, or None if it is unknown. It makes no request."""
        return None

    def unfinished_uploads(self, keys: Sequence[str] = ()) -> list[tuple[str, float]]:
        """Return the unfinished multipart uploads below the directory that was last listed.

        Each is a path, relative like `Entry.path`, and the time of its latest activity by the store's clock.
        Some stores list uploads only for an exact key, so `keys` gives a few `Entry.key`s to ask about, the
        likeliest first. It makes one attempt and never raises.
        """
        return []

    def check_companion(self, entry: Entry, companion: Entry) -> None:  # noqa: B027 - most URIs pin nothing
        """Raise BadConfig if the URI pins the single `entry`, and `companion` may be of a later upload."""

    def pin(self, revision: str) -> None:  # noqa: B027 - only stores with revisions need it
        """Make later snapshots list this earlier `Snapshot.revision`."""

    def forget_listing(self) -> None:  # noqa: B027 - most sources keep none
        """Free the memory that the last snapshot still holds."""

    def close(self) -> None:  # noqa: B027 - most sources hold only HTTP clients
        """Release files and other resources. HTTP clients are closed with the run."""


@dataclass(frozen=True, slots=True)
class Item:
    """One listed object that belongs to the model, and where it lands."""

    # The index of the mapping (one SRC DEST pair) that it comes from.
    index: int
    source: Source
    entry: Entry
    # Relative to the target's top directory.
    path: str
    # The name of its staged file. It differs for each version, so that no other version reuses the bytes.
    name: str
    # Set if it is a sole archive, to be unpacked.
    archive_name: str | None = None

    @property
    def packed(self) -> bool:
        return bool(self.archive_name) or self.entry.encoding in ("tar", "layer")
