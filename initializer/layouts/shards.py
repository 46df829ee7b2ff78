"""Weights that are split over several files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from initializer.layouts.draft import Draft
from initializer.layouts.names import listed, name_of
from initializer.layouts.verdict import Verdict

_SHARD = re.compile(r"(.*)-(\d{5,6})-of-(\d{5,6})(\.\w+)?")


def series_of(paths: Iterable[str]) -> dict[tuple[str, int, str], list[str]]:
    """Group names such as model-00001-of-00003.safetensors by their stem, stated count and suffix."""
    series = defaultdict(list)
    for path in paths:
        if match := _SHARD.fullmatch(path):
            series[match[1], int(match[3]), match[4] or ""].append(path)
    return series


def incomplete_series(paths: Iterable[str]) -> Iterator[str]:
    """A message for each series that lacks a file. An index is often uploaded last, so names must do."""
    for (stem, total, suffix), present in series_of(paths).items():
        if len(present) < total:
            names = listed([name_of(path) for path in present])
            yield f"only {len(present)} of {total} shards {stem}-*{suffix} are there: {names}"


def is_stale_index(draft: Draft, path: str) -> bool:
    """Whether this is an index of which not one shard is there."""
    is_index = path in draft.files and path.endswith(".index.json")
    shards = draft.references(path, "shard-index") if is_index else ()
    return bool(shards) and not any(shard in draft.files for shard in shards)


def report_unused_index(draft: Draft, verdict: Verdict, path: str) -> bool:
    """Warn of an index whose shards the user's patterns left out, and return whether this is one."""
    if unused := draft.is_filtered and is_stale_index(draft, path):
        fix = "leave the index out too, with STORAGE_IGNORE_PATTERNS."
        verdict.warn("unused-index", f"the patterns leave out every shard that {path} names", fix, path)
    return unused
