"""Reads the dates that services send, as seconds since the epoch. A malformed date counts as none."""

from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime


def http_date(text: str | None) -> float | None:
    return _seconds(parsedate_to_datetime, text)


def iso_date(text: str | None) -> float | None:
    return _seconds(datetime.fromisoformat, text)


def _seconds(parse: Callable[[str], datetime], text: str | None) -> float | None:
    try:
        moment = parse(text or "")
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
