"""Keeps secrets and control characters out of everything that a person or a file receives."""

import re
from collections.abc import Mapping
from urllib.parse import quote

_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASS|_KEY$|CONNECTION_STRING|_SAS_URL$|_CREDENTIALS$", re.I)
_USERINFO = re.compile(r"(://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*[^\s'\".,:;)]", re.I)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Shorter values ("true", "minio") would blank out ordinary words. No message quotes a secret on
# purpose: this list is the second line of defence, against text from libraries and servers.
_SHORTEST_SECRET = 6

_secrets: tuple[str, ...] = ()


def hide(secret: str | None) -> None:
    """Have `scrub` remove this value from now on."""
    global _secrets  # noqa: PLW0603 - replaced whole, so readers in other threads need no lock
    secret = (secret or "").strip()
    if len(secret) >= _SHORTEST_SECRET and secret not in _secrets:
        _secrets = tuple(sorted({*_secrets, secret, quote(secret, safe="")}, key=len, reverse=True))


def hide_environment(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        if _SECRET_NAME.search(name) and not name.upper().endswith(
            ("_FILE", "_DIR", "_PATH", "_CREDENTIALS")
        ):
            hide(value)


def redact_url(text: str) -> str:
    """Drop the user, password and query of every URL in `text`: any of them may be a credential."""
    return _QUERY.sub(r"\1", _USERINFO.sub(r"\1", text))


def printable(text: str) -> str:
    """Escape what could forge a log line or drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def scrub(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "***")
    return printable(redact_url(text))
