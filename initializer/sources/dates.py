"""Reads the dates that services send, as seconds since the epoch. A malformed date counts as none."""

import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime


class StoreClock:
    """A store's clock, read from its responses. A store's dates must be compared with its own clock."""

    def __init__(self) -> None:
        # The store's time less the monotonic time.
        self._offset: float | None = None

    def update(self, headers: Mapping[str, str]) -> None:
        if (date := http_date(headers.get("date"))) is not None:
            # A cache repeats the date of the response that it stored, and says how old that is.
            age = headers.get("age", "")
            seconds = int(age) if age.isascii() and age.isdecimal() and len(age) < 10 else 0
            self._offset = date + seconds - time.monotonic()

    def now(self) -> float | None:
        """Return the store's time. It is up to a second behind, as the Date header has whole seconds."""
        return None if self._offset is None else self._offset + time.monotonic()


def http_date(text: str | None) -> float | None:
    from email.utils import parsedate_to_datetime

    return _seconds(parsedate_to_datetime, text)


def iso_date(text: str | None) -> float | None:
    return _seconds(datetime.fromisoformat, text)


def _seconds(parse: Callable[[str], datetime], text: str | None) -> float | None:
    try:
        moment = parse(text or "")
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
