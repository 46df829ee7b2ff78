"""The records in which a source describes its objects."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Literal

Algorithm = Literal[
    "md5", "sha1", "sha256", "sha512", "crc32", "crc32c", "crc64nvme", "git-sha1", "git-sha256"
]

Encoding = Literal[
    "plain",
    # Stored gzip-encoded: verified as stored, then inflated under the same name.
    "gzip",
    # A tar, compressed or not, whose members land under the entry's path.
    "tar",
    # The same for an image layer: only members under models/ count, and whiteouts apply.
    "layer",
]


@dataclass(frozen=True, slots=True)
class Checksum:
    """A store's own checksum. CRCs are big-endian bytes."""

    algorithm: Algorithm
    value: bytes
    # If set, `value` is the checksum of the parts' binary checksums, joined in order.
    part_sizes: tuple[int, ...] = ()
    # The store does not vouch for it: an ETag that looks like an MD5, or a property that nobody checked.
    hint: bool = False
    # The store also gives random values this form, so the hint may be wrong where other files' were right.
    may_be_random: bool = False
    # It is the SHA-256 in a release's lock file, and not the store's.
    from_lock: bool = False

    @property
    def label(self) -> str:
        """The name that a manifest gives in `verified_by`."""
        return f"{self.algorithm}-multipart" if self.part_sizes else self.algorithm


@dataclass(frozen=True, slots=True)
class Entry:
    """One stored object, at one version."""

    # Where it lands, relative to DEST, as the store spells it. The pipeline cleans and checks it.
    # For "tar" and "layer", the directory that receives the members ("" is DEST itself).
    path: str
    # What the source needs to find it again. Unique in a snapshot, and written to the manifest.
    key: str
    # Its size as stored. None only if the store cannot say.
    size: int | None
    # Changes whenever the content does. With None, nothing is resumed, reused or cached.
    version: str | None
    checksum: Checksum | None = None
    # It can be read with ranged requests.
    ranged: bool = True
    encoding: Encoding = "plain"
    executable: bool = False
    # If set, read this past version of the key, even though it has been overwritten.
    version_id: str | None = None
    # An absolute path that the model server also mounts: link to it and do not copy.
    link_to: str | None = None
    # When it was written, in seconds since the epoch. Some stores keep an ETag across an overwrite, so
    # this is part of its identity. None where the version is a hash of the content, or holds the date.
    modified: float | None = None

    def at(self, path: str) -> "Entry":
        """Return a copy at another path. This runs for every key, and `replace` takes three times as long."""
        return Entry(path, *_all_but_path(self))


_all_but_path = attrgetter(*(field.name for field in fields(Entry)[1:]))


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that a URI names at one moment. Never empty. Order matters only for layers."""

    entries: tuple[Entry, ...]
    # A commit or digest that fixes every entry, so that no second listing is needed.
    revision: str | None = None
    # The URI named one object, which filters therefore let through.
    single: bool = False
    # Directory markers, relative like `Entry.path`. Only a layout that needs one creates it.
    directories: tuple[str, ...] = ()
    # The sole entry's archive name, where its path does not show it (`/get?f=model.zip`).
    archive_name: str | None = None
