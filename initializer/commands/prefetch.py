"""The handover between the `prefetch` sidecar and the init container that follows it.

Both run the same download, and they share a directory. The sidecar downloads only if it is the first to use
that directory. So a sidecar that starts late, or is restarted, never changes a model that a server has open.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from initializer.commands.download import download_all
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.pipeline.outcome import Outcome
from initializer.pipeline.setup import Job

_STARTED = "started"
_RESULT = "result.json"


def prefetch(job: Job, directory: str, warnings: list[str]) -> None:
    """Download, unless a run has begun before. `warnings` fills with the run's own, which are handed on."""
    with _take_turn(Path(directory)) as is_first:
        if not is_first:
            log.info("the download has begun before, so there is nothing to prefetch")
            return
        outcome = download_all(job)
        result = [outcome.fetched_bytes, outcome.cache_hits, outcome.seconds, warnings]
        Path(directory, _RESULT).write_text(json.dumps(result))


def download_after_prefetch(job: Job, directory: str) -> Outcome:
    """Wait for the sidecar, and then download what is left. The outcome counts the work of both."""
    with _take_turn(Path(directory)):
        outcome = download_all(job)
        # There is no result if the sidecar failed or was killed.
        with contextlib.suppress(OSError, ValueError, TypeError):
            fetched_bytes, cache_hits, seconds, warnings = json.loads(Path(directory, _RESULT).read_bytes())
            Path(directory, _RESULT).unlink()
            for warning in warnings:
                log.warning("%s", warning)
            outcome = replace(
                outcome,
                fetched_bytes=outcome.fetched_bytes + fetched_bytes,
                cache_hits=outcome.cache_hits + cache_hits,
                seconds=outcome.seconds + seconds,
            )
        return outcome


@contextlib.contextmanager
def _take_turn(directory: Path) -> Iterator[bool]:
    """Hold the directory's flock, and yield whether this is the first run to do so."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("waiting for the other container's download, whose log shows its progress")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if is_first := not (directory / _STARTED).exists():
                (directory / _STARTED).touch()
        except OSError as error:
            raise BadConfig(
                f"--prefetch-dir {directory} cannot be used: {error.strerror}",
                "name a directory that both containers can write to, such as an emptyDir.",
            ) from None
        yield is_first
