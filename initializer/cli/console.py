"""Writes the log to standard error, as plain lines, JSON lines or a progress bar, and results to stdout."""

import contextlib
import json
import logging
import os
import sys
import time

from initializer.cli import termination
from initializer.core.log import human_size, log

_EXTRA_FIELDS = ("code", "digest", "files", "bytes", "exit_code", "cause", "fix", "version")
_MAX_BAR_COLUMNS = 24
_MIN_BAR_COLUMNS = 5
_CLEAR_LINE = "\r\x1b[K"


class _Console(logging.Handler):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._bar_shown = False
        self.draws_bars = not as_json and os.isatty(2) and os.environ.get("TERM") != "dumb"

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if self.draws_bars and progress:
            text = _CLEAR_LINE + _bar(progress, record.getMessage(), os.get_terminal_size(2).columns or 120)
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


def _bar(progress: dict[str, int], text: str, columns: int) -> str:
    """Return a progress bar that fits one line. The bar shrinks first, and then the text."""
    done, total = progress["bytes"], progress["total_bytes"]
    for words in (text, f"{min(100, 100 * done // total)}%" if total else human_size(done)):
        if (width := min(_MAX_BAR_COLUMNS, columns - len(words) - len("[]  "))) >= _MIN_BAR_COLUMNS:
            filled = min(width, width * done // total) if total else 0
            return f"[{'#' * filled}{'-' * (width - filled)}] {words}"
    return words[: columns - 1]


def start_logging(log_format: str, log_level: str) -> None:
    """Send our log to standard error and our warnings to the termination log, and silence libraries."""
    console = _Console(as_json=log_format == "json")
    level = logging.getLevelNamesMapping()[log_level.upper()]
    console.addFilter(
        lambda record: record.levelno >= level or (hasattr(record, "progress") and level <= logging.INFO)
    )
    log.handlers = [console, termination.warnings]
    log.setLevel(min(level, logging.WARNING))
    log.propagate = False
    if console.draws_bars and level <= logging.INFO:
        # The transfer reports to this logger ten times a second, and to the main one in whole lines.
        log.getChild("bar").handlers = [console]
        log.getChild("bar").setLevel(logging.DEBUG)
    # Libraries log signed URLs and headers, and their errors reach us as exceptions anyway.
    logging.getLogger().handlers = [logging.NullHandler()]
    logging.captureWarnings(True)


def raised_at(error: BaseException) -> str:
    """Return an error's traceback on one line, as file names and line numbers."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    return " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in reversed(frames))


def show(text: str) -> None:
    """Print a command's result. A reader such as `head` may close the pipe before the end."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
        sys.stdout.flush()
