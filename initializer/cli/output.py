"""Logs on standard error: plain lines, JSON lines, or lines under a progress bar."""

import contextlib
import json
import logging
import os
import sys
import time

from initializer.core.errors import InitializerError
from initializer.core.log import log
from initializer.core.settings import Settings

_EXTRA_FIELDS = ("code", "digest", "files", "bytes", "exit_code", "cause", "fix", "version")
_BAR_WIDTH = 24
_CLEAR_LINE = "\r\x1b[K"
# Kubernetes keeps the end of a longer message, and the cause is at the start.
_LONGEST_TERMINATION_MESSAGE = 4096


class _Console(logging.Handler):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._bar_shown = False
        self.draws_bars = not as_json and os.isatty(2) and os.environ.get("TERM") != "dumb"

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if self.draws_bars and progress:
            text = _CLEAR_LINE + _bar(progress["bytes"], progress["total_bytes"], record.getMessage())
        else:
            text = "\n" * self._bar_shown + (_json(record) if self._as_json else _line(record)) + "\n"
        self._bar_shown = bool(self.draws_bars and progress)
        # Unbuffered, so that a signal handler may write too. A closed log is no reason to fail.
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="replace"))


def _timestamp(record: logging.LogRecord) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z"


def _line(record: logging.LogRecord) -> str:
    return f"{_timestamp(record)} {record.levelname} {record.getMessage()}"


def _json(record: logging.LogRecord) -> str:
    event = {"time": _timestamp(record), "level": record.levelname.lower(), "message": record.getMessage()}
    extra = {name: getattr(record, name) for name in _EXTRA_FIELDS if hasattr(record, name)}
    return json.dumps(event | extra | getattr(record, "progress", {}))


def _bar(done: int, total: int, text: str) -> str:
    filled = min(_BAR_WIDTH, _BAR_WIDTH * done // total) if total else 0
    columns = os.get_terminal_size(2).columns or 120
    return f"[{'#' * filled}{'-' * (_BAR_WIDTH - filled)}] {text}"[: columns - 1]


def start_logging(settings: Settings) -> None:
    log.handlers = [_Console(as_json=settings.log_format == "json")]
    log.setLevel(settings.log_level.upper())
    log.propagate = False
    # Libraries log signed URLs and headers, and what matters of theirs reaches us as an exception.
    logging.getLogger().handlers = [logging.NullHandler()]
    logging.captureWarnings(True)


def report_failure(error: InitializerError, settings: Settings) -> None:
    log.error("%s", error, extra={"exit_code": error.exit_code, "cause": error.cause, "fix": error.fix})
    _write_termination_log(str(error), settings)


def report_stop(reason: str, exit_code: int, settings: Settings) -> None:
    log.error("%s", reason, extra={"exit_code": exit_code})
    _write_termination_log(reason, settings)


def _write_termination_log(text: str, settings: Settings) -> None:
    """Seldon shows this file and never the log. It exists only where the kubelet has mounted it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(settings.termination_log, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        os.write(descriptor, f"{text}\n".encode(errors="replace")[:_LONGEST_TERMINATION_MESSAGE])
        os.close(descriptor)


def raised_at(error: BaseException) -> str:
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    return " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in reversed(frames))


def show(text: str) -> None:
    """A command's result. A reader such as `head` may leave before the end."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
        sys.stdout.flush()
