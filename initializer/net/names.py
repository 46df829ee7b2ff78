"""Looks each host up once, however many connections go to it.

libcurl's own resolver starts a thread for each look-up, which a low thread limit would refuse.
"""

import ipaddress
import socket
import threading
import time
from collections import defaultdict, deque

from initializer.core.errors import BadConfig, Transient

_SECONDS_KEPT = 60.0


class NameCache:
    def __init__(self) -> None:
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._known: dict[str, tuple[float, deque[str]]] = {}

    def addresses(self, host: str) -> list[str]:
        """Each call starts with another address, to spread the load. Empty if none needs looking up."""
        if _needs_no_lookup(host):
            return []
        with self._locks[host]:
            expiry, found = self._known.get(host, (0.0, deque()))
            if not found or time.monotonic() > expiry:
                found = deque(_look_up(host))
                self._known[host] = time.monotonic() + _SECONDS_KEPT, found
            addresses = list(found)
            found.rotate()
        return addresses

    def forget(self, host: str) -> None:
        """After a failed connection, as the host may have moved."""
        self._known.pop(host, None)


def _needs_no_lookup(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return True


def _look_up(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise BadConfig(f"{host!r} is not a valid host name", "correct the URI or the endpoint.") from None
    except OSError as error:
        raise Transient(f"cannot connect to {host}: {error.strerror or error}") from None
    return [f"[{entry[4][0]}]" if entry[0] == socket.AF_INET6 else str(entry[4][0]) for entry in found]
