"""Writes the termination log, which `kubectl describe` shows: a failure's message, or a line of JSON."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from initializer.core.manifest import Manifest

# Kubernetes keeps the end of a longer message, and the cause is at the start.
_MAX_MESSAGE_BYTES = 4096
_MAX_WARNINGS = 6
_MAX_WARNING_CHARACTERS = 500


class WarningCollector(logging.Handler):
    """Keeps the run's first warnings for its result, except those that only announce a retry."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []
        self.more = 0

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()[:_MAX_WARNING_CHARACTERS]
        if record.levelno == logging.WARNING and not hasattr(record, "passing") and text not in self.texts:
            if len(self.texts) < _MAX_WARNINGS:
                self.texts.append(text)
            else:
                self.more += 1

    def take(self) -> tuple[list[str], int]:
        """Return the warnings and the number of those that were not kept, and start again."""
        taken, self.texts, self.more = (self.texts, self.more), [], 0
        return taken


warnings = WarningCollector()


def write_success(manifests: Sequence["Manifest"], path: str) -> None:
    """Write the result as JSON. The first manifest is that of the server's own model.

    Warnings are dropped until the line fits, as truncated JSON could not be parsed.
    """
    own, (texts, more) = manifests[0], warnings.take()
    result: dict[str, object] = {
        "digest": own.digest,
        "revision": own.revision,
        "server": own.layout.server,
    }
    if len(manifests) > 1:
        result["other_digests"] = [other.digest for other in manifests[1:10]]
    while True:
        line = json.dumps(result | {"warnings": texts + [f"and {more} more in the log"] * bool(more)})
        if len(line) < _MAX_MESSAGE_BYTES or not texts:
            break
        texts, more = texts[:-1], more + 1
    write(line, path)


def write(text: str, path: str) -> None:
    """Write to the termination log, if the kubelet has mounted one. Seldon shows it, and never the log."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        os.write(descriptor, f"{text}\n".encode(errors="replace")[:_MAX_MESSAGE_BYTES])
        os.close(descriptor)
