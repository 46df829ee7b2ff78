"""Looks each host up once, however many connections go to it.

libcurl's own resolver starts a thread for each look-up, which a low thread limit would refuse.
"""

import contextlib
import ipaddress
import socket
import threading
import time
from collections import defaultdict, deque

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError, Transient
from initializer.http.origin import origin_of
from initializer.http.proxy import proxy_for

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


# One for the process, so that a look-up may begin before there is a transport.
known_names = NameCache()


def look_up_early(env: Environment, address: str) -> None:
    """Look the host or its proxy up in the background. A failure is left for a request to report."""

    def look_up(host: str) -> None:
        with contextlib.suppress(InitializerError):
            known_names.addresses(host)

    # RuntimeError means that the system has no thread to spare.
    with contextlib.suppress(InitializerError, RuntimeError):
        proxy = proxy_for(env, origin := origin_of(address))
        if not _needs_no_lookup(host := (proxy.origin if proxy else origin).host):
            threading.Thread(target=look_up, args=(host,), daemon=True).start()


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
