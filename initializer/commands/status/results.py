"""Parses the result that a run left in its termination message or its log.

Any container can write such text, and older releases wrote fewer fields. So each field is optional, and
one of the wrong type counts as missing.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from initializer.core.log import parse_user_url, redact

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_TEXT_LOG_LINE = re.compile(r"(\S+) ([A-Z]+) (.*)")
# The lines with which `watch` sums up a model. In older releases no line with the result follows them.
_SUMMARY = re.compile(rf"(?:.* is (?:ready|up to date): .*, |put back )({_DIGEST.pattern})")


@dataclass(frozen=True, kw_only=True)
class Result:
    """The fields of a termination message, free of secrets and control characters."""

    source: str | None = None
    digest: str | None = None
    other_digests: tuple[str, ...] = ()
    source_digest: str | None = None
    revision: str | None = None
    server: str | None = None
    bytes: int | None = None
    fetched_bytes: int | None = None
    cache_hits: int | None = None
    seconds: float | None = None
    warnings: tuple[str, ...] = ()


def shown_address(text: str) -> str:
    """Return an address without its secrets, which are then also removed from any later message."""
    return redact(str(parse_user_url(text)))


def parse_result(message: str) -> Result | None:
    """Return the result in a termination message, or None if it is not one of ours."""
    fields = _json_object(message)

    def field(name: str, *kinds: type) -> Any:
        return fields[name] if type(fields.get(name)) in kinds else None

    def text(name: str) -> str | None:
        return redact(field(name, str) or "") or None

    def number(name: str, *kinds: type) -> Any:
        value = field(name, *kinds)
        return value if value is not None and 0 <= value < 2**63 else None

    # A check in place has no digest if it had nothing to hash.
    if not _digest(fields.get("digest")) and fields.get("in_place") is not True:
        return None
    return Result(
        source=shown_address(field("source", str) or "") or None,
        digest=_digest(fields.get("digest")),
        other_digests=tuple(filter(None, map(_digest, field("other_digests", list) or ()))),
        source_digest=_digest(fields.get("source_digest")),
        revision=text("revision"),
        server=text("server"),
        bytes=number("bytes", int),
        fetched_bytes=number("fetched_bytes", int),
        cache_hits=number("cache_hits", int),
        seconds=number("seconds", int, float),
        warnings=tuple(redact(one) for one in field("warnings", list) or () if isinstance(one, str)),
    )


def parse_log(lines: Iterable[str]) -> Result:
    """Return the last result in the log of `watch`. An error after it becomes a warning."""
    result, error = Result(), None
    for line in lines:
        time, level, message = _split_log_line(line)
        if level == "error":
            error = redact(f"the last error, at {time}: {message}")
        elif message.startswith("result: ") and (parsed := parse_result(message.removeprefix("result: "))):
            result, error = parsed, None
        elif summary := _SUMMARY.match(message):
            result, error = Result(digest=summary[1]), None
    return replace(result, warnings=(*result.warnings, error)) if error else result


def last_error(message: str) -> str:
    """Return the cause in the message of a failed run. A killed run's message may be the end of its log."""
    line = message.strip().rpartition("\n")[2]
    _, level, text = _split_log_line(line)
    return redact(text if level == "error" else "" if level in ("debug", "info", "warning") else line)


def _split_log_line(line: str) -> tuple[str, str, str]:
    """Return the time, the level and the message of a line in either format."""
    if match := _TEXT_LOG_LINE.match(line):
        return match[1], match[2].lower(), match[3]
    event = _json_object(line)
    return str(event.get("time", "")), str(event.get("level", "")), str(event.get("message", ""))


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _digest(value: object) -> str | None:
    return value if isinstance(value, str) and _DIGEST.fullmatch(value) else None
