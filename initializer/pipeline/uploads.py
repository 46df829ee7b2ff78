"""Tells from a listing's dates which files belong to one upload, and whether that upload has ended."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from initializer.core.paths import parents
from initializer.core.text import abbreviate_list
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, name_of
from initializer.layout.shards import series_of
from initializer.layout.superseded import superseded

# An upload is assumed to be at least this fast, unless its own dates show that it is slower.
_MIN_BYTES_PER_SECOND = 2e6
# A shorter gap between two files never ends an upload.
_MIN_GAP_SECONDS = 5.0
# Old files beside new ones are also how a finished update looks, so they need a clearer gap.
_CLEAR_GAP_SECONDS = 10.0
_LOOK_AHEAD = 64
_MAX_CLOCK_ERROR_SECONDS = 60.0
_DAY = 86_400.0
# In multiples of --settle: the longest silence after which missing shards, or other files, may still come.
_MAX_SHARD_SILENCE = 30
_MAX_FILE_SILENCE = 4
_MAX_PART_SILENCE = 10
# No loader opens these, and a training job may go on writing them.
_INCIDENTAL = re.compile(r"\.(?:md|log|png|jpe?g|gif|pdf|html|ipynb)$|\.tfevents\.|(?:^|/)\.", re.IGNORECASE)
_INDEXES = (".safetensors.index.json", ".bin.index.json")


class StoredFile(NamedTuple):
    # By the store's clock.
    date: float
    path: str
    size: int


class Unfinished(NamedTuple):
    """A sign that an upload is in progress."""

    reason: str
    # A finished model can look the same, so this sign never fails a run.
    is_guess: bool = False


def is_incidental(path: str) -> bool:
    return bool(_INCIDENTAL.search(path))


def is_weights(path: str) -> bool:
    return path.endswith(WEIGHT_SUFFIXES) or ".data" in name_of(path)


def group_by_upload(files: Iterable[StoredFile]) -> list[list[StoredFile]]:
    """Split files at each gap between their dates that the time to send them does not explain.

    A slow upload has long gaps too. One is explained if the files came in the order of their names, as
    copy tools send them, or if the upload has already had a gap of about that length.
    """
    ordered = sorted(files)
    sending = sum(file.size for file in ordered) / _MIN_BYTES_PER_SECOND
    uploads: list[list[StoredFile]] = []
    last_path, longest_gap, largest_weights = "", 0.0, 0
    for place, file in enumerate(ordered):
        gap = file.date - uploads[-1][-1].date if uploads else float("inf")
        explained = 2 * longest_gap * max(1, file.size / largest_weights if largest_weights else 1)
        # Files that are sent side by side do not end at quite the same time.
        explained = max(explained, file.size / _MIN_BYTES_PER_SECOND / 10)
        if _MIN_GAP_SECONDS + explained < gap <= _MIN_GAP_SECONDS + sending:
            following = (f for f in ordered[place : place + _LOOK_AHEAD] if f.date - file.date <= sending)
            if not largest_weights or all(last_path < later.path for later in following):
                explained = sending
        if gap > _MIN_GAP_SECONDS + explained:
            uploads.append([])
            last_path, longest_gap, largest_weights, gap = "", 0.0, 0, 0.0
        uploads[-1].append(file)
        last_path, longest_gap = max(last_path, file.path), max(longest_gap, gap)
        if file.size > largest_weights and is_weights(file.path):
            largest_weights = file.size
    return uploads


def leftovers(files: Collection[StoredFile], head_of: Callable[[str], bytes]) -> set[str]:
    """Return the weights of earlier uploads that a loader would open in place of later ones."""
    dates = [file.date for file in files if "model" in file.path]
    if not dates or max(dates) - min(dates) < _CLEAR_GAP_SECONDS:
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
            if groups[split][0].date - groups[split - 1][-1].date >= _CLEAR_GAP_SECONDS:
                old = [file.path for group in groups[:split] for file in group]
                new = [file.path for group in groups[split:] for file in group]
                if superseded(old, new):
                    # A file named model.json is as often a description as it is XGBoost's model.
                    real = (p for p in new if name_of(p) != "model.json" or b'"learner"' in head_of(p))
                    found |= superseded(old, real)
    return found


class History:
    """A model's files as its uploads wrote them, at the time `now`.

    Nothing is remembered between listings, so every pod and every round of `watch` comes to the same answer.
    """

    def __init__(self, files: Iterable[StoredFile], now: float, settle: float) -> None:
        self._uploads = group_by_upload(file for file in files if not is_incidental(file.path))
        self._latest = self._uploads[-1] if self._uploads else []
        self._earlier = list(itertools.chain(*self._uploads[:-1]))
        self._now, self._settle = now, settle
        # Seconds since the last write. A date in the future comes from some other clock, and shows nothing.
        self.silence = now - self._latest[-1].date if self._latest else _DAY
        if self.silence < -_MAX_CLOCK_ERROR_SECONDS:
            self.silence = _DAY

    def old_shards(self) -> Iterator[Unfinished]:
        """Yield each series of which some shards were just overwritten, and others not yet."""
        new = series_of(file.path for file in self._latest)
        sizes = {file.path: file.size for file in self._earlier}
        for series, old in series_of(sizes).items():
            if series in new and self._may_still_come(sum(map(sizes.__getitem__, old))):
                yield Unfinished(
                    f"{new[series][-1]} was just written, and {abbreviate_list(old, 3)} long before"
                )

    def missing_files(self, listed: Collection[str]) -> Iterator[Unfinished]:
        """Yield what the latest files announce and the store lacks. `listed` ignores the filters."""
        sizes, present = {file.path: file.size for file in self._latest}, series_of(listed)
        for series, shards in series_of(sizes).items():
            missing = series[1] - len(present[series])
            if missing > 0 and self._may_still_come(missing * max(map(sizes.__getitem__, shards))):
                yield Unfinished(f"{missing} of the {series[1]} shards {series[0]}-* have not come yet")
        with_weights = {top for path in listed if is_weights(path) for top in (*parents(path), "")}
        for path in (path for path in sizes if directory_of(path) not in with_weights):
            if path.endswith(_INDEXES) and self.silence < _MAX_FILE_SILENCE * self._settle:
                yield Unfinished(f"the shards of {path} have not come yet")
            elif path == "config.json" and self.silence < self._settle / 3:
                yield Unfinished(f"{path} was just written, and no weights yet", is_guess=True)

    def multipart_uploads(self, ask: Callable[[], Iterable[tuple[str, float]]]) -> Iterator[Unfinished]:
        """Yield the files whose parts are arriving. A model that nothing has touched yet is still whole."""
        is_recent = self.silence < _MAX_SHARD_SILENCE * self._settle
        if is_recent or (self._earlier and self.silence < _DAY):
            earlier = {file.path for file in self._earlier}
            for path, date in ask():
                if (is_recent or path in earlier) and self._now - date < _MAX_PART_SILENCE * self._settle:
                    yield Unfinished(f"a multipart upload of {path} has not ended")

    def old_files(self) -> Iterator[Unfinished]:
        """Yield a guess if any file was just written beside older ones, which may be next."""
        if not self._earlier or self._latest[0].date - self._earlier[-1].date < _CLEAR_GAP_SECONDS:
            return
        written = {directory_of(file.path) for file in self._latest}
        nearby = (f.size for f in self._earlier if not written.isdisjoint((*parents(f.path), "")))
        sending = min(sum(nearby) / _MIN_BYTES_PER_SECOND, _MAX_FILE_SILENCE * self._settle)
        if self.silence < self._settle / 3 + sending:
            new, old = self._latest[-1].path, self._earlier[-1].path
            yield Unfinished(f"{new} was just written, and {old} long before", is_guess=True)

    def is_ended_by(self, marker_date: float) -> bool:
        """Whether a marker of this date shows that the last upload has ended.

        An older marker shows nothing. Copy tools skip a marker that has not changed, so a model that has
        been left alone for long enough is not refused for it.
        """
        if not self._latest or marker_date + 1 >= self._latest[-1].date:
            return True
        return self.silence >= self._settle * (_MAX_SHARD_SILENCE if self._earlier else 1)

    def _may_still_come(self, size: int) -> bool:
        gaps = (later.date - file.date for file, later in itertools.pairwise(self._latest))
        sending = max(size / _MIN_BYTES_PER_SECOND, 2 * max(gaps, default=0))
        return self.silence < min(self._settle + sending, _MAX_SHARD_SILENCE * self._settle)
