"""A destination that this run has to itself, and the hidden area that it works in."""

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import Self

from initializer.core import paths
from initializer.core.errors import BadLayout, Mismatch, UnsafeContent
from initializer.core.log import log
from initializer.volume import journal, stand_in
from initializer.volume.files import is_out_of_space, make_folder
from initializer.volume.folder import Folder
from initializer.volume.mounts import mount_points
from initializer.volume.mutex import Mutex
from initializer.volume.staged import MadeFiles
from initializer.volume.work_area import WorkArea

_SECONDS_BETWEEN_TRIES = 0.05
_LONGEST_CLOCK_TICK = 0.02
# A server that opened a folder just before it was exchanged must not find it empty.
_SECONDS_FOR_READERS = 0.2
_LONGEST_NAME = 255
_PREFIX = f"{paths.WORK}."
_MADE = "made-"
_LEFTOVERS = "leftovers"
_DOWNLOAD = re.compile("[0-9a-f]{32}")
# Of no use to a later run. Downloads, and what the engine notes about them, are.
_TEMPORARY = (_MADE, "old-", journal.JOURNAL, journal.NEW_MANIFEST)


class Workspace:
    """The work area is on the destination's mount, as a rename cannot cross mounts.

    It is a folder inside the destination unless the workspace is `live`, which means that a server is
    reading it. Then it is a folder beside the destination or, failing that, hidden files in it.
    """

    dest: Folder
    area: WorkArea
    made_files: MadeFiles

    def __init__(self, root: str, *, live: bool = False) -> None:
        self.root = root
        self.live = live
        self._inside = f"{root}/{paths.WORK}"
        self._outside = f"{os.path.dirname(root).rstrip('/')}/.{os.path.basename(root)}{paths.WORK}"
        self.beside = live and _can_work_at(self._outside, root)
        # The work area's folder, or the destination if the area is hidden files in it.
        self._location = self._outside if self.beside else root if live else self._inside
        # A folder for sources, which they make if they need it.
        self.scratch = f"{self._location}/{_PREFIX * (self._location == root)}scratch"
        # Files that are ours although no manifest names them.
        self.leftovers: set[str] = set()

    def __enter__(self) -> Self:
        make_folder(self.root)
        with contextlib.ExitStack() as stack:
            self._take_turn(stack)
            self._recover()
            self.dest = stack.enter_context(Folder.open(self.root))
            self.area = stack.enter_context(self._create_area())
            self.made_files = MadeFiles(self.area.location(_MADE))
            if self.leftovers:
                self.area.write_lines(_LEFTOVERS, sorted(self.leftovers))
            self._stack = stack.pop_all()
        return self

    def _take_turn(self, stack: contextlib.ExitStack) -> None:
        mutex = Mutex(f"{self.root}/{paths.MUTEX}")
        if not mutex.try_acquire():
            log.info("waiting for %s to finish with %s", mutex.holder(), self.root)
            while not mutex.try_acquire():
                time.sleep(_SECONDS_BETWEEN_TRIES)
        stack.callback(mutex.release)

    def _recover(self) -> None:
        """The last run may have worked in any of the three places."""
        for location in (self._outside, self._inside, self.root):
            if not (area := self._open_area(location)):
                continue
            covered = stand_in.covered(area) if location == self._outside else None
            with area, covered or Folder.open(self.root) as dest:
                if covered:
                    # The server already sees the whole new model, which must not be taken away again.
                    journal.complete(dest, area)
                self.leftovers |= journal.recover(dest, area)
                self.leftovers.update(filter(journal.is_path, area.read_lines(_LEFTOVERS)))
                if covered:
                    stand_in.uncover(self.root, dest, area)
                try:
                    if location == self._location:
                        _keep_resumable(area)
                    else:
                        self._discard(area, location)
                except OSError:
                    self._set_aside(location)

    def _open_area(self, location: str) -> WorkArea | None:
        if location == self.root:
            return WorkArea(location, _PREFIX)
        if location == self._outside and not _is_own_folder(location):
            return None
        try:
            return WorkArea(location)
        except FileNotFoundError:
            pass
        except PermissionError:
            self._set_aside(location)
        except OSError as error:
            if error.errno not in (errno.ENOTDIR, errno.ELOOP):
                raise
            os.unlink(location)  # A link or a file.
        return None

    def _set_aside(self, location: str) -> None:
        if location == self._inside:
            os.rename(location, aside := f"{location}-{os.urandom(4).hex()}")
            log.warning("UID %d cannot clear %s; remove it by hand", os.geteuid(), aside)

    def _create_area(self) -> WorkArea:
        if self._location != self.root:
            # Whoever may write to the destination may have to clear up after this run.
            mode = stat.S_IMODE(os.fstat(self.dest.descriptor).st_mode) | stat.S_IRWXU
            with Folder.open(os.path.dirname(self._location)) as above:
                above.make(os.path.basename(self._location), mode)
        if not (area := self._open_area(self._location)):
            raise FileExistsError(f"something else has taken the name {self._location}")
        return area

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
            _clear(self.area)
            deadline, times = time.monotonic() + _LONGEST_CLOCK_TICK, set[int]()
            while len(times) < 2 and time.monotonic() < deadline:
                time.sleep(0.0005 * len(times))
                self.dest.touch(paths.MANIFEST)
                times.add(os.lstat(paths.MANIFEST, dir_fd=self.dest.descriptor).st_mtime_ns)

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        with self._stack:
            try:
                if failure is None:
                    self._discard(self.area, self._location)
                elif not self.area.status(journal.JOURNAL):
                    self._tidy_after(failure)
            except OSError as error:
                log.warning("could not clear %s: %s", self._location, error.strerror)

    def _tidy_after(self, failure: BaseException) -> None:
        """Keep downloads only if a rerun can use them: servers mistake any stray folder for a model."""
        if isinstance(failure, UnsafeContent | BadLayout | Mismatch) or is_out_of_space(failure):
            self.keep_only(set())
        _keep_resumable(self.area)
        begun = any(status and status.st_blocks for status in map(self.area.status, self._downloads()))
        if not (begun or self.area.status(_LEFTOVERS)):
            self._discard(self.area, self._location)

    def _discard(self, area: WorkArea, location: str) -> None:
        _clear(area)
        if location != self.root:
            os.rmdir(location)


def _clear(area: WorkArea) -> None:
    """The journal goes first, as undoing it without the files that it names would do harm."""
    for name in sorted(area.names(), key=lambda name: name != journal.JOURNAL):
        area.remove(name)


def _keep_resumable(area: WorkArea) -> None:
    """Leave only plain files of our own, which the engine can open without reaching anything else."""
    area.remove(journal.JOURNAL)
    for name in area.names():
        if name.startswith(_TEMPORARY) or area.is_folder(name):
            area.remove(name)
    for name in area.names():
        status = area.status(name)
        if status and not (stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and area.is_writable(name)):
            area.remove(name)
    if not os.access(area.folder, os.W_OK, effective_ids=True):
        raise PermissionError


def _is_own_folder(location: str) -> bool:
    """Outside the destination, anything else may be a stranger's."""
    try:
        status = os.lstat(location)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _can_work_at(location: str, root: str) -> bool:
    above, name = os.path.split(location)
    if root in mount_points() or os.path.ismount(root) or len(os.fsencode(name)) > _LONGEST_NAME:
        return False
    if os.path.lexists(location) and not _is_own_folder(location):
        return False
    return not os.path.exists(above) or os.access(above, os.W_OK, effective_ids=True)
