"""Lists the source in each round, without touching DEST."""

import contextlib
import sys
from typing import NamedTuple

from initializer.run import fingerprints
from initializer.run.job import Job
from initializer.run.setup import Run, open_run


class Sighting(NamedTuple):
    # Equal ones mean the same files. None if the store gives no versions.
    fingerprint: str | None
    # Files may still be arriving: no commit, digest, lock or marker says that they are all there.
    may_be_uploading: bool


class Lookout:
    """Keeps its connections and credentials between rounds, so that an idle one costs only the listing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stack = contextlib.ExitStack()
        self._run: Run | None = None

    def look(self) -> Sighting:
        settings = self._job.settings
        run = self._run = self._run or self._stack.enter_context(open_run(self._job, "scratch"))
        (root,), (selection,) = run.roots, run.roots[0].selections
        try:
            selection.list_first(run.waiter, None)
        except BaseException:
            self._run = None
            self._stack.__exit__(*sys.exc_info())
            raise
        is_whole = selection.is_fixed or selection.snapshot.single or settings.wait_marker
        sighting = Sighting(fingerprints.of_sources(run, root), not is_whole)
        # An alias, a lock, a signature or a key can move too, and each is read when a run opens.
        if selection.located.name or run.requirements.lock or run.requirements.signers:
            self.start_afresh()
        return sighting

    def start_afresh(self) -> None:
        """A source that has seen several versions comes to doubt them, and then differs from a fresh one."""
        self._run = None
        self._stack.close()
