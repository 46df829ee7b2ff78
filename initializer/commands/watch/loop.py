"""The reconciler of three things: the source, DEST, and what the server has accepted.

Each round reads their state and acts on what differs, so a restart or an outage is no special case.
"""

import gc
import math
import time
from collections.abc import Callable
from typing import NoReturn

from initializer.commands.watch.destination import Destination
from initializer.commands.watch.notifier import Notifier
from initializer.commands.watch.status import Failures, Reason, Status
from initializer.commands.watch.updater import Updater
from initializer.core.errors import BadLayout
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.pipeline.job import Job

_MAX_SLEEP = 3600.0


def watch(job: Job, on_published: Callable[[Manifest], None]) -> NoReturn:
    watcher = Watcher(job, on_published)
    while True:
        watcher.round()
        # An SDK's client is full of cycles, and the command otherwise collects rarely.
        # One that has lasted several rounds is in the oldest generation, so the collection is a full one.
        gc.collect()
        next_round = time.monotonic() + job.settings.interval
        while (left := min(next_round - time.monotonic(), _MAX_SLEEP)) > 0:
            due = watcher.seconds_until_notification()
            time.sleep(min(left, due))
            if due < left:
                watcher.reconcile_server()


class Watcher:
    def __init__(self, job: Job, on_published: Callable[[Manifest], None]) -> None:
        self._on_published = on_published
        self._dest = dest = Destination(job)
        self._notifier = Notifier(job)
        self.status = Status(job.settings.listen, self._notifier.waiting)
        self._failures = Failures(self.status)
        self._updater = Updater(job, dest, self._notifier, self.status, on_published)
        with self._failures.catching("destination"):
            dest.refresh()
        self._notifier.resume(dest.record.models, dest.record.accepted)

    def round(self) -> None:
        # The server comes first, as it must hear of what DEST holds even if the store is down.
        self._notifier.find_lost_adapters()
        self.reconcile_server()
        self._updater.reconcile()
        if self._dest.is_stale:
            self.reconcile_server()
        if self._reasons() <= {"unanswered"}:
            self.status.succeeded()
        self._show()

    def seconds_until_notification(self) -> float:
        return self._notifier.seconds_until_due() if self._dest.model else math.inf

    def reconcile_server(self) -> None:
        """Have the server load what DEST holds. If it will not, put back what it accepted last."""
        self._refresh()
        if not self._dest.holds_refused:  # Or readiness could let a server start on it.
            self._show()
        self._notify()
        # A version that was refused once stays only if it is accepted at once, or a server that is down
        # would start on it.
        if self._dest.holds_refused and self._notifier.waiting():
            self._put_back()
        self._show()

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
                dest.note_refused(notifier.models)
            elif not notifier.waiting():
                self._failures.clear("server")
                dest.note_accepted(notifier.models)

    def _put_back(self) -> None:
        dest = self._dest
        refused, accepted, answer = dest.record.refused, dest.record.accepted, self._notifier.refusal
        with self._failures.catching("rollback"):
            dest.put_back()
        self._refresh()
        if refused and dest.manifest and dest.manifest.digest == accepted:
            log.warning(
                "put back %s, which the server accepted last, in place of %s", accepted, refused.digest
            )
            self.status.rollbacks.inc()
            self._updater.note_put_back(refused.digest, crashed=bool(answer and answer.crashed))
            self._on_published(dest.manifest)
            self._show()
            self._notify()

    def _reasons(self) -> set[Reason]:
        reasons = {self._dest.fault, self._updater.behind}
        if self._dest.model and self._notifier.waiting():
            reasons.add("refused" if self._notifier.refusal else "unanswered")
        return {reason for reason in reasons if reason}

    def _show(self) -> None:
        dest = self._dest
        self.status.show(dest.manifest, dest.record.accepted, self._reasons(), is_ready=bool(dest.model))
