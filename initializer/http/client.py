"""The HTTP client: it pools connections, chooses proxies and follows redirects."""

import base64
import resource
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote, urljoin

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Transient
from initializer.core.log import log, register_secret
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.core.version import __version__
from initializer.http.origin import URL_PUNCTUATION, Origin
from initializer.http.origin import origin_of as origin_of
from initializer.http.proxy import proxy_for
from initializer.http.request_body import RequestBody
from initializer.http.response import Response
from initializer.http.tls import Tls

if TYPE_CHECKING:
    from initializer.http.connection import HttpConnection
    from initializer.http.route import HttpRoute

REDIRECTS = (301, 302, 303, 307, 308)

_MAX_REDIRECTS = 10
_MAX_IDLE_CONNECTIONS = 80
# Idle connections may hold a fifth of the process's file descriptors, at three each.
_DESCRIPTORS_PER_IDLE_CONNECTION = 15
_DEFAULT_HEADERS = {"user-agent": f"storage-initializer/{__version__}", "accept-encoding": "identity"}
# Any other header may be a credential, so only these follow a redirect to another origin.
_HARMLESS_HEADERS = frozenset(
    {"range", "if-range", "if-match", "if-unmodified-since", "accept", "accept-encoding"}
)
# A redirect drops these as well, but they are no credentials, so error messages do not name them.
_PROTOCOL_HEADERS = frozenset({"user-agent", "content-type", "pragma", "git-protocol"})


def basic_auth(user: str, password: str) -> str:
    """The value of an Authorization header. The password is kept out of the log from then on."""
    token = base64.b64encode(f"{user}:{password}".encode(errors="surrogateescape")).decode()
    register_secret(password)
    register_secret(token)
    return f"Basic {token}"


class _IdleConnections:
    """One pool for the process, so that its bound holds however many sources and hosts a run has."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: list[HttpConnection] = []

    def take(self, route: "HttpRoute") -> "HttpConnection | None":
        with self._lock:
            for index in reversed(range(len(self._connections))):
                if self._connections[index].route is route:
                    return self._connections.pop(index)
        return None

    def release(self, connection: "HttpConnection") -> None:
        """Keep the connection if it can be reused, and close the oldest if the pool is then too large."""
        max_idle = min(
            _MAX_IDLE_CONNECTIONS,
            resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_PER_IDLE_CONNECTION,
        )
        surplus: HttpConnection | None = connection
        if connection.finish():
            with self._lock:
                if not connection.route.closed.is_set():
                    self._connections.append(connection)
                    surplus = self._connections.pop(0) if len(self._connections) > max_idle else None
        if surplus:
            surplus.close()

    def close(self) -> None:
        with self._lock:
            idle, self._connections = self._connections, []
        for connection in idle:
            connection.close()


_idle = _IdleConnections()


def release_idle_connections() -> None:
    """Close every client's idle connections, to free their buffers."""
    _idle.close()


class HttpClient:
    """Sends requests, from any thread, and never retries one.

    A network failure raises Transient, and a proxy's 407 raises Denied. Any other status is returned.
    """

    def __init__(self, env: Environment, settings: Settings, tls: Tls) -> None:
        self._env = env
        self._settings = settings
        self._tls = tls
        self._routes: dict[Origin, HttpRoute] = {}
        self._closed = threading.Event()

    def request(
        self,
        method: str,
        url: Url | str,
        headers: Mapping[str, str] | None = None,
        body: bytes | RequestBody | None = None,
        *,
        follow_redirects: bool = True,
        credentials_for: Callable[[Url], Mapping[str, str]] | None = None,
    ) -> Response:
        """Send a request, and return the response once its headers have arrived. The caller closes it.

        `url` is already percent-encoded. `credentials_for` gives the headers, in lower case, for another
        server that a redirect leads to.
        """
        url, cookies = Url(url), None
        dropped: set[str] = set()
        sent = _DEFAULT_HEADERS | {name.lower(): value for name, value in (headers or {}).items()}
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._send(method, url, cookies.added_to(url, sent) if cookies else sent, body)
            if not (follow_redirects and response.status in REDIRECTS and "location" in response.headers):
                if dropped:
                    response.dropped_headers = sorted(dropped - sent.keys() - _PROTOCOL_HEADERS)
                return response
            response.error_text()  # Drains the body, so that the connection can be reused.
            if response.set_cookies:
                from initializer.http.cookies import Cookies

                cookies = cookies or Cookies()
                cookies.keep(url, response.set_cookies)
            target = redirect_target(response)
            if not origin_of(url).shares_credentials_with(origin_of(target)):
                dropped |= sent.keys() - _HARMLESS_HEADERS
                sent = _DEFAULT_HEADERS | {name: sent[name] for name in sent.keys() & _HARMLESS_HEADERS}
                if credentials_for:
                    sent = {**sent, **credentials_for(target)}
            if response.status == 303 and method != "HEAD":
                method, body = "GET", None
            url = target
        raise BadConfig(f"{url} redirects more than {_MAX_REDIRECTS} times", "give the final address.")

    def _send(
        self, method: str, url: Url, headers: dict[str, str], body: bytes | RequestBody | None
    ) -> Response:
        if self._closed.is_set():
            raise Cancelled
        origin = origin_of(url)
        route = self._routes.get(origin) or self._new_route(origin)
        connection = _idle.take(route) or _new_connection(route)
        try:
            response = Response(url, connection.send(method, url, headers, body), connection, _idle.release)
            if response.length is None and "content-length" in response.headers:
                raise Transient(f"the response from {url} has a Content-Length that is no size")
        except BaseException:
            connection.close()
            raise
        log.debug("%s %s: %d", method, url, response.status)
        return response

    def _new_route(self, origin: Origin) -> "HttpRoute":
        from initializer.http.route import HttpRoute

        route = HttpRoute(origin, proxy_for(self._env, origin), self._tls, self._settings, self._closed)
        if (
            self._routes.setdefault(origin, route) is route
            and origin.scheme == "https"
            and not self._tls.verify
        ):
            log.warning("TLS certificates are not being verified for %s", origin.host)
        return self._routes[origin]

    def close(self) -> None:
        """Close idle connections, and break the reads that are under way."""
        self._closed.set()
        for route in list(self._routes.values()):
            while connection := _idle.take(route):
                connection.close()


def _new_connection(route: "HttpRoute") -> "HttpConnection":
    # libcurl takes 9 MiB, so only a run that sends a request imports it.
    from initializer.http.connection import HttpConnection

    return HttpConnection(route)


def redirect_target(response: Response) -> Url:
    """Where a response's Location header leads. A malformed one is not quoted, as it may hold a signature."""
    try:
        location = quote(response.headers.get("location", ""), URL_PUNCTUATION + "#", "latin-1")
        target = Url(urljoin(response.address.reveal(), location))
        origin_of(target)
    except (ValueError, BadConfig):
        raise BadConfig(
            f"{response.address} redirects to something that is not a valid HTTP address",
            "correct the server's redirect, or give the final address.",
        ) from None
    return target
