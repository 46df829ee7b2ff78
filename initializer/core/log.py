"""The logger, and the formatting and redaction of messages.

Our own messages hold addresses only as `Url`, which cannot print a secret. `redact` is the second line of
defence, against secrets that a library or a server has echoed. Never apply it to stored data, since a value
that looks secret can also be part of a model's name.
"""

import logging
import re
import threading
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from initializer.core.urls import QUOTES, Url


def abbreviate_list(items: Iterable[object], most: int = 10, separator: str = ", ") -> str:
    """Join the first few items and count the rest, so that a message stays readable."""
    every = list(items)
    hidden = len(every) - most
    return separator.join(map(str, every[:most])) + (f" and {hidden} more" if hidden > 0 else "")


def human_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


_SECRET_NAME = re.compile(r"SECRET|TOKEN(?!I[SZ]ER)|PASS|_KEY$|CONNECTION_STRING|_SAS_URL$", re.I)
_PUBLIC_NAME = re.compile(r"_(FILE|DIR|PATH|CREDENTIALS)$", re.I)
_USERINFO = re.compile(r"(?<!models)(?<!mlflow)(://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*[^\s'\".,:;)]", re.I)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")
# Shorter values ("true", "minio") would blank out ordinary words.
_MIN_SECRET_CHARACTERS = 6
# `watch` is handed new tokens for months, and the oldest have long expired.
_MAX_TOKENS = 1000

_mutex = threading.Lock()
_lasting_secrets: set[str] = set()
_tokens: dict[str, None] = {}


def register_secret(secret: str | None, *, lasting: bool = False) -> None:
    """Have `redact` remove this value. Unless it is `lasting`, it is forgotten after many newer ones."""
    secret = (secret or "").strip()
    if len(secret) < _MIN_SECRET_CHARACTERS:
        return
    # A server may escape the quotes that an env file has left around it.
    bare = secret.strip(QUOTES)
    bare = bare if len(bare) >= _MIN_SECRET_CHARACTERS else secret
    with _mutex:
        for spelling in (secret, bare, quote(secret, safe="", errors="replace")):
            if lasting:
                _lasting_secrets.add(spelling)
            else:
                _tokens[spelling] = _tokens.pop(spelling, None)
        while len(_tokens) > _MAX_TOKENS:
            del _tokens[next(iter(_tokens))]


def register_secret_variables(env: Mapping[str, str]) -> None:
    """Register the value of each variable whose name suggests a secret."""
    for name, value in env.items():
        if _SECRET_NAME.search(name) and not _PUBLIC_NAME.search(name):
            register_secret(value, lasting=True)


def parse_user_url(text: str) -> Url:
    """Parse an address that the user gave, and hide its secrets in case a server repeats them."""
    url = Url.typed(text)
    for secret in url.secrets:
        register_secret(secret, lasting=True)
    return url


def printable(text: str) -> str:
    """Escape what could forge a log line or drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def redact(text: str) -> str:
    """Return the text without known secrets, the credentials and queries of URLs, or control characters."""
    # This takes no mutex, as a signal handler logs too. Copying a set or a dict is atomic.
    found = [secret for secret in (*_lasting_secrets.copy(), *_tokens.copy()) if secret in text]
    for secret in sorted(found, key=len, reverse=True):
        text = text.replace(secret, "***")
    # A library may quote an address that never passed through `Url`.
    return printable(_QUERY.sub(r"\1", _USERINFO.sub(r"\1", text)))


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


# The command gives it a handler. A program that imports us brings its own.
log = logging.getLogger("initializer")
log.addFilter(_scrub_record)
log.addHandler(logging.NullHandler())
