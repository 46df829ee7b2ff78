"""Pooled HTTP/1.1 connections, with proxies and redirects."""

import base64
import contextlib
import http.client
import re
import socket
import ssl
import threading
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.core.version import __version__
from initializer.net.proxy import proxy_for
from initializer.net.reply import Reply
from initializer.net.response import Response, broken
from initializer.net.tls import NotTls, Tls

REDIRECTS = (301, 302, 303, 307, 308)

_MOST_REDIRECTS = 10
_DEFAULT_HEADERS = {"user-agent": f"storage-initializer/{__version__}"}
# Any other header may be a credential, so only these follow a redirect to another origin.
_HARMLESS_HEADERS = frozenset(
    {"range", "if-range", "if-match", "if-unmodified-since", "accept", "accept-encoding"}
)
_URL_PUNCTUATION = "/?%:@!$&'()*+,;=[]~"
_NEEDS_QUOTING = re.compile(f"[^A-Za-z0-9_.{re.escape(_URL_PUNCTUATION)}-]")
_ROOT_AND_TARGET = re.compile(r"((?:\w+://[^/?#]*)?)([^#]*)")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


def origin_of(url: Url | str) -> Origin:
    try:
        parts = urlsplit(Url(url).reveal())
        if parts.scheme in ("http", "https") and parts.hostname:
            return Origin(
                parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
            )
    except ValueError:
        pass
    raise BadConfig(f"{Url(url)} is not a valid HTTP address", "write it as https://host[:port]/path.")


_origin_of_root = lru_cache(maxsize=64)(origin_of)


def _split(url: str) -> tuple[Origin, str, str]:
    """Also the host and port as written, and the request's target. urlsplit is slow for every request."""
    root, path = _ROOT_AND_TARGET.match(url).groups()  # type: ignore[union-attr]
    target = quote(path, _URL_PUNCTUATION) if _NEEDS_QUOTING.search(path) else path
    authority = root.rpartition("/")[2].rpartition("@")[2]
    return _origin_of_root(root or url), authority, target if target.startswith("/") else f"/{target}"


def basic_auth(user: str, password: str) -> str:
    token = base64.b64encode(f"{user}:{password}".encode()).decode()
    hide(password)
    hide(token)
    return f"Basic {token}"


class _Connection(NamedTuple):
    http: http.client.HTTPConnection
    # Set for plain HTTP through a proxy, which takes whole URLs and its credentials on each request.
    proxy_headers: dict[str, str] | None


class Transport:
    """Thread-safe. Makes one attempt: a network failure is Transient, and any status is returned."""

    def __init__(self, env: Environment, settings: Settings, tls: Tls) -> None:
        self._env = env
        self._settings = settings
        self._tls = tls
        self._ssl: ssl.SSLContext | None = None
        self._lock = threading.Lock()
        self._idle: dict[Origin, list[_Connection]] = {}
        self._busy: set[socket.socket] = set()
        self._closed = False

    def request(
        self,
        method: str,
        url: Url | str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        follow_redirects: bool = True,
    ) -> Response:
        """The caller closes the response. `url` is already percent-encoded."""
        url = Url(url).reveal()
        sent = _DEFAULT_HEADERS | {name.lower(): value for name, value in (headers or {}).items()}
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._send(method, url, sent, body)
            if not (follow_redirects and response.status in REDIRECTS and "location" in response.headers):
                return response
            response.error_text()
            target = urljoin(url, quote(response.headers["location"], _URL_PUNCTUATION + "#", "latin-1"))
            if origin_of(target) != origin_of(url):
                sent = _DEFAULT_HEADERS | {name: sent[name] for name in sent.keys() & _HARMLESS_HEADERS}
            if response.status == 303 and method != "HEAD":
                method, body = "GET", None
            url = target
        raise BadConfig(f"{url} redirects more than {_MOST_REDIRECTS} times", "give the final address.")

    def _send(self, method: str, url: str, headers: dict[str, str], body: bytes | None) -> Response:
        origin, authority, target = _split(url)
        while True:
            with self._lock:
                pooled = idle.pop() if (idle := self._idle.get(origin)) else None
            connection = pooled or self._connect(origin)
            stream = connection.http.sock
            release = partial(self._release, origin, connection, stream)
            with self._lock:
                self._busy.add(stream)
            try:
                if self._closed:
                    raise Cancelled
                if connection.proxy_headers is None:
                    connection.http.request(method, target, body, headers)
                else:
                    absolute = f"http://{authority}{target}"
                    connection.http.request(method, absolute, body, headers | connection.proxy_headers)
                # http.client closes its socket after "Connection: close", but the reply's own
                # reference keeps the descriptor open until the reply is closed.
                reply = connection.http.getresponse()
            except (OSError, http.client.HTTPException) as error:
                release(False)
                if pooled and not isinstance(error, TimeoutError):
                    continue  # The server closed it while it was idle, which is no failure.
                raise broken(url, error) from None
            except ValueError:
                release(False)
                raise BadConfig(
                    f"a header for {url} holds characters that HTTP forbids",
                    "remove line breaks and non-ASCII text from its credentials and headers.",
                ) from None
            except Cancelled:
                release(False)
                raise
            log.debug("%s %s: %d", method, url, reply.status)
            assert isinstance(reply, Reply)
            return Response(url, reply, stream, release)

    def _connect(self, origin: Origin) -> _Connection:
        host, port = origin.host, origin.port
        proxy_headers: dict[str, str] | None = None
        if proxy := proxy_for(self._env, *origin):
            _, host, port = origin_of(proxy)
            parts, proxy_headers = urlsplit(proxy), {}
            if parts.username:
                credentials = basic_auth(unquote(parts.username), unquote(parts.password or ""))
                proxy_headers["Proxy-Authorization"] = credentials
        timeout = self._settings.connect_timeout
        connection: http.client.HTTPConnection
        try:
            if origin.scheme == "https":
                connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._context())
                if proxy:
                    connection.set_tunnel(origin.host, origin.port, proxy_headers)
                    proxy_headers = None
            else:
                connection = http.client.HTTPConnection(host, port, timeout=timeout)
            connection.connect()
        except (http.client.InvalidURL, UnicodeError):
            raise BadConfig(
                f"{host!r} is not a valid host name", "correct the URI or the endpoint."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise _cannot_connect(origin, error, proxied=bool(proxy)) from None
        connection.response_class = Reply
        connection.sock.settimeout(self._settings.read_timeout)
        return _Connection(connection, proxy_headers)

    def _context(self) -> ssl.SSLContext:
        with self._lock:
            self._ssl = self._ssl or self._tls.context()
            return self._ssl

    def _release(
        self, origin: Origin, connection: _Connection, stream: socket.socket, reusable: bool
    ) -> None:
        with self._lock:
            self._busy.discard(stream)
            if reusable and not self._closed:
                self._idle.setdefault(origin, []).append(connection)
                return
        connection.http.close()

    def close(self) -> None:
        """Close idle connections, and break the reads that are under way."""
        with self._lock:
            self._closed = True
            for stream in self._busy:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(stream, socket.SHUT_RDWR)
            for connections in self._idle.values():
                for connection in connections:
                    connection.http.close()
            self._idle.clear()


def _cannot_connect(origin: Origin, error: Exception, *, proxied: bool) -> InitializerError:
    address = f"{origin.scheme}://{origin.host}:{origin.port}" + (" through the proxy" if proxied else "")
    if isinstance(error, ssl.SSLCertVerificationError):
        return Denied(
            f"the certificate of {address} is not trusted ({error.verify_message})",
            "name its CA in AWS_CA_BUNDLE or SSL_CERT_FILE, and use a host name that it was issued for.",
        )
    if isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return NotTls(f"{address} does not speak TLS", "use an http:// endpoint (for S3, or S3_USE_HTTPS=0).")
    if str(error).startswith(("Tunnel connection failed: 403", "Tunnel connection failed: 407")):
        return Denied(f"the proxy refused a connection to {origin.host}", "check HTTPS_PROXY and NO_PROXY.")
    return Transient(f"cannot connect to {address}: {getattr(error, 'strerror', None) or error}")
