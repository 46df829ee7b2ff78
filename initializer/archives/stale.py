"""Finds the weights in an archive that an earlier save left behind, and that would hide the later ones."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from initializer.layout.names import directory_of
from initializer.layout.superseded import superseded

WEIGHTS = (".safetensors", ".bin", ".safetensors.index.json", ".bin.index.json")
# Copying or downloading one version, in two forms, can spread its dates over many minutes.
_MIN_GAP_SECONDS = 6 * 3600
_MAX_SAVES = 16


def stale_weights(dates: Mapping[str, float]) -> set[str]:
    """`dates` gives each member's time of modification. A date of 0 or less is a tool's placeholder."""
    by_directory = defaultdict(list)
    for path in sorted(dates, key=dates.__getitem__):
        if dates[path] > 0:
            by_directory[directory_of(path)].append(path)
    stale: set[str] = set()
    for paths in by_directory.values():
        gaps = (dates[later] - dates[earlier] for earlier, later in pairwise(paths))
        starts = [start for start, gap in enumerate(gaps, 1) if gap >= _MIN_GAP_SECONDS]
        for start in starts[-_MAX_SAVES:]:
            stale |= superseded(paths[:start], paths[start:])
    return stale
