"""Directories of ours that cannot be removed yet, and must not stay where a server looks for models.

On NFS, a deleted file keeps its directory in use until the last reader on this node has closed it. Such a
directory waits inside one of the model's own, where servers pass over a hidden name.
"""

import contextlib
import os

from initializer.core import paths
from initializer.fs.directory import REMOVED, Directory
from initializer.fs.lease import Lease


def remove_parked(dest: Directory) -> None:
    """Remove what earlier runs have parked, if its readers have gone."""
    for top in () if dest.file_system.is_local else _top_directories(dest):
        with contextlib.suppress(OSError):
            if dest.status(f"{top}/{REMOVED}"):
                dest.remove(f"{top}/{REMOVED}")


def park(dest: Directory, lease: Lease) -> list[str]:
    """Move the directories that are left of any work area away from the top, and return those that stay.

    If the model has no directory to take them, its server is not one that reads directories as models.
    """
    names = [name for name, is_directory in dest.scan() if is_directory and name.startswith(paths.WORK)]
    if not names or dest.file_system.is_local:
        return names
    lease.require()
    tops = _top_directories(dest)
    return [name for name in names if not any(_move(dest, name, top) for top in tops)]


def _move(dest: Directory, name: str, top: str) -> bool:
    try:
        dest.make(f"{top}/{REMOVED}")
        dest.rename(name, dest, f"{top}/{REMOVED}/{os.urandom(4).hex()}")
    except OSError:
        with contextlib.suppress(OSError):
            dest.remove_empty(f"{top}/{REMOVED}")
        return False
    return True


def _top_directories(dest: Directory) -> list[str]:
    return sorted(name for name, is_directory in dest.scan() if is_directory and not paths.is_reserved(name))
