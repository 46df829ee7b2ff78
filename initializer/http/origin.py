"""Splits an HTTP address into its origin and its request target."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from initializer.core.errors import BadConfig
from initializer.core.urls import Url

URL_PUNCTUATION = "/?%:@!$&'()*+,;=[]~"

_NEEDS_QUOTING = re.compile(f"[^A-Za-z0-9_.{re.escape(URL_PUNCTUATION)}-]")
_BASE_AND_TARGET = re.compile(r"((?:\w+://[^/?#]*)?)([^#]*)")
_HOST = re.compile(r"[\w.-]+|[0-9a-f.]*:[0-9a-f:.]+(%\w+)?", re.ASCII)


class Origin(NamedTuple):
    """One server: a scheme, a host in ASCII, and a port."""

    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    def shares_credentials_with(self, other: "Origin") -> bool:
        """Whether `other` is the same server: this origin, or the TLS one that it would upgrade to."""
        upgrades = (self.port, 443) if (self.scheme, self.port) == ("http", 80) else (self.port,)
        return other == self or (other[:2] == ("https", self.host) and other.port in upgrades)


def origin_of(url: Url | str) -> Origin:
    """The origin of an http:// or https:// address. Any other raises BadConfig."""
    if origin := _parse_origin(_base_and_target(url)[0]):
        return origin
    raise BadConfig(f"{Url(url)} is not a valid HTTP address", "write it as https://host[:port]/path.")


def target_of(url: Url) -> str:
    """The path and query, which may hold secrets. Only what HTTP cannot carry is escaped."""
    target = _base_and_target(url)[1]
    if _NEEDS_QUOTING.search(target):
        try:
            target = quote(target, URL_PUNCTUATION, errors="surrogateescape")
        except UnicodeError:
            raise BadConfig(f"{url} holds a character that no URL can", "correct the address.") from None
    return target if target.startswith("/") else f"/{target}"


def _base_and_target(url: Url | str) -> tuple[str, ...]:
    """Split the address before its path. `urlsplit` is too slow to run for every request."""
    return _BASE_AND_TARGET.match(Url(url).reveal()).groups()  # type: ignore[union-attr]


@lru_cache(maxsize=64)
def _parse_origin(base: str) -> Origin | None:
    try:
        parts = urlsplit(base)
        host = parts.hostname or ""
        host = host if host.isascii() else host.encode("idna").decode()
        if parts.scheme in ("http", "https") and _HOST.fullmatch(host):
            return Origin(parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80))
    except ValueError:
        pass
    return None
