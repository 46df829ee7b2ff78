"""Waits while a source shows an upload in progress, so that a run never takes files of two versions."""

import heapq
import os
from collections.abc import Iterable, Iterator

from initializer.core.errors import NotFound, UploadInProgress
from initializer.core.filters import path_filter
from initializer.pipeline.mapping import SourceMapping
from initializer.pipeline.setup import Run
from initializer.pipeline.uploads import History, Unfinished, is_incidental

_KEYS_ASKED_ABOUT = 8


def settle(run: Run, selection: SourceMapping) -> None:
    """Return once nothing suggests that the selection's files are still being uploaded."""
    while history := _history(run, selection):
        if marker := run.settings.wait_marker:
            if selection.marker_date is None or history.is_ended_by(selection.marker_date):
                return
            # For a caller that polls, this is how every upload looks until it ends.
            kind = NotFound if run.job.waits_for_uploads else UploadInProgress
            fix = "upload it again after the model's last file, and give STORAGE_WAIT long enough."
            run.waiter.wait_out(kind(f"the marker {marker} is older than {selection.uri}", fix))
        else:
            sign = next(_signs(run, selection, history), None)
            if not (sign and run.waiter.wait_for_upload(selection.uri, sign)):
                return
        selection.list_again(run.waiter)


def wait_for_more_files(run: Run, selections: Iterable[SourceMapping], seconds: float, reason: str) -> bool:
    """Return whether a model that was just written changes before it has been quiet for `seconds`.

    A first upload that lacks a file cannot be told from a broken model until the file comes.
    """
    for selection in selections:
        while _is_shared(run, selection) and (history := _history(run, selection)):
            sign = Unfinished(reason, is_guess=True)
            if history.silence >= seconds or not run.waiter.wait_for_upload(selection.uri, sign):
                break
            if selection.list_again(run.waiter):
                settle(run, selection)
                return True
    return False


def _history(run: Run, selection: SourceMapping) -> History | None:
    """None if no upload can mix versions here, or the store has no clock."""
    now = selection.source.now()
    if now is None or selection.is_fixed or not run.settings.settle:
        return None
    files = (file for file in selection.stored_files() if file.path not in selection.leftovers)
    return History(files, now, run.settings.settle)


def _signs(run: Run, selection: SourceMapping, history: History) -> Iterator[Unfinished]:
    """Evidence comes before guesses, and what the listing shows comes before what costs a request."""
    yield from history.old_shards()
    if not _is_shared(run, selection):
        return
    missing = list(history.missing_files([entry.path for entry in selection.snapshot.entries]))
    yield from (sign for sign in missing if not sign.is_guess)
    yield from history.multipart_uploads(lambda: _multipart_uploads(run, selection))
    yield from missing
    yield from history.old_files()


def _multipart_uploads(run: Run, selection: SourceMapping) -> Iterator[tuple[str, float]]:
    largest = heapq.nlargest(_KEYS_ASKED_ABOUT, selection.items, key=lambda item: item.entry.size or 0)
    passes = path_filter(run.settings)
    for path, date in selection.source.unfinished_uploads([item.entry.key for item in largest]):
        if passes(path) and not is_incidental(path):
            yield path, date


def _is_shared(run: Run, selection: SourceMapping) -> bool:
    """A directory that is not on a claim is the user's own, who would not expect to wait after an edit."""
    claim = f"file://{os.path.abspath(run.settings.pvc_mount)}/"
    return not selection.uri.startswith("file://") or f"{selection.uri}/".startswith(claim)
