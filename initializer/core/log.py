"""The one logger. The command gives it a handler; a program that imports us brings its own."""

import logging

from initializer.core.redaction import scrub


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrub(record.getMessage()), ()
    return True


log = logging.getLogger("initializer")
log.addFilter(_scrub_record)
log.addHandler(logging.NullHandler())
