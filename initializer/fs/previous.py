"""Reads the model that an earlier run published in DEST, and decides which of its files can be reused."""

import bisect
import contextlib
import itertools
import marshal
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property
from operator import attrgetter

from initializer.core import documents, paths
from initializer.core.errors import Corrupt
from initializer.core.log import log
from initializer.core.manifest import (
    Change,
    FileRecord,
    Manifest,
    Part,
    SourceRecord,
    read_manifest,
    salvage_files,
)
from initializer.core.settings import Settings
from initializer.core.types import Checksum, Entry
from initializer.core.version import GENERATOR
from initializer.fs.directory import Directory
from initializer.fs.files import read_descriptor, sha256_of_chunks
from initializer.fs.staging import UNCHECKED, StagedFile
from initializer.fs.workspace import Workspace

_RECORDS_PER_BLOCK = 32
_RECORD_FIELDS = tuple(field.name for field in fields(FileRecord))
_record_values = attrgetter(*_RECORD_FIELDS)


# A stamp's checksum is a multiple of the step below the period. SMB stores times in steps of 100 ns.
_STAMP_STEP_NS = 100
_STAMP_PERIOD_NS = 10_000_000
# Names in the work area.
_PROBE = "made-probe"
_REWRITTEN = "made-manifest"


# Asks the store which checksum it has for an object.
ChecksumLookup = Callable[[], Checksum | None]


class PreviousModel:
    """The manifest that is in DEST when a run starts, and the state of the files that it lists.

    If the manifest is damaged, `exists` is False, but its readable records still show which files are ours.
    """

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self._workspace, self._dest = workspace, workspace.dest
        self._settings = settings
        # The manifest without its files, which are in `_records`.
        self._header: Manifest | None = None
        self._records: _CompressedRecords | None = None
        # The files that this run has hashed, each with its ctime at that moment and its SHA-256.
        self._hashed: dict[str, tuple[int, str]] = {}
        self._disowned: set[str] = set()
        if status := self._dest.status(paths.MANIFEST):
            try:
                if not stat.S_ISREG(status.st_mode):
                    raise Corrupt(f"{workspace.path}/{paths.MANIFEST} is not a file")
                manifest = read_manifest(workspace.path)
            except Corrupt as error:
                log.warning("%s; only files that match one of its records count as ours", error.cause)
                with contextlib.suppress(OSError), open(self._dest.open_file(paths.MANIFEST), "rb") as file:
                    self._records = _CompressedRecords(salvage_files(file))
            else:
                self._header, self._records = replace(manifest, files=()), _CompressedRecords(manifest.files)
        self._stamp = _ManifestStamp(workspace, self.paths()) if self._header else None

    @property
    def exists(self) -> bool:
        return self._header is not None

    @property
    def manifest(self) -> Manifest | None:
        """The whole manifest. It is large, so it is built at each use and not kept."""
        return self._header and replace(
            self._header, files=tuple(sorted(self.files(), key=attrgetter("path")))
        )

    @property
    def sources(self) -> tuple[SourceRecord, ...]:
        return self._header.sources if self._header else ()

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._header.all_parts if self._header else ()

    @property
    def digest(self) -> str | None:
        return self._header.digest if self._header else None

    @property
    def changes(self) -> tuple[Change, ...]:
        return self._header.layout.changes if self._header else ()

    def files(self) -> Iterator[FileRecord]:
        return (file for file in self._records or () if file.path not in self._disowned)

    def files_of(self, part: Part) -> Iterator[FileRecord]:
        return (file for file in self.files() if self._header and self._header.is_of(part, file))

    def disown(self, files: Iterable[str]) -> None:
        """Make an update treat these paths as somebody else's, and so leave them in place."""
        self._disowned.update(files)

    def paths(self) -> Iterator[str]:
        return (file.path for file in self.files())

    def created_directories(self) -> list[str]:
        """Return the empty directories that were created for the server's layout."""
        return [one.path for one in self.changes if one.action == "mkdir" and paths.is_plain(one.path)]

    def is_intact(self, file: FileRecord) -> bool:
        """Whether a file is as we published it. It is hashed unless the manifest's stamp covers it."""
        try:
            if not (status := self._dest.status(file.path)):
                return False
            if file.link:
                parent, name = self._dest.at(file.path)
                return (
                    os.readlink(name, dir_fd=parent) == file.link and os.stat(file.link).st_size == file.size
                )
            if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
                return False
        except (OSError, ValueError):
            return False
        return bool(self._stamp and self._stamp.covers(status)) or self.holds(file.path, file.sha256)

    def holds(self, path: str, sha256: str) -> bool:
        """Whether the file at `path`, ours or not, has this SHA-256. It is hashed once, unless it changes."""
        try:
            if not (status := self._dest.status(path)):
                return False
            if self._hashed.get(path, (None,))[0] != status.st_ctime_ns:
                found = sha256_of_chunks(read_descriptor(self._dest.open_file(path)))
                # Share the caller's string, to save memory with 100,000 files.
                self._hashed[path] = (status.st_ctime_ns, sha256 if found == sha256 else found)
        except (OSError, ValueError):
            return False
        return self._hashed[path][1] == sha256

    def is_current(self, fingerprint: str | None) -> bool:
        """Whether a part has this fingerprint, and every file of every part is as it was published."""
        own = next((part for part in self.parts if fingerprint and part.fingerprint == fingerprint), None)
        if not (own and self._header):
            return False
        for file in self.files():
            was_waived = file.verified_by in UNCHECKED and file.version is None
            if (was_waived and self._header.is_of(own, file)) or not self.is_intact(file):
                return False
        if not all(map(self._dest.is_directory, self.created_directories())):
            return False
        self._restamp()
        return True

    def _restamp(self) -> None:
        """Stamp the manifest again after every file was found intact, so that the next run hashes none."""
        if self._hashed:
            stamp_manifest(self._dest, self.paths())

    def rewrite(self, manifest: Manifest) -> None:
        """Replace the manifest with one that names the same files or fewer, and change nothing else."""
        area, intact = self._workspace.area, all(map(self.is_intact, manifest.files))
        area.write_text(_REWRITTEN, documents.encode(manifest))
        area.sync(_REWRITTEN)
        area.require_lease(confirm=True)
        if self._dest.file_system.is_smb:  # There, a rename onto an open file fails and deletes it.
            self._dest.rename(paths.MANIFEST, area, f"old-{_REWRITTEN}")
        area.rename(_REWRITTEN, self._dest, paths.MANIFEST)
        self._dest.sync()
        if intact:
            stamp_manifest(self._dest, (file.path for file in manifest.files))

    def in_place(self, file: FileRecord) -> StagedFile:
        """Stage a published file for the next model, without moving it."""
        entry = Entry(file.path, file.key or "", file.size, file.version, modified=file.modified)
        return replace(self._staged(file, entry), key=file.key)

    def copy_of(self, origin: str, entry: Entry, offered: ChecksumLookup) -> StagedFile | None:
        """Return the published copy of an object, if downloading it again would give the same file."""
        if not (self._header and self._records) or entry.version is None:
            return None
        if entry.checksum and entry.checksum.from_lock and not entry.link_to:
            return self._copy_with(self._records, entry.checksum.value.hex(), entry)
        for file in self._records.with_key(entry.key):
            if file.source is None or self.sources[file.source].origin != origin or file.member is not None:
                continue
            size_matches = entry.encoding != "plain" or entry.size in (None, file.size)
            if (
                size_matches
                and file.link == entry.link_to
                and self.is_intact(file)
                and self._is_same_version(file, entry, offered)
            ):
                return self._staged(file, entry)
        return None

    def _copy_with(self, records: "_CompressedRecords", sha256: str, entry: Entry) -> StagedFile | None:
        """Return a published file with this SHA-256, whatever its path and its source."""
        for file in itertools.chain(records.with_key(entry.key), records.with_sha256(sha256)):
            if (file.sha256, file.size, file.link) == (sha256, entry.size, None) and self.is_intact(file):
                status = self._dest.status(file.path)
                if status and (status.st_mode & stat.S_IXUSR or not entry.executable):
                    own = replace(file, verified_by="sha256", version_id=None, member=None)
                    return self._staged(own, entry)
        return None

    def members_of(
        self, fingerprint: str | None, archives: Sequence[tuple[Entry, ChecksumLookup]]
    ) -> dict[str, StagedFile] | None:
        """Return the files that a source's archives unpacked to, if neither has changed."""
        if not (self._header and fingerprint):
            return None
        if any(change.action in ("drop", "edit") for change in self._header.layout.changes):
            return None
        same = {i for i, source in enumerate(self.sources) if source.fingerprint == fingerprint}
        members = [file for file in self.files() if file.source in same and file.member is not None]
        if not members or self._sources_may_overlap() or not all(map(self.is_intact, members)):
            return None
        entries = {entry.key: (entry, offered) for entry, offered in archives}
        for key, file in {file.key: file for file in members}.items():
            if key is None or key not in entries or not self._is_same_version(file, *entries[key]):
                return None
        return {file.member or "": self._staged(file, entries[file.key or ""][0]) for file in members}

    def _is_same_version(self, file: FileRecord, entry: Entry, offered: ChecksumLookup) -> bool:
        """Whether the file is of this version of the object, and was checked as this run would check it."""
        assert self._header
        if file.version != entry.version:
            return False
        if entry.modified is not None and entry.modified != file.modified:
            # Release 0.1 stored no dates. An object older than our copy has not been overwritten since.
            status = self._dest.status(file.path)
            if file.modified is not None or not status or entry.modified > status.st_mtime:
                return False
        if file.verified_by not in UNCHECKED:
            return True
        if self._settings.require_checksum:
            return False
        # Another release may have skipped a checksum that the store has, without recording that.
        had_no_checksum = bool(self._header.md5) and self._header.generator == GENERATOR
        return had_no_checksum or not self._settings.md5 or offered() is None

    def _sources_may_overlap(self) -> bool:
        """Whether two sources may have had a file in common.

        It is recorded for only one of them, so the other's list of members would be incomplete.
        """
        directories = [source.destination for source in self.sources]
        return len(directories) > 1 and any(
            directory == "." or file.path.startswith(f"{directory}/")
            for file in self.files()
            if file.source is not None
            for directory in directories[file.source + 1 :]
        )

    def entries_from(self, uri: str, origin: str) -> Iterator[Entry]:
        """Yield the objects that this URI listed last time."""
        same = {i for i, source in enumerate(self.sources) if (source.uri, source.origin) == (uri, origin)}
        for file in self.files() if same else ():
            if file.source in same and file.key and file.version:
                yield Entry(file.path, file.key, None if file.member else file.size, file.version)

    def _staged(self, file: FileRecord, entry: Entry) -> StagedFile:
        """Stage a published file. It shares the entry's strings, to save memory with 100,000 files."""
        return StagedFile(
            file.link or (entry.path if entry.path == file.path else file.path),
            file.size,
            file.sha256,
            sys.intern(file.verified_by),
            file.source,
            entry.key,
            entry.version,
            file.version_id,
            file.member,
            file.link,
            entry.modified,
            self._dest,
        )


class _ManifestStamp:
    """The manifest's mtime, which tells a rerun which files it need not hash again.

    A write moves a file's ctime past the manifest's date. That test alone fails after a copy, which gives
    every file a new date, and after the clock has been set back. So the last digits of the manifest's mtime
    are a checksum of the files' mtimes. The checksum is not in the manifest's text, which must be the same
    for every pod that fetches one model.
    """

    def __init__(self, workspace: Workspace, files: Iterable[str]) -> None:
        """`files` are the paths that the manifest names."""
        self._date = 0
        self._has_checksum = False
        if status := workspace.dest.status(paths.MANIFEST):
            self._has_checksum = status.st_mtime_ns % _STAMP_PERIOD_NS == _mtime_checksum(
                workspace.dest, files
            )
            if self._has_checksum or not _stores_exact_times(workspace):
                self._date = min(status.st_mtime_ns, status.st_ctime_ns)

    def covers(self, status: os.stat_result) -> bool:
        """Whether a file is unchanged since the manifest was stamped."""
        # A published file was renamed after its last write, which a copied or edited one was not.
        was_renamed = status.st_mtime_ns < status.st_ctime_ns
        return status.st_ctime_ns < self._date and (self._has_checksum or was_renamed)


def stamp_manifest(dest: Directory, files: Iterable[str]) -> None:
    """Stamp the manifest over files that are known to be intact. If this fails, the next run hashes them."""
    with contextlib.suppress(OSError):
        checksum = _mtime_checksum(dest, files)
        dest.touch(paths.MANIFEST)
        now = os.lstat(paths.MANIFEST, dir_fd=dest.descriptor).st_mtime_ns
        _set_mtime(dest, paths.MANIFEST, now - now % _STAMP_PERIOD_NS + _STAMP_PERIOD_NS + checksum)


def _mtime_checksum(dest: Directory, files: Iterable[str]) -> int:
    total = 0
    for path in files:
        with contextlib.suppress(OSError, ValueError):
            total += status.st_mtime_ns if (status := dest.status(path)) else 0
    return zlib.crc32(b"%d" % total) % (_STAMP_PERIOD_NS // _STAMP_STEP_NS) * _STAMP_STEP_NS


def _stores_exact_times(workspace: Workspace) -> bool:
    """Whether we can set an exact mtime. Some volumes round it, and some let only their owner set it."""
    area, wanted = workspace.area, 10**18 + _STAMP_STEP_NS
    try:
        os.close(area.create_file(_PROBE))
    except OSError:
        return True  # Unknown, so everything is hashed.
    try:
        _set_mtime(area, _PROBE, wanted)
        return (status := area.status(_PROBE)) is not None and status.st_mtime_ns == wanted
    except OSError:
        return False
    finally:
        area.remove(_PROBE)


def _set_mtime(directory: Directory, path: str, nanoseconds: int) -> None:
    parent, name = directory.at(path)
    os.utime(name, ns=(nanoseconds, nanoseconds), dir_fd=parent, follow_symlinks=False)


class _CompressedRecords:
    """A manifest's file records, compressed in blocks: 100,000 of them take 8 MiB in place of 55.

    They are sorted by key, as a listing is, so consecutive lookups mostly hit the block that is already open.
    """

    def __init__(self, files: Iterable[FileRecord]) -> None:
        ordered = sorted(files, key=_record_key)
        blocks = (
            ordered[start : start + _RECORDS_PER_BLOCK]
            for start in range(0, len(ordered), _RECORDS_PER_BLOCK)
        )
        self._last_keys: list[str] = []
        self._blocks: list[bytes] = []
        for block in blocks:
            self._last_keys.append(_record_key(block[-1]))
            self._blocks.append(zlib.compress(marshal.dumps(list(map(_record_values, block))), 1))
        self._opened: tuple[int, list[FileRecord]] = (-1, [])

    def __iter__(self) -> Iterator[FileRecord]:
        for number in range(len(self._blocks)):
            yield from self._block(number)

    def with_key(self, key: str) -> Iterator[FileRecord]:
        for number in range(bisect.bisect_left(self._last_keys, key), len(self._blocks)):
            yield from (file for file in self._block(number) if file.key == key)
            if self._last_keys[number] != key:
                return

    def with_sha256(self, sha256: str) -> Iterator[FileRecord]:
        if (number := self._blocks_by_sha256.get(hash(sha256))) is not None:
            yield from (file for file in self._block(number) if file.sha256 == sha256)

    @cached_property
    def _blocks_by_sha256(self) -> dict[int, int]:
        """The keys are hashes, as the strings would take three times the memory."""
        return {hash(f.sha256): number for number in range(len(self._blocks)) for f in self._block(number)}

    def _block(self, number: int) -> list[FileRecord]:
        if self._opened[0] != number:
            rows = marshal.loads(zlib.decompress(self._blocks[number]))
            self._opened = (
                number,
                [FileRecord(**dict(zip(_RECORD_FIELDS, row, strict=True))) for row in rows],
            )
        return self._opened[1]


def _record_key(file: FileRecord) -> str:
    return file.key or ""
