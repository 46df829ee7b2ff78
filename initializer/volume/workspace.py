"""A destination that this run has to itself, and the hidden folder that it works in."""

import os
import time
from typing import Self

from initializer.core import paths
from initializer.core.errors import BadLayout, Mismatch, NoSpace, UnsafeContent
from initializer.core.log import log
from initializer.volume import journal
from initializer.volume.files import make_folder, remove_tree
from initializer.volume.mutex import Mutex
from initializer.volume.work_area import WorkArea

_SECONDS_BETWEEN_TRIES = 0.05


class Workspace:
    """The work folder is inside the destination, as a rename cannot cross mounts."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.work = f"{root}/{paths.WORK}"
        # Downloads, which outlive a crash.
        self.objects = f"{self.work}/objects"
        self.area = WorkArea(self.objects)
        # Files made from them, and what sources keep for themselves, which do not.
        self.made = f"{self.work}/made"
        self.scratch = f"{self.work}/scratch"
        self._mutex = Mutex(f"{root}/{paths.MUTEX}")

    def __enter__(self) -> Self:
        make_folder(self.root)
        if not self._mutex.try_acquire():
            log.info("waiting for another run to finish with %s", self.root)
            while not self._mutex.try_acquire():
                time.sleep(_SECONDS_BETWEEN_TRIES)
        try:
            for folder in (self.work, self.objects):
                if os.path.islink(folder) or os.path.isfile(folder):
                    os.unlink(folder)
            journal.recover(self.root)
            remove_tree(self.scratch)
            make_folder(self.objects)
            self.clear_made()
        except BaseException:
            self._mutex.release()
            raise
        return self

    def clear_made(self) -> None:
        remove_tree(self.made)
        make_folder(self.made)

    def keep_only(self, names: set[str]) -> None:
        """Free the space that downloads of other versions take."""
        for name in os.listdir(self.objects):
            if name not in names and len(name) == 32:
                remove_tree(f"{self.objects}/{name}")

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        try:
            if failure is None:
                remove_tree(self.work)
            elif not journal.exists(self.root):
                self._tidy_after(failure)
        finally:
            self._mutex.release()

    def _tidy_after(self, failure: BaseException) -> None:
        """Keep downloads only if a rerun can use them: servers mistake any stray folder for a model."""
        try:
            refused = isinstance(failure, UnsafeContent | BadLayout | Mismatch | NoSpace)
            with os.scandir(self.objects) as staged:
                useful = not refused and any(file.stat().st_blocks for file in staged)
            for folder in (self.made, self.scratch) if useful else (self.work,):
                remove_tree(folder)
        except OSError as error:
            log.debug("could not tidy %s: %s", self.work, error)
