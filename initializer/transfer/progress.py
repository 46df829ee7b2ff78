"""Reports a transfer's progress: now and then to the log, and often to whoever draws a bar."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from initializer.core.log import human_size, log
from initializer.core.threads import ThreadPool

_SECONDS_BETWEEN_FRAMES = 0.1
_SECONDS_BEFORE_FIRST_LINE = 1.0
_SECONDS_BETWEEN_LINES = 5.0

# The logger of the progress bar, which gets every report. It does not propagate, as it would flood a
# program's own handlers.
bar_log = log.getChild("bar")
bar_log.propagate = False


class Progress:
    """Counts the bytes of one batch of downloads or uploads."""

    def __init__(self, total: int) -> None:
        self._total = total
        self.done = 0
        self._started = time.monotonic()
        self._next_line = self._started + _SECONDS_BEFORE_FIRST_LINE

    @property
    def seconds_between_reports(self) -> float:
        return _SECONDS_BETWEEN_FRAMES if bar_log.isEnabledFor(logging.DEBUG) else _SECONDS_BEFORE_FIRST_LINE

    def advance(self, size: int) -> None:
        self.done += size

    def report(self) -> None:
        """Update the bar, and write a line to the log if one is due."""
        if bar_log.isEnabledFor(logging.DEBUG):
            self._write(bar_log, logging.DEBUG)
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self._write(log, logging.INFO)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Report from a thread of its own, for a caller that blocks until the transfer ends."""
        ended = threading.Event()

        def report_until_ended() -> None:
            while not ended.wait(self.seconds_between_reports):
                self.report()

        with ThreadPool(1) as pool:
            pool.try_submit(report_until_ended)
            try:
                yield
            finally:
                ended.set()
        self.finish()

    def finish(self) -> None:
        if self._total:
            self._write(bar_log, logging.DEBUG)

    def _write(self, logger: logging.Logger, level: int) -> None:
        done, total = self.done, self._total
        rate = done / max(time.monotonic() - self._started, 1e-6)
        left = (total - done) / rate if rate > 0 and total >= done else None
        text = human_size(done)
        if 0 < total >= done:
            text += f" of {human_size(total)} ({100 * done // total}%)"
        text += f", {human_size(rate)}/s, " + (
            "time left unknown" if left is None else f"{_duration(left)} left"
        )
        fields = {"bytes": done, "total_bytes": total, "bytes_per_second": round(rate)}
        seconds_left = None if left is None else round(left)
        logger.log(level, "%s", text, extra={"progress": fields | {"seconds_left": seconds_left}})


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
