"""Lock files, which pin a model to its objects' versions and SHA-256s. This is a stored format.

A list of checksums, as `sha256sum` and `shasum` write it, can serve as a lock file too.
"""

import glob
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from initializer.core import documents
from initializer.core.errors import BadConfig, Mismatch
from initializer.core.log import abbreviate_list
from initializer.core.types import Encoding, Entry, Snapshot

_CHECKSUM_LIST_NAME = re.compile(
    r"(?:^|/)(?:sha256sums?(?:\.txt)?|checksums?\.txt|[^/]*\.sha256(?:sum)?)$", re.IGNORECASE
)
_PLAIN_LINE = re.compile(r"\\?(?P<hash>[0-9a-f]{64})[ \t]+\*?(?P<path>.+)", re.IGNORECASE)
_TAGGED_LINE = re.compile(r"SHA2?-?256 ?\((?P<path>.+)\) ?= (?P<hash>[0-9a-f]{64})", re.IGNORECASE)


def is_checksum_list(path: str) -> bool:
    return bool(_CHECKSUM_LIST_NAME.search(path))


def parse_checksum_list(data: bytes) -> dict[str, str]:
    """Return each SHA-256 by its relative path. Raise ValueError for a line that is not a checksum."""
    found = {}
    for number, line in enumerate(map(str.strip, data.decode("utf-8-sig", "replace").splitlines()), 1):
        if match := _PLAIN_LINE.fullmatch(line) or _TAGGED_LINE.fullmatch(line):
            found[posixpath.normpath(match["path"].replace("\\", "/"))] = match["hash"].lower()
        elif line and not line.startswith("#"):
            raise ValueError(f"line {number} is not a SHA-256 and a path")
    return found


@dataclass(frozen=True, kw_only=True)
class LockedSource:
    """One SRC. A run from another URI is held to the SHA-256s, and does not use the versions."""

    uri: str
    # What the manifest's digest is, given the options that the lock was written with.
    digest: str
    # The manifest's source digest, which no such option changes.
    source_digest: str | None = None
    revision: str | None = None
    single: bool = False
    archive_name: str | None = None
    # The registry name that was locked, the version that it stood for, and where that is stored. A
    # signed link is not kept, so the registry is then asked again.
    name: str | None = None
    version: str | None = None
    location: str | None = None
    # Listed, and left out by --only-needed.
    skipped: tuple[str, ...] = ()
    # In a release's own lock: the directories that hold no file.
    directories: tuple[str, ...] = ()

    @property
    def release(self) -> str | None:
        """The digest of the release that was locked, if the source was one."""
        return self.revision if self.revision == self.source_digest else None


@dataclass(frozen=True, kw_only=True, slots=True)
class LockedFile:
    """One object. An archive is locked as stored, and a gzip-encoded object as inflated."""

    source: int = 0
    path: str
    size: int | None
    sha256: str
    key: str
    version: str | None = None
    version_id: str | None = None
    encoding: Encoding = "plain"
    # In a release's own lock, as an object store keeps no mode.
    executable: bool = False


@dataclass(frozen=True, kw_only=True)
class Lockfile:
    """Pins a model to exact bytes."""

    schema_version: Literal[1]
    generator: str
    sources: tuple[LockedSource, ...]
    files: tuple[LockedFile, ...]


def parse_lock(data: bytes, name: str) -> Lockfile:
    """Read a lock file, or a list of SHA-256s in its place."""
    try:
        if listed := parse_checksum_list(data):
            return _from_checksum_list(listed)
        as_list = "it names no file"
    except ValueError as error:
        as_list = str(error)
    try:
        lock = documents.decode(Lockfile, data, newest_version=1)
        if not lock.files or {file.source for file in lock.files} != set(range(len(lock.sources))):
            raise documents.Unreadable("its files and sources do not agree")
    except documents.TooNew as error:
        raise BadConfig(f"cannot use the lock {name}: {error}", "upgrade storage-initializer.") from None
    except documents.Unreadable as error:
        is_json = data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"["))
        raise BadConfig(
            f"{name} is not a lock file ({error if is_json else as_list})",
            "write one with `storage-initializer lock SRC`, or with sha256sum as UTF-8.",
        ) from None
    return _in_lower_case(lock)


def _in_lower_case(lock: Lockfile) -> Lockfile:
    """Return the lock with lower-case hex digits. PowerShell and certutil print upper-case ones."""
    files = (f if f.sha256 == f.sha256.lower() else replace(f, sha256=f.sha256.lower()) for f in lock.files)
    sources = (
        replace(one, digest=one.digest.lower(), source_digest=one.source_digest and one.source_digest.lower())
        for one in lock.sources
    )
    return replace(lock, sources=tuple(sources), files=tuple(files))


def _from_checksum_list(listed: Mapping[str, str]) -> Lockfile:
    """Make a lock of the listed files. `sha256sum * > SHA256SUMS` may list itself, so that is left out."""
    files = (
        LockedFile(path=path, size=None, sha256=sha256, key=path)
        for path, sha256 in listed.items()
        if not is_checksum_list(path) or len(listed) == 1
    )
    return Lockfile(
        schema_version=1, generator="", sources=(LockedSource(uri="", digest=""),), files=tuple(files)
    )


class Pin:
    """Makes one source deliver the files that a lock file lists for it."""

    def __init__(self, lock: Lockfile, position: int, uri: str, can_read: Callable[[Entry], bool]) -> None:
        """`can_read` asks the store whether it still has a past version."""
        self._uri = uri
        self._can_read = can_read
        self.locked = lock.sources[position]
        self.files = [file for file in lock.files if file.source == position]
        # The endpoint is not compared, as a laptop and a pod reach one store by different addresses.
        # Older locks hold the URI as it was logged, with anything that looked secret blanked out.
        self._same_store = fnmatchcase(uri, glob.escape(self.locked.uri).replace("[*]" * 3, "*"))

    @property
    def needs_listing(self) -> bool:
        """Whether the source must be listed, because the lock cannot name every version by itself."""
        return not (self._same_store and all(file.version_id for file in self.files))

    def resolve(self, current: Snapshot | None) -> Snapshot:
        """Return an entry for each locked file, in order, or raise Mismatch. Newer files are left out."""
        listed: dict[str, list[Entry]] = {}
        for entry in reversed(current.entries if current else ()):
            listed.setdefault(entry.path, []).append(entry)
        entries, differing = [], []
        for file in self.files:
            # Layers share a path, and come in order.
            now = listed[file.path].pop() if listed.get(file.path) else None
            if not (current and current.revision) and (past := self._past_version(file, now)):
                entries.append(past)
            elif now is None:
                differing.append(f"{file.path or file.key} (missing)")
            elif (
                now.encoding == file.encoding and None not in (now.size, file.size) and now.size != file.size
            ):
                differing.append(f"{file.path or file.key} (changed)")
            else:
                entries.append(now)
        if differing:
            raise self.mismatch(differing)
        base = current or Snapshot((), single=self.locked.single, archive_name=self.locked.archive_name)
        return replace(base, entries=tuple(entries))

    def _past_version(self, file: LockedFile, now: Entry | None) -> Entry | None:
        """Return the locked version of a file that has changed since, or None to use the current one."""
        if not (self._same_store and file.version_id) or (now and now.version == file.version):
            return None
        past = Entry(
            file.path, file.key, file.size, file.version, encoding=file.encoding, version_id=file.version_id
        )
        if now is None or now.size != file.size:
            return past
        # The same bytes may have been uploaded again, so if the past version is gone, try the current one.
        return past if self._can_read(past) else None

    def unnamed(self, current: Snapshot) -> list[str]:
        """Return the listed paths that the lock does not know."""
        return sorted(
            {entry.path for entry in current.entries}
            - {file.path for file in self.files}
            - {*self.locked.skipped}
        )

    def check(self, sha256s: Sequence[str | None]) -> None:
        """Raise Mismatch unless the downloads have the locked SHA-256s.

        None stands for an object that is skipped, or that an earlier run checked against this same lock.
        """
        pairs = zip(self.files, sha256s, strict=True)
        if differing := [f"{f.path or f.key} (changed)" for f, got in pairs if got not in (None, f.sha256)]:
            raise self.mismatch(differing)

    def mismatch(self, differing: Iterable[str]) -> Mismatch:
        return Mismatch(
            f"{self._uri} differs from the lock: {abbreviate_list(differing)}",
            "restore those files or write a new lock; a versioned bucket keeps locked files readable.",
        )
