"""The main loop of `watch`, which reconciles the source, DEST and the model that the server has accepted.

Each round reads their state and acts on what differs, so a restart or an outage needs no special case.
"""

import gc
import math
import time
from collections.abc import Callable
from typing import NoReturn

from initializer.commands.watch.destination import WatchedDestination
from initializer.commands.watch.notifier import Notifier
from initializer.commands.watch.status import FailureLog, Reason, WatchStatus
from initializer.commands.watch.updater import Updater
from initializer.core.errors import BadLayout
from initializer.core.log import log
from initializer.pipeline.outcome import Outcome
from initializer.pipeline.setup import Job

_MAX_SLEEP_SECONDS = 3600.0


def watch(job: Job, on_published: Callable[[Outcome], None]) -> NoReturn:
    """Run a round at each interval, and retry notifications in between. Only a signal ends it."""
    watcher = Watcher(job, on_published)
    while True:
        watcher.round()
        # SDK clients leave reference cycles, and the command otherwise collects rarely. A client that lasted
        # several rounds is in the oldest generation, so this must be a full collection.
        gc.collect()
        next_round = time.monotonic() + job.settings.interval
        while (left := min(next_round - time.monotonic(), _MAX_SLEEP_SECONDS)) > 0:
            due = watcher.seconds_until_notification()
            time.sleep(min(left, due))
            if due < left:
                watcher.reconcile_server()


class Watcher:
    """The state of one `watch` process. `on_published` is called for each model that it publishes."""

    def __init__(self, job: Job, on_published: Callable[[Outcome], None]) -> None:
        self._on_published = on_published
        self._dest = dest = WatchedDestination(job)
        self._notifier = Notifier(job)
        self.status = WatchStatus(job.settings.listen, self._notifier.waiting)
        self._failures = FailureLog(self.status)
        self._updater = Updater(job, dest, self._notifier, self.status, on_published)
        with self._failures.catching("destination"):
            dest.refresh()
        self._notifier.resume(dest.record.models, dest.record.accepted)

    def round(self) -> None:
        """Reconcile the server with DEST, and then DEST with the source."""
        # The server comes first, as it must hear of what DEST holds even if the store is down.
        self._notifier.find_lost_models()
        self.reconcile_server()
        self._updater.reconcile()
        if self._dest.is_stale:
            self.reconcile_server()
        if self._reasons() <= {"unanswered"}:
            self.status.succeeded()
        self._update_status()

    def seconds_until_notification(self) -> float:
        return self._notifier.seconds_until_due() if self._dest.model else math.inf

    def reconcile_server(self) -> None:
        """Have the server load what DEST holds. If it refuses, roll back to what it accepted last."""
        self._refresh()
        if not self._dest.holds_refused:  # Reporting ready now could let a server start on that version.
            self._update_status()
        self._notify()
        # A version that was refused before stays only if it is accepted at once. Otherwise a server that is
        # down would start on it.
        if self._dest.holds_refused and self._notifier.waiting():
            self._roll_back()
        self._update_status()

    def _refresh(self) -> None:
        dest, before = self._dest, self._dest.manifest
        with self._failures.catching("destination"):
            dest.refresh()
        if dest.manifest:
            self._notifier.expect(dest.manifest)
            self.status.updates.inc(not before or before.digest != dest.manifest.digest)

    def _notify(self) -> None:
        dest, notifier = self._dest, self._notifier
        if not (model := dest.model):
            return
        if refusal := notifier.send():
            error = BadLayout(
                f"the server refused {model.digest}: {refusal.text}",
                "read the server's log, and upload a version that it can load. If it has never accepted "
                "one, also check --notify and --model-name.",
            )
            self._failures.add("server", error, model.digest)
        with self._failures.catching("record"):
            if notifier.refusal:
                dest.record_refused(notifier.models)
            elif not notifier.waiting():
                self._failures.clear("server")
                dest.record_accepted(notifier.models)

    def _roll_back(self) -> None:
        dest = self._dest
        refused, accepted, refusal = dest.record.refused, dest.record.accepted, self._notifier.refusal
        with self._failures.catching("rollback"):
            dest.roll_back()
        self._refresh()
        if refused and dest.manifest and dest.manifest.digest == accepted:
            log.warning(
                "put back %s, which the server accepted last, in place of %s", accepted, refused.digest
            )
            self.status.rollbacks.inc()
            self._updater.record_rollback(refused.digest, crashed=bool(refusal and refusal.crashed))
            self._on_published(Outcome({dest.path: dest.manifest}, dest.manifest.source_digest))
            self._update_status()
            self._notify()

    def _reasons(self) -> set[Reason]:
        reasons = {self._dest.not_ready, self._updater.behind}
        if self._dest.model and self._notifier.waiting():
            reasons.add("refused" if self._notifier.refusal else "unanswered")
        return {reason for reason in reasons if reason}

    def _update_status(self) -> None:
        dest = self._dest
        self.status.show(dest.manifest, dest.record.accepted, self._reasons(), is_ready=bool(dest.model))
