"""Reports a transfer's progress through the log, whose handler decides between a line and a bar."""

import threading
import time
from typing import Self

from initializer.core.log import log
from initializer.core.text import human_size

_SECONDS_BEFORE_FIRST_LINE = 1.0
_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_BARS = 0.1


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._started = time.monotonic()
        self._ended = threading.Event()
        self._reporter = threading.Thread(target=self._report_until_ended, daemon=True)
        self._bar = any(getattr(handler, "draws_bars", False) for handler in log.handlers)

    def advance(self, size: int) -> None:
        self._done += size

    def _report_until_ended(self) -> None:
        pause = _SECONDS_BETWEEN_BARS if self._bar else _SECONDS_BEFORE_FIRST_LINE
        while not self._ended.wait(pause):
            self._report()
            pause = _SECONDS_BETWEEN_BARS if self._bar else _SECONDS_BETWEEN_LINES

    def _report(self) -> None:
        done, total = self._done, self._total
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
        log.info("%s", text, extra={"progress": fields | {"seconds_left": seconds_left}})

    def __enter__(self) -> Self:
        self._reporter.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._ended.set()
        self._reporter.join()
        if self._bar and self._total and not failure:
            self._report()


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
