"""A destination that this run has to itself, and the hidden area that it works in."""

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
from initializer.fs.lease import Lease
from initializer.fs.mounts import mount_points
from initializer.fs.staging import GeneratedFiles
from initializer.fs.work_area import WorkArea

# MERGED: Directories of ours that cannot be removed yet, and must not stay where a server looks for models.
#
# On NFS, a deleted file keeps its directory in use until the last reader on this node has closed it. Such a
# directory waits inside one of the model's own, where servers pass over a hidden name.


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


_MAX_CLOCK_TICK = 0.02
# A server that opened a directory just before it was exchanged must not find it empty.
_SECONDS_FOR_READERS = 0.2
_MAX_NAME = 255
_PREFIX = re.compile(rf"{re.escape(paths.WORK)}(-[0-9a-f]{{8}})?\.")
_MADE = "made-"
_OLD = "old-"
_SCRATCH = "scratch"
_LEFTOVERS = "leftovers"
_DOWNLOAD = re.compile("[0-9a-f]{32}")
# Of no use to a later run. Downloads, and what the engine notes about them, are.
_TEMPORARY = (_MADE, _OLD, _SCRATCH, journal.JOURNAL, journal.NEW_MANIFEST)
# What a removal gives while a reader has one of the files open on a network volume.
_STILL_OPEN = (errno.EBUSY, errno.ENOTEMPTY)
_NO_DIRECTORY = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


class Workspace:
    """The work area is on the destination's mount, as a rename cannot cross mounts.

    It is hidden files in the destination, because servers take any directory there for a model. If the
    workspace is `live`, which means that a server is reading it, they are in a directory beside the
    destination where that is possible. Each run has its own prefix for their names, so a run that has lost
    its turn cannot write to the files of the next.

    Entering waits for other runs and undoes an interrupted update, and needs no network.
    """

    dest: Directory
    area: WorkArea
    generated_files: GeneratedFiles
    beside: bool

    def __init__(self, root: str, *, live: bool = False) -> None:
        self.root = root
        self.live = live
        self._inside = f"{root}/{paths.WORK}"
        self._outside = f"{os.path.dirname(root).rstrip('/')}/.{os.path.basename(root)}{paths.WORK}"
        self._prefix = f"{paths.WORK}-{os.urandom(4).hex()}."
        # The start of the path of any temporary file that a source needs.
        self.scratch = f"{root}/{self._prefix}{_SCRATCH}"
        # Files that are ours although no manifest names them.
        self.leftovers: set[str] = set()

    @property
    def exchanges(self) -> bool:
        """Whether a directory that changes is swapped whole. Otherwise its files are replaced one by one."""
        return self.live and self.area.can_exchange

    def __enter__(self) -> Self:
        make_directory(self.root)
        with contextlib.ExitStack() as stack:
            self._lease = stack.enter_context(Lease(self.root))
            earlier = [stack.enter_context(area) for area in self._earlier_areas()]
            self._lease.require()
            for area in earlier:
                self._recover(area)
            self.dest = stack.enter_context(Directory.open(self.root))
            self.beside = self.live and _can_work_at(self._outside, self.root)
            self.area = stack.enter_context(self._create_area())
            self.generated_files = GeneratedFiles(self.area.location(_MADE))
            for area in earlier:
                self._take_over(area)
            if self.leftovers:
                self.area.write_lines(_LEFTOVERS, sorted(self.leftovers))
            self._clear_earlier_directories()
            self._stack = stack.pop_all()
        return self

    def _earlier_areas(self) -> Iterator[WorkArea]:
        """Those of killed or failed runs. Earlier releases used a whole directory, with no prefix."""
        for location in (self._outside, self._inside, self.root):
            if location == self._outside and not _is_own_directory(location, self.root):
                continue
            try:
                with WorkArea(location) as whole:
                    found = [_PREFIX.match(name) for name in whole.names()]
            except OSError as error:
                if location == self.root or error.errno not in _NO_DIRECTORY:
                    raise
                continue
            prefixes = {match[0] for match in found if match}
            if location != self.root and not prefixes:
                prefixes.add("")
            yield from (WorkArea(location, prefix, self._lease) for prefix in sorted(prefixes))

    def _recover(self, area: WorkArea) -> None:
        covered = swap.covered(area) if area.path == self._outside else None
        with covered or Directory.open(self.root) as dest:
            if covered:
                # The server already sees the whole new model, which must not be taken away again.
                journal.complete(dest, area)
            self.leftovers |= journal.recover(dest, area)
            self.leftovers.update(filter(journal.is_path, area.read_lines(_LEFTOVERS)))
            if covered:
                swap.uncover(self.root, dest, area)

    def _create_area(self) -> WorkArea:
        if not self.beside:
            return WorkArea(self.root, self._prefix, self._lease)
        # Whoever may write to the destination may have to clear up after this run.
        mode = stat.S_IMODE(os.fstat(self.dest.descriptor).st_mode) | stat.S_IRWXU
        with Directory.open(os.path.dirname(self._outside)) as above:
            above.make(os.path.basename(self._outside), mode)
        if not _is_own_directory(self._outside, self.root):
            self.beside = False
        return WorkArea(self._outside if self.beside else self.root, self._prefix, self._lease)

    def _take_over(self, earlier: WorkArea) -> None:
        """Move what can be resumed into this run's area, unless its writer may be alive. Delete the rest."""
        with contextlib.suppress(OSError):
            earlier.remove(journal.JOURNAL)
            for name in [] if self._lease.was_taken_over else earlier.names():
                if _is_resumable(earlier, name) and not self.area.status(name):
                    earlier.rename(name, self.area, name)
        with contextlib.suppress(OSError):
            self._clear(earlier)

    def _clear_earlier_directories(self) -> None:
        names = [name for name, _ in self.dest.scan() if name.startswith(paths.WORK)]
        self._lease.require()
        for name in names:
            if not name.startswith(self._prefix):
                with contextlib.suppress(OSError):
                    self.dest.remove(name)
        if self.dest.status(paths.WORK):  # So that its journal is not read again.
            self.dest.rename(paths.WORK, self.dest, f"{paths.WORK}-{os.urandom(4).hex()}")
        if not self.beside and _is_own_directory(self._outside, self.root):
            with contextlib.suppress(OSError):
                os.rmdir(self._outside)
        remove_parked(self.dest)
        for name in park(self.dest, self._lease):
            if not self.dest.is_writable(name):
                log.warning("UID %d cannot clear %s/%s; remove it by hand", os.geteuid(), self.root, name)

    def clear_made(self) -> None:
        for name in self.area.names():
            if name.startswith(_MADE):
                self.area.remove(name)

    def keep_only(self, names: set[str]) -> None:
        """Free the space that downloads of other versions take."""
        for name in self._downloads():
            if name not in names:
                self.area.remove(name)

    def _downloads(self) -> Iterator[str]:
        return filter(_DOWNLOAD.fullmatch, self.area.names())

    def finish(self) -> None:
        """After an update: delete the old model, and then date the manifest later than all of its files."""
        # If this fails, the next run clears up, and rehashes the files that look newer than the manifest.
        with contextlib.suppress(OSError):
            if self.live and self.area.status(journal.OLD_MANIFEST):
                time.sleep(_SECONDS_FOR_READERS)
            self._clear(self.area)
            deadline, times = time.monotonic() + _MAX_CLOCK_TICK, set[int]()
            while len(times) < 2 and time.monotonic() < deadline:
                time.sleep(0.0005 * len(times))
                self.dest.touch(paths.MANIFEST)
                times.add(os.lstat(paths.MANIFEST, dir_fd=self.dest.descriptor).st_mtime_ns)

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        with self._stack:
            lost = self._loss_of_turn() if failure else None
            try:
                if failure is None or not self.area.status(journal.JOURNAL):
                    self._tidy(resumable=not lost and _can_be_resumed(failure))
            except OSError as error:
                log.warning("could not clear %s: %s", self.area.path, error.strerror)
            # Whatever else went wrong, the run that deleted this one's files is the cause.
            if lost and isinstance(failure, Exception):
                raise lost

    def _loss_of_turn(self) -> BadDestination | None:
        try:
            with contextlib.suppress(OSError):
                self._lease.require(ask=True)
        except BadDestination as error:
            return error
        return None

    def _tidy(self, *, resumable: bool) -> None:
        """Keep only files that a rerun can use."""
        area = self.area
        kept = {name for name in area.names() if _is_resumable(area, name)} if resumable else set()
        downloads = map(area.status, filter(_DOWNLOAD.fullmatch, kept))
        if not any(status and status.st_blocks for status in downloads):
            kept.clear()
        kept.add(_LEFTOVERS)  # `finish` has removed it if a manifest has taken its place.
        self._clear(area, kept)
        with contextlib.suppress(BadDestination):
            park(self.dest, self._lease)
        if self.beside:
            with contextlib.suppress(OSError):
                os.rmdir(self._outside)

    def _clear(self, area: WorkArea, kept: Collection[str] = ()) -> None:
        """The journal goes first, as undoing it without the files that it names would do harm."""
        if area.status(journal.JOURNAL):
            area.remove(journal.JOURNAL)
        # An open file lingers where it is deleted, and would keep the directory beside the destination.
        lingers = area.path != self.root and not (area.file_system.is_local or area.file_system.is_smb)
        for name in area.names():
            try:
                if lingers and name.startswith(_OLD) and not area.is_directory(name):
                    area.rename(name, self.dest, moved := f"{self._prefix}{name}")
                    self.dest.remove(moved)
                elif name not in kept:
                    area.remove(name)
            except OSError as error:
                if error.errno not in _STILL_OPEN:
                    raise


def _can_be_resumed(failure: BaseException | None) -> bool:
    if failure is None or isinstance(failure, UnsafeContent | BadLayout | Mismatch):
        return False
    return not is_out_of_space(failure)


def _is_resumable(area: WorkArea, name: str) -> bool:
    """Only plain files of our own, which the engine can open without reaching anything else."""
    if name.startswith(_TEMPORARY) or not (status := area.status(name)):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and area.is_writable(name)


def _is_own_directory(location: str, root: str) -> bool:
    """Outside the destination, anything else may be a stranger's.

    A volume may give our files another owner, as all_squash and SMB do. The mutex then has that owner too.
    """
    try:
        status = os.lstat(location)
        owners = (os.geteuid(), os.lstat(f"{root}/{paths.MUTEX}").st_uid)
    except OSError:
        return False
    is_writable = os.access(location, os.W_OK, effective_ids=True)
    return stat.S_ISDIR(status.st_mode) and status.st_uid in owners and is_writable


def _can_work_at(location: str, root: str) -> bool:
    above, name = os.path.split(location)
    if root in mount_points() or os.path.ismount(root) or len(os.fsencode(name)) > _MAX_NAME:
        return False
    if os.path.lexists(location) and not _is_own_directory(location, root):
        return False
    return os.access(above, os.W_OK, effective_ids=True)
