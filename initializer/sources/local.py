"""Files on this machine: file://, pvc:// and bare paths."""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from urllib.parse import unquote

from initializer.core import paths
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient, changed
from initializer.core.log import log
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.base import Body, Context, Source
from initializer.sources.objectstore import nearest_names
from initializer.volume.pages import release

# Where NetApp, btrfs, CephFS and ZFS show past states of a volume.
_SNAPSHOT_FOLDERS = (".snapshot", ".snapshots", ".snap", ".zfs")


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    path = uri
    if uri.startswith("pvc:/"):
        # The controller mounts the claim itself, so its name is not part of the path.
        path = os.path.join(context.settings.pvc_mount, uri[4:].lstrip("/").partition("/")[2].lstrip("/"))
    elif uri.startswith("file:/"):
        path = re.sub(r"^file:(//(localhost(?=/))?)?", "", uri)
        path = path if os.path.lexists(path) else unquote(path)
    return LocalSource(context, "/" + os.path.abspath(path).lstrip("/"))


class LocalSource(Source):
    origin = "file://"

    def __init__(self, context: Context, path: str) -> None:
        self.uri = f"file://{path}"
        self._path = path
        self._settings = settings = context.settings
        # Only a volume that the server mounts too can be linked to. rclone always copied.
        self._linked = _is_inside(path, os.path.abspath(settings.pvc_mount)) and context.profile.links_claim
        real = os.path.realpath(path)
        for destination in context.destinations:
            if _is_inside(real, destination) or _is_inside(destination, real):
                raise BadConfig(
                    f"the source {path} and the destination {destination} overlap",
                    "give a destination outside the source.",
                )

    def snapshot(self) -> Snapshot:
        entries: list[Entry] = []
        folders: list[str] = []
        try:
            status = os.stat(self._path)
            if stat.S_ISREG(status.st_mode):
                return Snapshot((self._entry(os.path.basename(self._path), self._path, status),), single=True)
            for entry in self._walk(folders, status):
                entries.append(entry)
                if len(entries) > self._settings.max_files:
                    raise paths.too_many_files(self.uri, self._settings.max_files)
        except OSError as error:
            raise self._unreadable(error) from None
        if not entries:
            raise NotFound(
                f"nothing matches {self.uri}: the folder holds no files", "check the path and its mount."
            )
        return Snapshot(tuple(entries), folders=tuple(folders))

    def _walk(self, folders: list[str], top: os.stat_result) -> Iterator[Entry]:
        """Follow links, as Hugging Face caches and ConfigMap volumes hold nothing else."""
        # The directories that are being read, outermost first, each with the paths still to visit.
        above = {(top.st_dev, top.st_ino): self._children("")}
        while above:
            if (path := next(next(reversed(above.values())), None)) is None:
                above.popitem()
                continue
            location = os.path.join(self._path, paths.clean_path(path, self._settings.max_depth))
            status = os.stat(location)
            if stat.S_ISREG(status.st_mode):
                yield self._entry(path, location, status)
            elif not stat.S_ISDIR(status.st_mode) or (status.st_dev, status.st_ino) in above:
                log.warning(
                    "leaving out %s, which is a special file or a link to a folder above it", location
                )
            elif os.path.basename(path) not in _SNAPSHOT_FOLDERS:
                folders.append(path)
                above[status.st_dev, status.st_ino] = self._children(path)
                if len(folders) > self._settings.max_files:
                    raise paths.too_many_files(self.uri, self._settings.max_files)

    def _children(self, folder: str) -> Iterator[str]:
        names = sorted(os.listdir(os.path.join(self._path, folder)))
        # The kubelet keeps a projected volume's real files in "..data" and "..<date>".
        projected = "..data" in names
        found = (paths.join(folder, name) for name in names if not (projected and name.startswith("..")))
        return (path for path in found if not paths.is_reserved(path))

    def _entry(self, path: str, location: str, status: os.stat_result) -> Entry:
        return Entry(
            path,
            location,
            status.st_size,
            _version(status),
            executable=bool(status.st_mode & stat.S_IXUSR),
            link_to=location if self._linked else None,
        )

    def _unreadable(self, error: OSError) -> InitializerError:
        location = error.filename or self._path
        if isinstance(error, PermissionError):
            return Denied(
                f"cannot read {location}", f"make it readable by UID {os.getuid()}, with fsGroup if need be."
            )
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            return Transient(f"cannot read {location}: {error.strerror}", "check the volume that holds it.")
        if os.path.islink(location):
            return NotFound(f"{location} is a link to nothing", "restore or mount what it points to.")
        return NotFound(f"nothing matches {location}{_neighbours(location)}", "check the path and its mount.")

    def written_at(self, entry: Entry) -> float | None:
        """The modification time. The change time also moves when the kubelet applies an fsGroup."""
        _size, _, times = (entry.version or "").partition("-")
        return int(times.rpartition("-")[0]) / 1e9

    def now(self) -> float | None:
        return time.time()

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        try:
            return _FileBody(entry, start, end)
        except (FileNotFoundError, NotADirectoryError):
            raise changed(entry.key) from None
        except OSError as error:
            raise self._unreadable(error) from None


class _FileBody:
    checksum: Checksum | None = None
    version_id: str | None = None

    def __init__(self, entry: Entry, start: int, end: int | None) -> None:
        self._entry = entry
        self._offset = start
        self._end = (entry.size or 0) if end is None else end
        self._descriptor = os.open(entry.key, os.O_RDONLY | os.O_NONBLOCK)

    def readinto(self, buffer: memoryview, /) -> int:
        try:
            count = os.preadv(self._descriptor, [buffer[: self._end - self._offset]], self._offset)
            # Checked after the read, as a writer may be at work in the file.
            if not count and _version(os.fstat(self._descriptor)) != self._entry.version:
                raise changed(self._entry.key)
        except OSError as error:
            raise Transient(f"cannot read {self._entry.key}: {error.strerror}") from None
        # The server will read a linked file next, so its pages are left for it.
        if count and not self._entry.link_to:
            release(self._descriptor, self._offset, count)
        self._offset += count
        return count

    def close(self) -> None:
        os.close(self._descriptor)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _neighbours(location: str) -> str:
    for folder in paths.parents(location):
        try:
            if names := os.listdir(folder):
                return "; the nearest are " + ", ".join(
                    nearest_names(location, (f"{folder}/{n}" for n in names[:1000]))
                )
        except OSError:
            continue
    return ""
