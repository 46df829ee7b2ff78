"""The seal on a manifest, which tells a rerun which files it need not hash again.

A write moves a file's ctime past the manifest's date. That alone fails after a copy, which dates every
file anew, and after the clock has been set back. So the last digits of the manifest's mtime are a checksum
of the files' mtimes. They are not in its text, which is the same for every pod that fetches one model.
"""

import contextlib
import os
import zlib
from collections.abc import Iterable

from initializer.core import paths
from initializer.fs.directory import Directory
from initializer.fs.workspace import Workspace

# In nanoseconds. SMB stores times in steps of 100.
_STEP = 100
_PERIOD = 10_000_000
_PROBE = "made-probe"


class Seal:
    def __init__(self, workspace: Workspace, files: Iterable[str]) -> None:
        """`files` are the paths that the manifest names."""
        self._date = 0
        self._has_checksum = False
        if status := workspace.dest.status(paths.MANIFEST):
            self._has_checksum = status.st_mtime_ns % _PERIOD == _checksum(workspace.dest, files)
            if self._has_checksum or not _stores_exact_times(workspace):
                self._date = min(status.st_mtime_ns, status.st_ctime_ns)

    def covers(self, status: os.stat_result) -> bool:
        """Whether a file is as it was when the manifest was sealed."""
        # A published file was renamed after its last write, which a copied or edited one was not.
        was_renamed = status.st_mtime_ns < status.st_ctime_ns
        return status.st_ctime_ns < self._date and (self._has_checksum or was_renamed)


def seal(dest: Directory, files: Iterable[str]) -> None:
    """Seal the manifest over files that are known to be right. If this fails, the next run hashes them."""
    with contextlib.suppress(OSError):
        checksum = _checksum(dest, files)
        dest.touch(paths.MANIFEST)
        now = os.lstat(paths.MANIFEST, dir_fd=dest.descriptor).st_mtime_ns
        _set_mtime(dest, paths.MANIFEST, now - now % _PERIOD + _PERIOD + checksum)


def _checksum(dest: Directory, files: Iterable[str]) -> int:
    total = 0
    for path in files:
        with contextlib.suppress(OSError, ValueError):
            total += status.st_mtime_ns if (status := dest.status(path)) else 0
    return zlib.crc32(b"%d" % total) % (_PERIOD // _STEP) * _STEP


def _stores_exact_times(workspace: Workspace) -> bool:
    """Some volumes round times, and some let only the mount's owner set them."""
    area, wanted = workspace.area, 10**18 + _STEP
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
    above, name = directory.at(path)
    os.utime(name, ns=(nanoseconds, nanoseconds), dir_fd=above, follow_symlinks=False)
