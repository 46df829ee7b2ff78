"""Lists the source in each round, without touching DEST."""

import contextlib
import hashlib
import sys
from typing import NamedTuple

from initializer.pipeline import fingerprints
from initializer.pipeline.job import Job
from initializer.pipeline.setup import Run, open_run
from initializer.pipeline.uploads import is_incidental


class PollResult(NamedTuple):
    # Equal ones mean the same files. None if the store gives no versions.
    fingerprint: str | None
    # The part of it that a manifest stores for the source.
    files: str | None
    # A hash of the listing without logs, notes and the like, which a training job may never stop writing.
    essentials: str
    # Files may still be arriving: no commit, digest, lock or marker says that they are all there.
    may_be_uploading: bool


class Poller:
    """Keeps its connections and credentials between rounds, so that an idle one costs only the listing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stack = contextlib.ExitStack()
        self._run: Run | None = None
        # The files that a single one refers to. Only a download can find them, as it has to read that file.
        self.companions: tuple[str, ...] = ()

    def look(self) -> PollResult:
        settings = self._job.settings
        run = self._run = self._run or self._stack.enter_context(open_run(self._job, "scratch"))
        (root,), (selection,) = run.roots, run.roots[0].selections
        if not selection.pin:
            selection.companions = self.companions
        try:
            selection.list_first(run.waiter, None)
        except BaseException:
            self._run = None
            self._stack.__exit__(*sys.exc_info())
            raise
        is_one_object = selection.snapshot.single and not selection.companions
        is_whole = selection.is_fixed or is_one_object or settings.wait_marker
        files = fingerprints.source_record(run, selection).fingerprint
        essentials = hashlib.sha256()
        for item in selection.items:
            if not is_incidental(item.path):
                essentials.update(ascii((item.name, item.path)).encode())
        sighting = PollResult(fingerprints.of_sources(run, root), files, essentials.hexdigest(), not is_whole)
        # An alias, a lock, a signature or a key can move too, and each is read when a run opens.
        if selection.located.name or run.requirements.lock or run.requirements.signers:
            self.start_afresh()
        return sighting

    def start_afresh(self) -> None:
        """A source that has seen several versions comes to doubt them, and then differs from a fresh one."""
        self._run = None
        self._stack.close()
