"""Opens DEST for one run: takes its lease, recovers from earlier runs, and creates the work area."""

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from typing import Self

from initializer.core import paths
from initializer.core.errors import BadDestination, BadLayout, Mismatch, UnsafeContent
from initializer.core.log import log
from initializer.fs import journal, swap
from initializer.fs.directory import REMOVED, Directory
from initializer.fs.files import is_out_of_space, make_directory
from initializer.fs.mounts import mount_points
from initializer.fs.mutex import Lease
from initializer.fs.staging import GeneratedFiles, WorkArea

# The longest that `finish` waits for the volume's clock to advance.
_MAX_CLOCK_TICK_SECONDS = 0.02
# A server that opened a directory just before it was exchanged must not find it empty.
_READER_GRACE_SECONDS = 0.2
_MAX_NAME_BYTES = 255
_PREFIX = re.compile(rf"{re.escape(paths.WORK)}(-[0-9a-f]{{8}})?\.")
# Names in the work area. They are a stored format, as the next release may have to clean them up.
_GENERATED = "made-"
_OLD = "old-"
_SCRATCH = "scratch"
_LEFTOVERS = "leftovers"
_DOWNLOAD = re.compile("[0-9a-f]{32}")
# Names that a later run cannot use. It can resume from the others: downloads and the resume log.
_TEMPORARY = (_GENERATED, _OLD, _SCRATCH, journal.JOURNAL, journal.NEW_MANIFEST)
# The errors of a removal on a network volume while a reader has one of the files open.
_STILL_OPEN = (errno.EBUSY, errno.ENOTEMPTY)
_NO_DIRECTORY = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


class Workspace:
    """A context manager for exclusive use of one DEST, with a work area on the same mount.

    Entering waits for other runs and undoes an interrupted update, which needs no network. Leaving deletes
    all that a rerun could not use.

    A rename cannot cross mounts, so the work area is normally hidden files in DEST. If the workspace is
    `live`, which means that a server is reading DEST, they are in a directory beside DEST where possible.
    Each run has its own prefix for their names, so a run that has lost its lease cannot write to the next
    one's files.
    """

    dest: Directory
    area: WorkArea
    generated_files: GeneratedFiles
    # Whether the work area is in a directory beside DEST.
    works_outside: bool

    def __init__(self, path: str, *, live: bool = False) -> None:
        self.path = path
        self.live = live
        self._inside = f"{path}/{paths.WORK}"
        self._outside = f"{os.path.dirname(path).rstrip('/')}/.{os.path.basename(path)}{paths.WORK}"
        self._prefix = f"{paths.WORK}-{os.urandom(4).hex()}."
        # The start of the path of any temporary file that a source needs.
        self.scratch = f"{path}/{self._prefix}{_SCRATCH}"
        # Files that are ours although no manifest names them.
        self.leftovers: set[str] = set()

    @property
    def exchanges_directories(self) -> bool:
        """Whether a changed directory is swapped whole. Otherwise its files are replaced one by one."""
        return self.live and self.area.can_exchange

    def __enter__(self) -> Self:
        make_directory(self.path)
        with contextlib.ExitStack() as stack:
            self._lease = stack.enter_context(Lease(self.path))
            earlier = [stack.enter_context(area) for area in self._earlier_areas()]
            self._lease.require()
            for area in earlier:
                self._recover(area)
            self.dest = stack.enter_context(Directory.open(self.path))
            self.works_outside = self.live and _can_work_at(self._outside, self.path)
            self.area = stack.enter_context(self._create_area())
            self.generated_files = GeneratedFiles(self.area.location(_GENERATED))
            for area in earlier:
                self._inherit_from(area)
            if self.leftovers:
                self.area.write_lines(_LEFTOVERS, sorted(self.leftovers))
            self._clear_earlier_directories()
            self._stack = stack.pop_all()
        return self

    def _earlier_areas(self) -> Iterator[WorkArea]:
        """Yield the work areas of killed or failed runs. Earlier releases' areas have no prefix."""
        for location in (self._outside, self._inside, self.path):
            if location == self._outside and not _is_own_directory(location, self.path):
                continue
            try:
                with WorkArea(location) as whole:
                    found = [_PREFIX.match(name) for name in whole.names()]
            except OSError as error:
                if location == self.path or error.errno not in _NO_DIRECTORY:
                    raise
                continue
            prefixes = {match[0] for match in found if match}
            if location != self.path and not prefixes:
                prefixes.add("")
            yield from (WorkArea(location, prefix, self._lease) for prefix in sorted(prefixes))

    def _recover(self, area: WorkArea) -> None:
        swapped_out = swap.find_swapped_out(area) if area.path == self._outside else None
        with swapped_out or Directory.open(self.path) as dest:
            if swapped_out:
                # The server already sees the whole new model, which must not be taken away again.
                journal.complete(dest, area)
            self.leftovers |= journal.recover(dest, area)
            self.leftovers.update(filter(journal.is_safe_path, area.read_lines(_LEFTOVERS)))
            if swapped_out:
                swap.swap_back(self.path, dest, area)

    def _create_area(self) -> WorkArea:
        if not self.works_outside:
            return WorkArea(self.path, self._prefix, self._lease)
        # Copy DEST's mode, as any UID that can write to DEST may have to clean up after this run.
        mode = stat.S_IMODE(os.fstat(self.dest.descriptor).st_mode) | stat.S_IRWXU
        with Directory.open(os.path.dirname(self._outside)) as parent:
            parent.make(os.path.basename(self._outside), mode)
        if not _is_own_directory(self._outside, self.path):
            self.works_outside = False
        return WorkArea(self._outside if self.works_outside else self.path, self._prefix, self._lease)

    def _inherit_from(self, earlier: WorkArea) -> None:
        """Move resumable files into this run's area, unless their writer may be alive. Delete the rest."""
        with contextlib.suppress(OSError):
            earlier.remove(journal.JOURNAL)
            for name in [] if self._lease.was_taken_over else earlier.names():
                if _is_resumable(earlier, name) and not self.area.status(name):
                    earlier.rename(name, self.area, name)
        with contextlib.suppress(OSError):
            self._clear(earlier)

    def _clear_earlier_directories(self) -> None:
        """Remove what remains of earlier work areas, or at least move it out of a server's way."""
        names = [name for name, _ in self.dest.scan() if name.startswith(paths.WORK)]
        self._lease.require()
        for name in names:
            if not name.startswith(self._prefix):
                with contextlib.suppress(OSError):
                    self.dest.remove(name)
        if self.dest.status(paths.WORK):  # So that its journal is not read again.
            self.dest.rename(paths.WORK, self.dest, f"{paths.WORK}-{os.urandom(4).hex()}")
        if not self.works_outside and _is_own_directory(self._outside, self.path):
            with contextlib.suppress(OSError):
                os.rmdir(self._outside)
        _remove_parked(self.dest)
        for name in _park_directories(self.dest, self._lease):
            if not self.dest.is_writable(name):
                log.warning("UID %d cannot clear %s/%s; remove it by hand", os.geteuid(), self.path, name)

    def clear_generated(self) -> None:
        """Delete every file that was unpacked, decrypted or generated so far."""
        for name in self.area.names():
            if name.startswith(_GENERATED):
                self.area.remove(name)

    def keep_only(self, names: set[str]) -> None:
        """Delete every download but `names`, to free the space that other versions take."""
        for name in self._downloads():
            if name not in names:
                self.area.remove(name)

    def _downloads(self) -> Iterator[str]:
        return filter(_DOWNLOAD.fullmatch, self.area.names())

    def finish(self) -> None:
        """After an update, delete the old model, and then give the manifest a later date than its files."""
        # If this fails, the next run cleans up, and rehashes the files that look newer than the manifest.
        with contextlib.suppress(OSError):
            if self.live and self.area.status(journal.OLD_MANIFEST):
                time.sleep(_READER_GRACE_SECONDS)
            self._clear(self.area)
            deadline, times = time.monotonic() + _MAX_CLOCK_TICK_SECONDS, set[int]()
            while len(times) < 2 and time.monotonic() < deadline:
                time.sleep(0.0005 * len(times))
                self.dest.touch(paths.MANIFEST)
                times.add(os.lstat(paths.MANIFEST, dir_fd=self.dest.descriptor).st_mtime_ns)

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        with self._stack:
            lost = self._lease_error() if failure else None
            try:
                if failure is None or not self.area.status(journal.JOURNAL):
                    self._clean_up(resumable=not lost and _can_be_resumed(failure))
            except OSError as error:
                log.warning("could not clear %s: %s", self.area.path, error.strerror)
            # The run that took the lease deleted this one's files, which explains any other error.
            if lost and isinstance(failure, Exception):
                raise lost

    def _lease_error(self) -> BadDestination | None:
        """Return the error for a lost lease, or None if this run still has it."""
        try:
            with contextlib.suppress(OSError):
                self._lease.require(confirm=True)
        except BadDestination as error:
            return error
        return None

    def _clean_up(self, *, resumable: bool) -> None:
        """Delete the work area, except for the files that a rerun can use."""
        area = self.area
        kept = {name for name in area.names() if _is_resumable(area, name)} if resumable else set()
        downloads = map(area.status, filter(_DOWNLOAD.fullmatch, kept))
        if not any(status and status.st_blocks for status in downloads):
            kept.clear()
        kept.add(_LEFTOVERS)  # `finish` has removed it if a manifest has taken its place.
        self._clear(area, kept)
        with contextlib.suppress(BadDestination):
            _park_directories(self.dest, self._lease)
        if self.works_outside:
            with contextlib.suppress(OSError):
                os.rmdir(self._outside)

    def _clear(self, area: WorkArea, kept: Collection[str] = ()) -> None:
        """Delete all but `kept`. The journal goes first, as undoing it without its files would do harm."""
        if area.status(journal.JOURNAL):
            area.remove(journal.JOURNAL)
        # A deleted file that is open stays in its directory. Delete it in DEST, so that the directory beside
        # DEST can still be removed.
        keeps_open_files = area.path != self.path and not (
            area.file_system.is_local or area.file_system.is_smb
        )
        for name in area.names():
            try:
                if keeps_open_files and name.startswith(_OLD) and not area.is_directory(name):
                    area.rename(name, self.dest, moved := f"{self._prefix}{name}")
                    self.dest.remove(moved)
                elif name not in kept:
                    area.remove(name)
            except OSError as error:
                if error.errno not in _STILL_OPEN:
                    raise


def _can_be_resumed(failure: BaseException | None) -> bool:
    """Whether downloads are worth keeping: not after success, a rejected model or a full volume."""
    if failure is None or isinstance(failure, UnsafeContent | BadLayout | Mismatch):
        return False
    return not is_out_of_space(failure)


def _is_resumable(area: WorkArea, name: str) -> bool:
    """Whether `name` is a writable regular file with no other link, so that writing to it is safe."""
    if name.startswith(_TEMPORARY) or not (status := area.status(name)):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and area.is_writable(name)


def _is_own_directory(location: str, dest_path: str) -> bool:
    """Whether a directory outside DEST is ours to use, and not another user's.

    A volume may give our files another owner, as all_squash and SMB do. The mutex then has that owner too.
    """
    try:
        status = os.lstat(location)
        owners = (os.geteuid(), os.lstat(f"{dest_path}/{paths.MUTEX}").st_uid)
    except OSError:
        return False
    is_writable = os.access(location, os.W_OK, effective_ids=True)
    return stat.S_ISDIR(status.st_mode) and status.st_uid in owners and is_writable


def _can_work_at(location: str, dest_path: str) -> bool:
    """Whether the work area can be at `location`, beside DEST: on the same mount, and writable."""
    parent, name = os.path.split(location)
    if dest_path in mount_points() or os.path.ismount(dest_path) or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        return False
    if os.path.lexists(location) and not _is_own_directory(location, dest_path):
        return False
    return os.access(parent, os.W_OK, effective_ids=True)


def _remove_parked(dest: Directory) -> None:
    """Remove the directories that earlier runs parked, if their files have been closed since."""
    for top in () if dest.file_system.is_local else _top_directories(dest):
        with contextlib.suppress(OSError):
            if dest.status(f"{top}/{REMOVED}"):
                dest.remove(f"{top}/{REMOVED}")


def _park_directories(dest: Directory, lease: Lease) -> list[str]:
    """Move what is left of any work area's directories out of the top of DEST. Return those that stay.

    On NFS, a deleted file keeps its directory in use until the last reader on this node closes it. A server
    would take that directory for a model, so it is parked under a hidden name inside one of the model's
    directories. If the model has none, its server does not read directories as models.
    """
    names = [name for name, is_directory in dest.scan() if is_directory and name.startswith(paths.WORK)]
    if not names or dest.file_system.is_local:
        return names
    lease.require()
    tops = _top_directories(dest)
    return [name for name in names if not any(_park_in(dest, name, top) for top in tops)]


def _park_in(dest: Directory, name: str, top: str) -> bool:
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
