"""Writes the termination log, which `kubectl describe` shows: a failure's message, or a line of JSON."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from initializer.pipeline.outcome import Outcome

# Kubernetes keeps the end of a longer message, and the cause is at the start.
_MAX_MESSAGE_BYTES = 4096
_MAX_VALUE_BYTES = 800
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


def write_success(outcome: "Outcome", path: str) -> str:
    """Write the result of a download as a line of JSON, and return that."""
    own, *others = manifests = list(outcome.manifests.values())
    # The manifest may also name the sources of other runs.
    source = min(own.sources, key=lambda one: one.source_digest != outcome.source_digest)
    result: dict[str, object] = {
        "digest": own.digest,
        "source": source.name or source.uri,
        "source_digest": outcome.source_digest,
        "revision": source.version or source.revision,
        "server": own.layout.server,
        "bytes": sum(file.size for manifest in manifests for file in manifest.files),
        "fetched_bytes": outcome.fetched_bytes,
        "cache_hits": outcome.cache_hits,
        "seconds": None if outcome.seconds is None else round(outcome.seconds, 2),
    }
    if others:
        result["other_digests"] = [other.digest for other in others[:9]]
    return write_result(result, path)


def write_result(result: Mapping[str, object], path: str) -> str:
    """Write these fields and the run's warnings as a line of JSON, and return it.

    Long values are cut and warnings dropped until the line fits, as truncated JSON could not be parsed.
    """
    texts, more = warnings.take()
    result = {name: _shorten(value) if isinstance(value, str) else value for name, value in result.items()}
    while True:
        line = json.dumps(result | {"warnings": texts + [f"and {more} more in the log"] * bool(more)})
        if len(line) < _MAX_MESSAGE_BYTES or not texts:
            break
        texts, more = texts[:-1], more + 1
    write(line, path)
    return line


def _shorten(text: str) -> str:
    kept = text[:_MAX_VALUE_BYTES]
    while len(json.dumps(kept)) > _MAX_VALUE_BYTES:
        kept = kept[:-1]
    return text if kept == text else f"{kept}..."


def write(text: str, path: str) -> None:
    """Write to the termination log, if the kubelet has mounted one. Seldon shows it, and never the log."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        os.write(descriptor, f"{text}\n".encode(errors="replace")[:_MAX_MESSAGE_BYTES])
        os.close(descriptor)
