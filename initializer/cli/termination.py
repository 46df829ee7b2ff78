"""The termination log, which `kubectl describe` shows: one message for a failure, and one for a success."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from initializer.core.settings import Settings

if TYPE_CHECKING:
    from initializer.core.manifest import Manifest

# Kubernetes keeps the end of a longer message, and the cause is at the start.
_MAX_MESSAGE = 4096
_MAX_WARNINGS = 6
_MAX_WARNING = 500


class Warnings(logging.Handler):
    """Keeps the run's first warnings for its result, without those about a failure that a retry mended."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []
        self.more = 0

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()[:_MAX_WARNING]
        if record.levelno == logging.WARNING and not hasattr(record, "passing") and text not in self.texts:
            if len(self.texts) < _MAX_WARNINGS:
                self.texts.append(text)
            else:
                self.more += 1

    def take(self) -> tuple[list[str], int]:
        taken, self.texts, self.more = (self.texts, self.more), [], 0
        return taken


warnings = Warnings()


def write_success(manifests: Sequence["Manifest"], settings: Settings) -> None:
    """The first manifest is the server's own model. The line stays whole JSON, however long the warnings."""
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
        if len(line) < _MAX_MESSAGE or not texts:
            break
        texts, more = texts[:-1], more + 1
    write(line, settings)


def write(text: str, settings: Settings) -> None:
    """Seldon shows this file and never the log. It exists only where the kubelet has mounted it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(settings.termination_log, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        os.write(descriptor, f"{text}\n".encode(errors="replace")[:_MAX_MESSAGE])
        os.close(descriptor)
