"""Waits for a model to appear (`--wait`), and for an upload to end, so that no run mixes two versions.

`UploadHistory` tells from a listing's dates whether an upload is in progress, `wait_until_settled` lists
again until none is, and `Waiter` keeps the deadlines. docs/waiting.md gives the resulting times.
"""

import heapq
import itertools
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from initializer.core import paths, release
from initializer.core.errors import (
    Denied,
    InitializerError,
    Mismatch,
    NotFound,
    Unavailable,
    UploadInProgress,
)
from initializer.core.log import abbreviate_list, log
from initializer.core.paths import parents, path_filter
from initializer.core.types import Snapshot
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, name_of
from initializer.layout.weights import series_of, superseded
from initializer.sources.base import Context

if TYPE_CHECKING:
    from initializer.pipeline.mapping import SourceMapping
    from initializer.pipeline.setup import Run

T = TypeVar("T")

FIX_UPLOAD = "let the upload finish, or upload each version to a path of its own."

_MIN_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 5.0
_LOG_INTERVAL_SECONDS = 15.0
# Under --wait, a listing must stay the same for this long if nothing else shows that the upload has ended.
_MIN_STEADY_SECONDS = 3.0
_MAX_UPLOAD_SECONDS = 12 * 3600.0
_MAX_KEYS_ASKED_ABOUT = 8
# An upload is assumed to be at least this fast, unless its own dates show that it is slower.
_MIN_BYTES_PER_SECOND = 2e6
# A shorter gap between two files never ends an upload.
_MIN_GAP_SECONDS = 5.0
# A finished update also has old files beside new ones, so that sign needs a longer gap.
_MIN_UPDATE_GAP_SECONDS = 10.0
_MAX_LOOK_AHEAD_FILES = 64
_MAX_CLOCK_ERROR_SECONDS = 60.0
_DAY_SECONDS = 86_400.0
# In multiples of --settle: the longest silence after which a shard, another file or a part may still come.
_MAX_SHARD_SILENCE = 30
_MAX_FILE_SILENCE = 4
_MAX_PART_SILENCE = 10
# In multiples of --settle. A job that keeps writing beside a model must not delay its pods for ever.
_MAX_WAIT_ON_A_GUESS = 5
# No loader opens these, and a training job may go on writing them.
_INCIDENTAL = re.compile(r"\.(?:md|log|png|jpe?g|gif|pdf|html|ipynb)$|\.tfevents\.|(?:^|/)\.", re.IGNORECASE)
_INDEXES = (".safetensors.index.json", ".bin.index.json")


class StoredFile(NamedTuple):
    """A listed file. These sort by date."""

    # By the store's clock.
    date: float
    path: str
    size: int


class UploadSign(NamedTuple):
    """A sign that an upload is in progress."""

    reason: str
    # A finished model can look the same, so this sign never fails a run.
    is_guess: bool = False


class Waiter:
    """Pauses between attempts, with growing pauses and one deadline for the whole run."""

    def __init__(self, context: Context, *, waits_for_uploads: bool = True) -> None:
        self._context = context
        self._waits_for_uploads = waits_for_uploads
        self._deadline = time.monotonic() + context.settings.wait
        self._pause = _MIN_PAUSE_SECONDS
        self._next_log_time = 0.0
        self._first_guess: float | None = None
        self._upload_deadline = time.monotonic() + (context.settings.wait or _MAX_UPLOAD_SECONDS)

    def pause_or_raise(self, error: InitializerError) -> None:
        """Pause before another attempt, or raise `error` if --wait is unset or used up."""
        now, wait = time.monotonic(), self._context.settings.wait
        if not wait:
            raise error
        if now >= self._deadline:
            error.cause += f" (waited {wait:g} s)"
            raise error
        self._sleep(f"waiting up to {self._deadline - now:.0f} s more: {error.cause}", self._deadline)

    def wait_for_upload(self, uri: str, sign: UploadSign) -> bool:
        """Pause before another listing. Return False if the sign is a guess whose time is up."""
        if sign.is_guess:
            self._first_guess = self._first_guess or time.monotonic()
            max_seconds = _MAX_WAIT_ON_A_GUESS * self._context.settings.settle
            if time.monotonic() >= min(self._first_guess + max_seconds, self._upload_deadline):
                return False
        certainty = "may be" if sign.is_guess else "is"
        error = UploadInProgress(f"an upload to {uri} {certainty} in progress: {sign.reason}", FIX_UPLOAD)
        self._pause_for_upload(error, may_fail=not sign.is_guess)
        return True

    def _pause_for_upload(self, error: UploadInProgress, *, may_fail: bool = True) -> None:
        if not self._waits_for_uploads:
            raise error
        if may_fail and time.monotonic() >= self._upload_deadline:
            error.cause += f" (waited {self._context.settings.wait or _MAX_UPLOAD_SECONDS:g} s)"
            raise error
        self._sleep(f"waiting, as {error.cause}", self._upload_deadline)

    def _sleep(self, line: str, deadline: float) -> None:
        if (now := time.monotonic()) >= self._next_log_time:
            self._next_log_time = now + _LOG_INTERVAL_SECONDS
            log.info("%s", line)
        self._context.retry.pause(min(self._pause, deadline - now))
        self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)

    def until_found(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it succeeds, or until the time for its kind of error is up."""
        while True:
            try:
                return attempt()
            except UploadInProgress as error:
                self._pause_for_upload(error)
            # If a credential may not list, S3 responds with 403 for a key that is not there yet.
            except (NotFound, Denied, Unavailable, Mismatch) as error:
                self.pause_or_raise(error)

    def until_complete(
        self, uri: str, list_now: Callable[[], Snapshot], earlier: Snapshot | None = None
    ) -> Snapshot:
        """Return a listing. Under --wait, repeat it until two in a row are equal.

        `earlier` is the previous result, which counts as the first of the two.
        """
        settings = self._context.settings
        snapshot = self.until_found(list_now)
        if not settings.wait or settings.wait_marker or settings.lock or settings.expect_digest:
            return snapshot
        while snapshot != earlier and not (snapshot.single or snapshot.revision):
            if earlier and time.monotonic() >= self._deadline:
                self.pause_or_raise(NotFound(f"the upload to {uri} has not ended", "raise STORAGE_WAIT."))
            self._context.retry.pause(_MIN_STEADY_SECONDS)
            earlier, snapshot = snapshot, self.until_found(list_now)
        return snapshot


def wait_until_settled(run: "Run", mapping: "SourceMapping") -> None:
    """Return once nothing suggests that the mapping's files are still being uploaded."""
    while history := _history(run, mapping):
        if marker := run.settings.wait_marker:
            if mapping.marker_date is None or history.is_ended_by(mapping.marker_date):
                return
            # For a caller that polls, this is how every upload looks until it ends.
            kind = NotFound if run.job.waits_for_uploads else UploadInProgress
            fix = "upload it again after the model's last file, and give STORAGE_WAIT long enough."
            run.waiter.pause_or_raise(kind(f"the marker {marker} is older than {mapping.uri}", fix))
        else:
            sign = next(_upload_signs(run, mapping, history), None)
            if not (sign and run.waiter.wait_for_upload(mapping.uri, sign)):
                return
        mapping.list_again(run.waiter)


def wait_for_more_files(run: "Run", mappings: Iterable["SourceMapping"], seconds: float, reason: str) -> bool:
    """Wait until a model has had no write for `seconds`, and return whether it changed meanwhile.

    A first upload that lacks a file cannot be told from a broken model until the file comes.
    """
    for mapping in mappings:
        while _has_other_writers(run, mapping) and (history := _history(run, mapping)):
            sign = UploadSign(reason, is_guess=True)
            if history.silence >= seconds or not run.waiter.wait_for_upload(mapping.uri, sign):
                break
            if mapping.list_again(run.waiter):
                wait_until_settled(run, mapping)
                return True
    return False


def _history(run: "Run", mapping: "SourceMapping") -> "UploadHistory | None":
    """Return None if no upload can mix versions here, or if the store does not give its time."""
    now = mapping.source.now()
    if now is None or mapping.is_fixed or not run.settings.settle:
        return None
    files = (file for file in mapping.stored_files() if file.path not in mapping.stale_weights)
    return UploadHistory(files, now, run.settings.settle)


def _upload_signs(run: "Run", mapping: "SourceMapping", history: "UploadHistory") -> Iterator[UploadSign]:
    """Yield the signs of an upload. Guesses come last, and a request is made only if it is needed."""
    yield from history.old_shards()
    if not _has_other_writers(run, mapping):
        return
    missing = list(history.missing_files([entry.path for entry in mapping.snapshot.entries]))
    yield from (sign for sign in missing if not sign.is_guess)
    yield from history.multipart_uploads(lambda: _multipart_uploads(run, mapping))
    yield from missing
    yield from history.old_files()


def _multipart_uploads(run: "Run", mapping: "SourceMapping") -> Iterator[tuple[str, float]]:
    largest = heapq.nlargest(_MAX_KEYS_ASKED_ABOUT, mapping.items, key=lambda item: item.entry.size or 0)
    passes = path_filter(run.settings)
    for path, date in mapping.source.unfinished_uploads([item.entry.key for item in largest]):
        is_pushed = any(map(release.split_release_directory, paths.parents(path)))
        if passes(path) and not (is_incidental(path) or is_pushed):
            yield path, date


def _has_other_writers(run: "Run", mapping: "SourceMapping") -> bool:
    """Return False for a local directory outside the claim: its user expects no wait after an edit."""
    path = mapping.source.local_path
    return path is None or f"{path}/".startswith(f"{os.path.abspath(run.settings.pvc_mount)}/")


def is_incidental(path: str) -> bool:
    """Return whether a file is a log, a picture or the like, whose date says nothing about the model."""
    return bool(_INCIDENTAL.search(path))


def is_weights(path: str) -> bool:
    return path.endswith(WEIGHT_SUFFIXES) or ".data" in name_of(path)


def group_by_upload(files: Iterable[StoredFile]) -> list[list[StoredFile]]:
    """Split files at each gap between their dates that the time to send them does not explain.

    A slow upload has long gaps too. One is explained if the files came in the order of their names, as
    copy tools send them, or if the upload has already had a gap of about that length.
    """
    ordered = sorted(files)
    send_seconds = sum(file.size for file in ordered) / _MIN_BYTES_PER_SECOND
    uploads: list[list[StoredFile]] = []
    last_path, longest_gap, largest_weights = "", 0.0, 0
    for index, file in enumerate(ordered):
        gap = file.date - uploads[-1][-1].date if uploads else float("inf")
        explained = 2 * longest_gap * max(1, file.size / largest_weights if largest_weights else 1)
        # Files that are sent in parallel do not end at quite the same time.
        explained = max(explained, file.size / _MIN_BYTES_PER_SECOND / 10)
        if _MIN_GAP_SECONDS + explained < gap <= _MIN_GAP_SECONDS + send_seconds:
            following = (
                f
                for f in ordered[index : index + _MAX_LOOK_AHEAD_FILES]
                if f.date - file.date <= send_seconds
            )
            if not largest_weights or all(last_path < later.path for later in following):
                explained = send_seconds
        if gap > _MIN_GAP_SECONDS + explained:
            uploads.append([])
            last_path, longest_gap, largest_weights, gap = "", 0.0, 0, 0.0
        uploads[-1].append(file)
        last_path, longest_gap = max(last_path, file.path), max(longest_gap, gap)
        if file.size > largest_weights and is_weights(file.path):
            largest_weights = file.size
    return uploads


def find_stale_weights(files: Collection[StoredFile], head_of: Callable[[str], bytes]) -> set[str]:
    """Return the weights of earlier uploads that a loader would open in index of later ones."""
    dates = [file.date for file in files if "model" in file.path]
    if not dates or max(dates) - min(dates) < _MIN_UPDATE_GAP_SECONDS:
        return set()
    by_directory: dict[str, dict[int, list[StoredFile]]] = defaultdict(lambda: defaultdict(list))
    for number, upload in enumerate(group_by_upload(files)):
        for file in upload:
            if "model" in name_of(file.path):
                by_directory[directory_of(file.path)][number].append(file)
    found = set()
    for by_upload in by_directory.values():
        groups = list(by_upload.values())
        for split in range(1, len(groups)):
            if groups[split][0].date - groups[split - 1][-1].date >= _MIN_UPDATE_GAP_SECONDS:
                old = [file.path for group in groups[:split] for file in group]
                new = [file.path for group in groups[split:] for file in group]
                if superseded(old, new):
                    # A file named model.json is as often a description as it is XGBoost's model.
                    real = (p for p in new if name_of(p) != "model.json" or b'"learner"' in head_of(p))
                    found |= superseded(old, real)
    return found


class UploadHistory:
    """A model's files, grouped into the uploads that wrote them, as seen at the store's time `now`.

    Nothing is remembered between listings, so every pod and every poll of `watch` reaches the same result.
    """

    def __init__(self, files: Iterable[StoredFile], now: float, settle: float) -> None:
        self._uploads = group_by_upload(file for file in files if not is_incidental(file.path))
        self._latest = self._uploads[-1] if self._uploads else []
        self._earlier = list(itertools.chain(*self._uploads[:-1]))
        self._now, self._settle = now, settle
        # Seconds since the last write. A date in the future is from another clock, and is ignored.
        self.silence = now - self._latest[-1].date if self._latest else _DAY_SECONDS
        if self.silence < -_MAX_CLOCK_ERROR_SECONDS:
            self.silence = _DAY_SECONDS

    def old_shards(self) -> Iterator[UploadSign]:
        """Yield a sign for each series of which some shards were just overwritten, and others not yet."""
        new = series_of(file.path for file in self._latest)
        sizes = {file.path: file.size for file in self._earlier}
        for series, old in series_of(sizes).items():
            if series in new and self._may_still_come(sum(map(sizes.__getitem__, old))):
                yield UploadSign(
                    f"{new[series][-1]} was just written, and {abbreviate_list(old, 3)} long before"
                )

    def missing_files(self, listed: Collection[str]) -> Iterator[UploadSign]:
        """Yield a sign for each file that the latest ones imply and that `listed`, unfiltered, lacks."""
        sizes, present = {file.path: file.size for file in self._latest}, series_of(listed)
        for series, shards in series_of(sizes).items():
            missing = series[1] - len(present[series])
            if missing > 0 and self._may_still_come(missing * max(map(sizes.__getitem__, shards))):
                yield UploadSign(f"{missing} of the {series[1]} shards {series[0]}-* have not come yet")
        with_weights = {top for path in listed if is_weights(path) for top in (*parents(path), "")}
        for path in (path for path in sizes if directory_of(path) not in with_weights):
            if path.endswith(_INDEXES) and self.silence < _MAX_FILE_SILENCE * self._settle:
                yield UploadSign(f"the shards of {path} have not come yet")
            elif path == "config.json" and self.silence < self._settle / 3:
                yield UploadSign(f"{path} was just written, and no weights yet", is_guess=True)

    def multipart_uploads(self, ask: Callable[[], Iterable[tuple[str, float]]]) -> Iterator[UploadSign]:
        """Yield a sign for each file whose parts are arriving.

        A settled model is still whole while the first file of the next version arrives, so that is no sign.
        """
        is_recent = self.silence < _MAX_SHARD_SILENCE * self._settle
        if is_recent or (self._earlier and self.silence < _DAY_SECONDS):
            earlier = {file.path for file in self._earlier}
            for path, date in ask():
                if (is_recent or path in earlier) and self._now - date < _MAX_PART_SILENCE * self._settle:
                    yield UploadSign(f"a multipart upload of {path} has not ended")

    def old_files(self) -> Iterator[UploadSign]:
        """Yield a guess if any file was just written beside older ones, which may be next."""
        if not self._earlier or self._latest[0].date - self._earlier[-1].date < _MIN_UPDATE_GAP_SECONDS:
            return
        written = {directory_of(file.path) for file in self._latest}
        nearby = (f.size for f in self._earlier if not written.isdisjoint((*parents(f.path), "")))
        send_seconds = min(sum(nearby) / _MIN_BYTES_PER_SECOND, _MAX_FILE_SILENCE * self._settle)
        if self.silence < self._settle / 3 + send_seconds:
            new, old = self._latest[-1].path, self._earlier[-1].path
            yield UploadSign(f"{new} was just written, and {old} long before", is_guess=True)

    def is_ended_by(self, marker_date: float) -> bool:
        """Return whether a marker of this date shows that the last upload has ended.

        A marker that is older than the model does not. But copy tools skip a marker that has not changed, so
        after a long enough silence it is accepted.
        """
        if not self._latest or marker_date + 1 >= self._latest[-1].date:
            return True
        return self.silence >= self._settle * (_MAX_SHARD_SILENCE if self._earlier else 1)

    def _may_still_come(self, size: int) -> bool:
        """Return whether the silence so far is explained by the time to send `size` more bytes."""
        gaps = (later.date - file.date for file, later in itertools.pairwise(self._latest))
        send_seconds = max(size / _MIN_BYTES_PER_SECOND, 2 * max(gaps, default=0))
        return self.silence < min(self._settle + send_seconds, _MAX_SHARD_SILENCE * self._settle)
