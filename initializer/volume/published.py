"""The model that an earlier run left in a destination, and how much of it can be used again."""

import contextlib
import os
import stat
from collections.abc import Iterator

from initializer.core import paths
from initializer.core.errors import Corrupt
from initializer.core.log import log
from initializer.core.manifest import FileRecord, Manifest, read_manifest
from initializer.core.types import Entry
from initializer.volume.files import sha256_of
from initializer.volume.staged import StagedFile


class Published:
    def __init__(self, root: str) -> None:
        self._root = root
        self.manifest: Manifest | None = None
        self._sealed_at = 0
        self._rehashed: dict[str, bool] = {}
        self._objects: dict[str, dict[str | None, FileRecord]] = {}
        location = f"{root}/{paths.MANIFEST}"
        if os.path.lexists(location):
            try:
                self.manifest = read_manifest(root)
                self._sealed_at = os.stat(location).st_mtime_ns
            except Corrupt as error:
                log.warning("%s; its files count as somebody else's", error.cause)

    @property
    def files(self) -> tuple[FileRecord, ...]:
        return self.manifest.files if self.manifest else ()

    def intact(self, file: FileRecord) -> bool:
        """Any write moves a file's ctime, so only those newer than the manifest are read."""
        location = f"{self._root}/{file.path}"
        try:
            status = os.lstat(location)
            if file.link:
                return os.readlink(location) == file.link and os.stat(location).st_size == file.size
            if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
                return False
            if status.st_ctime_ns < self._sealed_at:
                return True
            if file.path not in self._rehashed:
                self._rehashed[file.path] = sha256_of(location) == file.sha256
            return self._rehashed[file.path]
        except OSError:
            return False

    def is_current(self, fingerprint: str | None) -> bool:
        if not (self.manifest and fingerprint and self.manifest.fingerprint == fingerprint):
            return False
        if not all(map(self.intact, self.files)):
            return False
        if not all(os.path.isdir(f"{self._root}/{folder}") for folder in self.made_folders()):
            return False
        if self._rehashed:
            with contextlib.suppress(OSError):
                os.utime(f"{self._root}/{paths.MANIFEST}")
        return True

    def made_folders(self) -> list[str]:
        changes = self.manifest.layout.changes if self.manifest else ()
        return [change.path for change in changes if change.action == "mkdir" and paths.is_plain(change.path)]

    def copy_of(self, origin: str, entry: Entry) -> StagedFile | None:
        """The file that this version of this object became, if it is still whole."""
        if self.manifest is None or entry.version is None:
            return None
        if origin not in self._objects:
            same = {i for i, source in enumerate(self.manifest.sources) if source.origin == origin}
            self._objects[origin] = {f.key: f for f in self.files if f.source in same and f.member is None}
        file = self._objects[origin].get(entry.key)
        if not file or (file.version, file.link) != (entry.version, entry.link_to):
            return None
        if entry.encoding == "plain" and entry.size not in (None, file.size):
            return None
        return self._staged(file) if self.intact(file) else None

    def members_of(self, fingerprint: str | None) -> dict[str, StagedFile] | None:
        """What a source unpacked to, if it is unchanged and every member is still here."""
        if not (self.manifest and fingerprint):
            return None
        if any(change.action in ("drop", "edit") for change in self.manifest.layout.changes):
            return None
        same = {i for i, source in enumerate(self.manifest.sources) if source.fingerprint == fingerprint}
        members = [file for file in self.files if file.source in same and file.member is not None]
        if not members or (len(self.manifest.sources) > 1 and self._sources_may_overlap()):
            return None
        if not all(map(self.intact, members)):
            return None
        return {file.member or "": self._staged(file) for file in members}

    def _sources_may_overlap(self) -> bool:
        """A file that two sources both hold is recorded for one, so the other's members look incomplete."""
        assert self.manifest
        folders = [source.destination for source in self.manifest.sources]
        return any(
            file.source != index and (folder == "." or file.path.startswith(f"{folder}/"))
            for file in self.files
            if file.source is not None
            for index, folder in enumerate(folders)
            if index > file.source
        )

    def entries_from(self, uri: str, origin: str) -> Iterator[Entry]:
        """The objects that this URI named last time."""
        sources = self.manifest.sources if self.manifest else ()
        same = {i for i, source in enumerate(sources) if (source.uri, source.origin) == (uri, origin)}
        for file in self.files:
            if file.source in same and file.key and file.version:
                yield Entry(file.path, file.key, None if file.member else file.size, file.version)

    def _staged(self, file: FileRecord) -> StagedFile:
        return StagedFile(
            file.link or f"{self._root}/{file.path}",
            file.size,
            file.sha256,
            file.verified_by,
            file.source,
            file.key,
            file.version,
            file.version_id,
            file.member,
            file.link,
        )
