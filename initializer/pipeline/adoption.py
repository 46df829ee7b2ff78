"""Takes a file that somebody else put in DEST in place of a download, if it has the store's checksum.

A claim that the stock initializer filled may have no room for a second copy of the model.
"""

import contextlib
import stat
from functools import cached_property

from initializer.core import paths
from initializer.core.types import Entry
from initializer.fs.files import read_descriptor
from initializer.fs.previous import Offered, PreviousModel
from initializer.fs.staging import StagedFile
from initializer.transfer.checksums import Digests, worth_checking

# Fetching a smaller file costs no more than asking for its checksum.
_MIN_SIZE = 2**20


class Adopting(PreviousModel):
    def copy_of(self, origin: str, entry: Entry, offered: Offered) -> StagedFile | None:
        if file := super().copy_of(origin, entry, offered):
            return file
        is_plain = entry.encoding == "plain" and not entry.link_to and paths.is_plain(entry.path)
        if is_plain and (entry.size or 0) >= _MIN_SIZE and entry.path not in self._large_files:
            with contextlib.suppress(OSError, ValueError):
                return self._adopt(entry, offered)
        return None

    @cached_property
    def _large_files(self) -> set[str]:
        """Our own files, which need no reading to tell that they are of another version."""
        return {file.path for file in self.files() if file.size >= _MIN_SIZE and file.key}

    def _adopt(self, entry: Entry, offered: Offered) -> StagedFile | None:
        status = self._dest.status(entry.path)
        if not (status and stat.S_ISREG(status.st_mode) and status.st_size == entry.size):
            return None
        if entry.executable and not status.st_mode & stat.S_IXUSR:
            return None
        if not (checksums := worth_checking([offered()], md5=self._settings.md5)):
            return None
        digests = Digests(checksums[0], entry.size)
        for chunk in read_descriptor(self._dest.open_file(entry.path)):
            digests.update(chunk)
        sha256 = digests.sha256.hexdigest()
        self._hashed[entry.path] = (status.st_ctime_ns, sha256)
        if not digests.match():
            return None
        return StagedFile(
            entry.path,
            status.st_size,
            sha256,
            checksums[0].label,
            key=entry.key,
            version=entry.version,
            version_id=entry.version_id,
            modified=entry.modified,
            holder=self._dest,
        )
