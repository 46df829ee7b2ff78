"""What a download or an update by `watch` has done, for the termination message."""

import time
from dataclasses import dataclass

from initializer.core.manifest import Manifest
from initializer.pipeline.setup import Run


@dataclass(frozen=True)
class Outcome:
    """The models that are in place, and what it took to put them there."""

    # By their directories, with the server's own model first.
    manifests: dict[str, Manifest]
    # That of the run's own first SRC. A manifest may also name the sources of other runs.
    source_digest: str | None
    # These are None after a rollback, which fetches nothing.
    seconds: float | None = None
    # Read from the stores, and not from the cache.
    fetched_bytes: int | None = None
    # How many files the cache supplied.
    cache_hits: int | None = None

    @classmethod
    def of(cls, run: Run, manifests: dict[str, Manifest], started: float) -> "Outcome":
        """Sum up a run that began at the monotonic time `started`."""
        mapping, hits = run.targets[0].mappings[0], run.cache.hit_sizes if run.cache else ()
        records = next(iter(manifests.values())).sources
        place = (mapping.uri, mapping.directory or ".")
        digest = next((one.source_digest for one in records if (one.uri, one.destination) == place), None)
        return cls(manifests, digest, time.monotonic() - started, run.fetched_bytes - sum(hits), len(hits))
