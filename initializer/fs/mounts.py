"""Reads the kernel's mount table: each volume's file system, and which destinations share a mount.

Locks, renames and open files behave differently on local disks, NFS, SMB and FUSE.
"""

import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from initializer.core import paths
from initializer.core.errors import BadConfig

_LOCAL = frozenset(
    {"bcachefs", "btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "ntfs3", "vfat", "xfs", "zfs"}
    | {"overlay", "ramfs", "rootfs", "tmpfs"}
)
_NFS = ("nfs", "nfs4")
_SMB = ("cifs", "smb3")
# For a kernel that does not list the option.
_CLOSETIMEO_SECONDS = 5.0


class FileSystem(NamedTuple):
    """A mounted file system's type and options."""

    # The type in the mount table. Empty if the table does not list the device, as for a Btrfs subvolume.
    name: str = ""
    options: frozenset[str] = frozenset()

    @property
    def is_local(self) -> bool:
        """Whether no other node can be using this file system."""
        return not self.name or self.name in _LOCAL

    @property
    def is_smb(self) -> bool:
        return self.name in _SMB

    @property
    def handle_cache_seconds(self) -> float:
        """For how long an SMB client keeps a closed file open on the server, in case it is opened again."""
        values = (option.partition("=") for option in self.options)
        return next((float(value) for name, _, value in values if name == "closetimeo"), _CLOSETIMEO_SECONDS)

    @property
    def is_fuse(self) -> bool:
        return self.name.partition(".")[0] == "fuse"

    @property
    def lock_service(self) -> str | None:
        """The protocol, if flock is known to reach the file server. None if it may stay on this node."""
        if self.name in _NFS and self.options & {"local_lock=none", "local_lock=posix"}:
            return "nfs"
        if self.is_smb and "nobrl" not in self.options and _kernel_version() >= (5, 5):
            return "smb"
        if self.name == "ceph" or (self.name == "lustre" and "flock" in self.options):
            return self.name
        return None


def file_system_of(target: int | str) -> FileSystem:
    """Return the file system that a descriptor or a path is on."""
    return _on_device(os.stat(target).st_dev)


@functools.cache
def _on_device(device: int) -> FileSystem:
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in mount_table():
        mount, _, source = line.partition(" - ")
        if mount.split(" ")[2] == number:
            name, *_, options = source.split(" ")
            return FileSystem(name, frozenset(options.split(",")))
    return FileSystem()


def mount_table() -> list[str]:
    """Return the lines of /proc/self/mountinfo, or none where there is no /proc."""
    try:
        with open("/proc/self/mountinfo", errors="surrogateescape", newline="\n") as table:
            return [line.rstrip("\n") for line in table]
    except (FileNotFoundError, PermissionError):
        return []


def _kernel_version() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.split(".")[:2] if part.isdecimal())


def mount_points() -> set[str]:
    """Return every mount point. `os.path.ismount` misses bind mounts, which renames cannot cross either."""
    return {
        re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), line.split(" ")[4]) for line in mount_table()
    }


class Pair(NamedTuple):
    """One SRC DEST mapping, placed within its target."""

    # Its index among the run's mappings.
    position: int
    uri: str
    # Its DEST relative to the target. "" is the target itself.
    directory: str


def group_by_target(pairs: Sequence[tuple[str, str]]) -> dict[str, list[Pair]]:
    """Group SRC DEST mappings by target: a DEST together with the destinations inside it on the same mount.

    Each target is published as one model. They are sorted, so that runs take their mutexes in one order and
    cannot deadlock.
    """
    if not all(dest.strip() for _, dest in pairs):
        raise BadConfig("a destination is empty", "give a directory, such as /mnt/models.")
    resolved = [(uri, os.path.realpath(dest.strip())) for uri, dest in pairs]
    destinations = {dest for _, dest in resolved}
    if "/" in destinations:
        raise BadConfig("the destination is /", "give a directory, such as /mnt/models.")
    mounts = mount_points() if len(destinations) > 1 else set()
    targets: dict[str, list[Pair]] = {}
    for position, (uri, dest) in enumerate(resolved):
        target = dest
        for directory in (dest, *paths.parents(dest)):
            target = directory if directory in destinations else target
            if directory in mounts:
                break
        if paths.is_reserved(inside := dest[len(target) + 1 :]):
            raise BadConfig(f"{dest} has a name that is reserved", "choose another destination.")
        targets.setdefault(target, []).append(Pair(position, uri, inside))
    return dict(sorted(targets.items()))
