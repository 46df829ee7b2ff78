"""The one logger. The command gives it a handler; a program that imports us brings its own."""

import logging
from collections.abc import Iterable

from initializer.core.redaction import scrub

_NAMES_SHOWN = 10


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrub(record.getMessage()), ()
    return True


log = logging.getLogger("initializer")
log.addFilter(_scrub_record)
log.addHandler(logging.NullHandler())


def some_of(names: Iterable[str]) -> str:
    every = list(names)
    hidden = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
