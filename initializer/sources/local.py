"""Files on this machine: file://, pvc:// and bare paths."""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import unquote

from initializer.core import paths
from initializer.core.errors import (
    BadConfig,
    Denied,
    InitializerError,
    NotFound,
    Transient,
    UnsafeContent,
    changed,
)
from initializer.core.log import log
from initializer.core.paths import is_archive
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.fs.pagecache import release
from initializer.sources.base import Body, Context, Source
from initializer.sources.objectstore import nearest_names

if TYPE_CHECKING:
    from initializer.sources.store import Store

# Where NetApp, btrfs, CephFS and ZFS show past states of a volume.
SNAPSHOT_DIRECTORIES = (".snapshot", ".snapshots", ".snap", ".zfs")


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    path = uri
    if uri.startswith("pvc:/"):
        # The controller mounts the claim itself, so its name is not part of the path.
        path = os.path.join(context.settings.pvc_mount, uri[4:].lstrip("/").partition("/")[2].lstrip("/"))
        if not _is_inside(os.path.abspath(path), os.path.abspath(context.settings.pvc_mount)):
            raise BadConfig(f"{url} leads out of the claim", "write the path without `..`.")
    elif uri.startswith("file:/"):
        path = re.sub(r"^file:(//(localhost(?=/))?)?", "", uri)
        path = path if os.path.lexists(path) else unquote(path)
    claim_uri = str(url).rstrip("/") if uri.startswith("pvc:/") else None
    return LocalSource(context, "/" + os.path.abspath(path).lstrip("/"), claim_uri)


class LocalSource(Source):
    """A file or a directory on this machine. A file's version is its size and its two timestamps."""

    origin = "file://"

    def __init__(self, context: Context, path: str, claim_uri: str | None = None) -> None:
        self.uri = f"file://{path}"
        self._claim_uri = claim_uri
        self._context = context
        self.local_path = self._path = path
        self._settings = settings = context.settings
        self._retry = context.retry
        is_on_claim = _is_inside(path, os.path.abspath(settings.pvc_mount))
        # Only a volume that the server mounts too can be linked to. rclone always copied.
        self._linked = is_on_claim and context.profile.links_claim
        self._in_place = context.in_place
        real, claim = os.path.realpath(path), os.path.realpath(settings.pvc_mount)
        self._claim = claim if is_on_claim or _is_inside(real, claim) else None
        for destination in context.destinations:
            if _is_inside(real, destination) or _is_inside(destination, real):
                raise BadConfig(
                    f"the source {path} and the destination {destination} overlap",
                    "give a destination outside the source.",
                )

    def snapshot(self) -> Snapshot:
        try:
            found = self._list()
        except OSError as error:
            raise self._unreadable(error) from None
        first = found.entries[0]
        # Even on a claim whose files are linked to, a sole archive is read here, to be unpacked.
        if len(found.entries) == 1 and is_archive(first.path) and self._leaves_claim(first.key):
            raise _outside_claim(first.key)
        self._wait_out_coarse_timestamps(found)
        return found

    def _list(self) -> Snapshot:
        if self._claim and self._is_forbidden(self._path, None):
            raise _outside_claim(self._path)
        entries: list[Entry] = []
        directories: list[str] = []
        status = os.stat(self._path)
        if stat.S_ISREG(status.st_mode):
            return Snapshot((self._entry(os.path.basename(self._path), self._path, status),), single=True)
        for entry in self._walk(directories, status):
            entries.append(entry)
            if len(entries) > self._settings.max_files:
                raise paths.too_many_files(self.uri, self._settings.max_files)
        if not entries:
            raise NotFound(
                f"nothing matches {self.uri}: the directory holds no files", "check the path and its mount."
            )
        return Snapshot(tuple(entries), directories=tuple(directories))

    def _wait_out_coarse_timestamps(self, found: Snapshot) -> None:
        """Wait until the newest file's second has passed, on a volume whose timestamps are whole seconds.

        An overwrite within that second would leave the version unchanged.
        """
        ctimes = (int((entry.version or "").rpartition("-")[2]) for entry in found.entries)
        now = time.time()
        whole = (ctime // 10**9 for ctime in ctimes if ctime % 10**9 == 0)
        self._retry.pause(max((second for second in whole if second <= now), default=0) + 1 - now)

    def _leaves_claim(self, location: str) -> bool:
        return self._claim is not None and not _is_inside(os.path.realpath(location), self._claim)

    def _is_forbidden(self, link: str, device: int | None) -> bool:
        """Whether following a link could hand this container's own files to the model server.

        `device` is the source's. A file that is linked to, and not copied, is looked up in the server's
        own container, so it may be on another volume.
        """
        if not self._claim:
            return _is_secret(link) and os.stat(link).st_dev != device
        return self._leaves_claim(link) and (not self._linked or _is_secret(link))

    def _walk(self, directories: list[str], top: os.stat_result) -> Iterator[Entry]:
        """Yield each file, and append each directory to `directories`.

        Links are followed, as Hugging Face caches and ConfigMap volumes hold nothing else.
        """
        # The directories that are being read, outermost first, each with the paths still to visit.
        ancestors = {(top.st_dev, top.st_ino): self._children("")}
        while ancestors:
            if (path := next(next(reversed(ancestors.values())), None)) is None:
                ancestors.popitem()
                continue
            location = os.path.join(self._path, paths.clean_path(path, self._settings.max_depth))
            status = os.lstat(location)
            if stat.S_ISLNK(status.st_mode):
                if self._is_forbidden(location, top.st_dev):
                    log.warning(
                        "leaving out %s, which is a link that leads off the source's volume", location
                    )
                    continue
                status = os.stat(location)
            if stat.S_ISREG(status.st_mode):
                yield self._entry(path, location, status)
            elif not stat.S_ISDIR(status.st_mode) or (status.st_dev, status.st_ino) in ancestors:
                log.warning(
                    "leaving out %s, which is a special file or a link to a directory above it", location
                )
            elif os.path.basename(path) not in SNAPSHOT_DIRECTORIES:
                directories.append(path)
                ancestors[status.st_dev, status.st_ino] = self._children(path)
                if len(directories) > self._settings.max_files:
                    raise paths.too_many_files(self.uri, self._settings.max_files)

    def _children(self, directory: str) -> Iterator[str]:
        names = sorted(os.listdir(os.path.join(self._path, directory)))
        # The kubelet keeps a projected volume's real files in "..data" and "..<date>".
        projected = "..data" in names
        found = (paths.join(directory, name) for name in names if not (projected and name.startswith("..")))
        return (path for path in found if not paths.is_reserved(path))

    def _entry(self, path: str, location: str, status: os.stat_result) -> Entry:
        return Entry(
            path,
            location,
            status.st_size,
            version_of(status),
            executable=bool(status.st_mode & stat.S_IXUSR),
            link_to=self._link_to(location),
        )

    def _link_to(self, location: str) -> str | None:
        return location if self._linked or self._in_place else None

    @property
    def directory_key(self) -> str:
        return self._path

    def read_key(self, key: str, max_bytes: int) -> bytes | None:
        try:
            if not os.path.isfile(key):
                os.lstat(key)  # Raises if a permission hides it.
                return None
            self._refuse_link_out(key)
            with open(key, "rb") as file:
                return file.read(min(max_bytes, os.fstat(file.fileno()).st_size) + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._unreadable(error) from None

    def entry_at(self, key: str, size: int) -> Entry:
        try:
            self._refuse_link_out(key)
        except OSError as error:
            raise self._unreadable(error) from None
        return Entry("", key, size, None, link_to=self._link_to(key))

    def store(self) -> "Store":
        from initializer.sources.local_store import DirectoryStore

        return DirectoryStore(self, self._context, self._claim_uri or self.uri)

    def _refuse_link_out(self, location: str) -> None:
        """Raise for a file that a listing would leave out."""
        device = os.stat(self._path).st_dev if os.path.exists(self._path) else None
        if self._is_forbidden(location, device):
            raise _outside_claim(location)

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
        return NotFound(
            f"nothing matches {location}{_nearest_paths(location)}", "check the path and its mount."
        )

    def written_at(self, entry: Entry) -> float | None:
        """Use the modification time, as the change time also moves when the kubelet applies an fsGroup."""
        _size, _, times = (entry.version or "").partition("-")
        return int(times.rpartition("-")[0]) / 1e9 if times else None

    def now(self) -> float | None:
        return time.time()

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        try:
            body = _FileBody(entry, start, end)
        except (FileNotFoundError, NotADirectoryError):
            raise changed(entry.key) from None
        except OSError as error:
            raise self._unreadable(error) from None
        # A link may have been changed since it was listed.
        if self._claim and self._is_forbidden(body.proc_path, None):
            body.close()
            raise changed(entry.key)
        return body


class _FileBody:
    """A `Body` that reads a range of a local file, and raises SourceChanged if the file changed meanwhile."""

    checksum: Checksum | None = None
    version_id: str | None = None

    def __init__(self, entry: Entry, start: int, end: int | None) -> None:
        self._entry = entry
        self._start = start
        self._end = (entry.size or 0) if end is None else end
        self._descriptor = os.open(entry.key, os.O_RDONLY | os.O_NONBLOCK)
        # A link to the open file itself, wherever its path leads by now.
        self.proc_path = f"/proc/self/fd/{self._descriptor}"

    def chunks(self, size: int) -> Iterator[memoryview]:
        buffer, offset = memoryview(bytearray(size)), self._start
        try:
            while count := os.preadv(self._descriptor, [buffer[: self._end - offset]], offset):
                # The server will read a linked file next, so its pages are left in the cache.
                if not self._entry.link_to:
                    release(self._descriptor, offset, count)
                offset += count
                yield buffer[:count]
            # Checked after the last read, as the file may have been written to meanwhile.
            status = os.fstat(self._descriptor)
            if status.st_size != self._entry.size or self._entry.version not in (None, version_of(status)):
                raise changed(self._entry.key)
        except OSError as error:
            raise Transient(f"cannot read {self._entry.key}: {error.strerror}") from None

    def close(self) -> None:
        os.close(self._descriptor)


def _is_secret(location: str) -> bool:
    """Whether a file is on a read-only tmpfs, which is how Kubernetes mounts Secrets and tokens."""
    try:
        if not os.statvfs(location).f_flag & os.ST_RDONLY:
            return False
        device = os.stat(location).st_dev
        with open("/proc/self/mountinfo", errors="surrogateescape") as table:
            number = f"{os.major(device)}:{os.minor(device)}"
            return any(line.split(" ")[2] == number and " - tmpfs " in line for line in table)
    except OSError:
        return False


def _outside_claim(location: str) -> UnsafeContent:
    return UnsafeContent(
        f"{location} is a link that leads out of the claim", "put the files themselves on the claim."
    )


def version_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _is_inside(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


def _nearest_paths(location: str) -> str:
    for directory in paths.parents(location):
        try:
            if names := os.listdir(directory):
                return "; the nearest are " + ", ".join(
                    nearest_names(location, (f"{directory}/{n}" for n in names[:1000]))
                )
        except OSError:
            continue
    return ""
