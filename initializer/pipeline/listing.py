"""Lists a source, and sees through a store node that lags behind the others."""

import bisect
import itertools
from collections.abc import Callable, Iterable

from initializer.core.errors import Denied, NotFound, SourceChanged, Transient
from initializer.core.retry import Retry
from initializer.core.types import Entry, Snapshot
from initializer.sources.base import Source
from initializer.sources.objectstore import ObjectStore

# An empty listing from a bucket is asked for again after each of these, before it is believed.
_PAUSES_WHEN_EMPTY = (0.1, 0.3, 0.6, 1.0)
_MAX_PROBES = 8


def list_source(source: Source, retry: Retry, known: Callable[[], Iterable[Entry]]) -> Snapshot:
    """`known` gives what was there before. A listing that omits one that can still be read is wrong."""
    if not isinstance(source, ObjectStore):
        return retry(source.snapshot)

    def attempt() -> Snapshot:
        try:
            snapshot = source.snapshot()
        except NotFound:
            _refuse_omissions(source, list(known()))
            raise
        if not snapshot.single:
            # A set would take five times the memory, at the moment when a long listing needs the most.
            listed = sorted(entry.key for entry in snapshot.entries)
            _refuse_omissions(source, [e for e in known() if e.size != 0 and not _holds(listed, e.key)])
        return snapshot

    for pause in _PAUSES_WHEN_EMPTY:
        try:
            return retry(attempt)
        except NotFound:
            retry.pause(pause)
    return retry(attempt)


def _holds(ordered: list[str], key: str) -> bool:
    place = bisect.bisect_left(ordered, key)
    return ordered[place : place + 1] == [key]


def _refuse_omissions(source: Source, omitted: list[Entry]) -> None:
    for entry in itertools.islice(omitted, 0, None, max(1, len(omitted) // _MAX_PROBES)):
        try:
            source.probe(entry)
        except (SourceChanged, NotFound, Denied):
            continue
        raise Transient(
            f"the listing of {source.uri} omits {entry.key}, which exists",
            "look for a node of the store that is out of step with the others.",
        )
