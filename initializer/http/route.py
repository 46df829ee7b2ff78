"""Configures libcurl to reach one origin, and turns its result codes into our errors."""

import ipaddress
import re
import socket
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pycurl

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.http.origin import Origin
from initializer.http.proxy import Proxy
from initializer.http.tls import NotTls, Tls

# libcurl returns after a fixed number of reads, so their size bounds what one call delivers.
_READ_BYTES = 32 * 2**10
_DNS_CACHE_SECONDS = 60.0
# CURLE_PROXY of libcurl-errors(3), which pycurl does not name.
_E_PROXY = 97
_CONNECT_ERRORS = (
    pycurl.E_COULDNT_CONNECT,
    pycurl.E_OPERATION_TIMEDOUT,
    pycurl.E_SSL_CONNECT_ERROR,
    _E_PROXY,
)
_NOT_TLS = re.compile("wrong version number|packet length too long|record layer failure")


@dataclass(frozen=True, eq=False)
class HttpRoute:
    """How one HTTP client reaches one origin: directly or through a proxy, and with which certificates."""

    origin: Origin
    proxy: Proxy | None
    tls: Tls
    settings: Settings
    # Set when the client is closed.
    closed: threading.Event

    @property
    def _first_hop(self) -> Origin:
        return self.proxy.origin if self.proxy else self.origin

    @cached_property
    def target_prefix(self) -> str:
        """What precedes the path in a request line. An HTTP proxy takes whole URLs for plain requests."""
        relayed = self.proxy and self.proxy.origin.scheme.startswith("http") and self.origin.scheme == "http"
        return str(self.origin).removesuffix(":80") if relayed else ""

    def new_handles(self) -> tuple[pycurl.Curl, pycurl.CurlMulti]:
        """An easy handle that is configured for this route, and a multi handle to run it in."""
        options = self._options()
        if "https" in (self.origin.scheme, self._first_hop.scheme):
            options |= self._tls_options()
        try:
            curl, multi = pycurl.Curl(), pycurl.CurlMulti()
        except pycurl.error:
            raise BadConfig(
                "libcurl has run out of memory or file descriptors",
                "raise the limit on open files (ulimit -n) or on memory, or lower STORAGE_CONNECTIONS.",
            ) from None
        for option, value in options.items():
            encoded = value.encode(errors="surrogateescape") if isinstance(value, str) else value
            try:
                curl.setopt(option, encoded)
            except (pycurl.error, TypeError, ValueError):  # Its text may quote a password.
                raise BadConfig(f"libcurl refuses option {option}", "check the URI and the proxy.") from None
        return curl, multi

    def _options(self) -> dict[int, Any]:
        proxy, hop = self.proxy, self._first_hop
        options: dict[int, Any] = {
            pycurl.URL: str(self.origin),
            pycurl.NOSIGNAL: 1,
            # HTTP/2 costs more CPU for each byte, and parts need connections of their own anyway.
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.BUFFERSIZE: _READ_BYTES,
            pycurl.CONNECTTIMEOUT_MS: min(max(1, int(self.settings.connect_timeout * 1000)), 2**31 - 1),
            # Both are set even if empty, or libcurl would read the process's own variables.
            pycurl.PROXY: str(proxy.origin) if proxy else "",
            pycurl.NOPROXY: "",
        }
        if proxy and proxy.user:
            options |= {pycurl.PROXYUSERNAME: proxy.user, pycurl.PROXYPASSWORD: proxy.password}
        if addresses := _dns_cache.addresses(hop.host):
            options[pycurl.RESOLVE] = [f"{hop.host}:{hop.port}:{','.join(addresses)}"]
        return options

    def _tls_options(self) -> dict[int, Any]:
        tls, trusted = self.tls, self.tls.trust_store()
        options: dict[int, Any] = dict.fromkeys((pycurl.CAINFO_BLOB, pycurl.PROXY_CAINFO_BLOB), trusted.pem)
        # If no directory were named, libcurl would trust its default one.
        options |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH), trusted.directory or "/dev/null")
        if tls.client_cert:
            options |= {pycurl.SSLCERT: tls.client_cert, pycurl.KEYPASSWD: ""}
            if tls.client_key:
                options[pycurl.SSLKEY] = tls.client_key
        if not tls.verify:
            checks = (pycurl.SSL_VERIFYPEER, pycurl.SSL_VERIFYHOST)
            options |= dict.fromkeys((*checks, pycurl.PROXY_SSL_VERIFYPEER, pycurl.PROXY_SSL_VERIFYHOST), 0)
        return options

    def proxy_error(self, reason: str) -> Denied:
        """The error for a proxy that refuses to connect us."""
        proxy = self.proxy
        return Denied(
            f"{proxy or 'a proxy on the way'} refused a connection to {self.origin.host} ({reason})",
            f"give its user and password in {proxy.variable if proxy else 'HTTPS_PROXY'}, "
            "have it allow that host, or list the host in NO_PROXY.",
        )

    def error_for(self, url: Url, code: int, text: str) -> InitializerError:
        """The error that libcurl's result code and error text stand for."""
        through = f" through {self.proxy}" if self.proxy else ""
        address = f"{self.origin}{through}"
        if code == _E_PROXY and re.search("reject|authenticat", text):
            return self.proxy_error(text)
        if code in _CONNECT_ERRORS and not _NOT_TLS.search(text):
            _dns_cache.forget(self._first_hop.host)
            return Transient(f"cannot connect to {address}: {text}")
        if code == pycurl.E_URL_MALFORMAT:
            return BadConfig(
                f"{address} is not a valid HTTP address", "write it as https://host[:port]/path."
            )
        return self._tls_error(address, code, text) or Transient(
            f"the connection to {url}{through} failed: {text}"
        )

    def _tls_error(self, address: str, code: int, text: str) -> InitializerError | None:
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            return Denied(
                f"the certificate of {address} is not trusted ({text})",
                "name its CA in AWS_CA_BUNDLE or SSL_CERT_FILE, and use a host name that it was issued for.",
            )
        if code == pycurl.E_SSL_CERTPROBLEM or (
            code == pycurl.E_BAD_FUNCTION_ARGUMENT and self.tls.client_cert
        ):
            return BadConfig(
                f"the client certificate cannot be loaded ({text})",
                "give a PEM certificate and its unencrypted key.",
            )
        if code == pycurl.E_SSL_CACERT_BADFILE:
            return BadConfig(
                f"the system's CA bundle cannot be loaded ({text})", "repair the image's CA certificates."
            )
        if code == pycurl.E_SSL_CONNECT_ERROR:
            fix = "use an http:// endpoint (for S3, or S3_USE_HTTPS=0)"
            if self.proxy and self.proxy.origin.scheme == "https":
                fix = f"write {self.proxy.variable} with http://, or {fix}"
            return NotTls(f"{address} does not speak TLS", f"{fix}.")
        return None


class _DnsCache:
    """Resolves each host once, however many connections go to it.

    libcurl's own resolver starts a thread for each lookup, which a low thread limit would refuse.
    """

    def __init__(self) -> None:
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._known: dict[str, tuple[float, deque[str]]] = {}

    def addresses(self, host: str) -> list[str]:
        """The host's addresses, if it needs a lookup. Each call starts with another, to spread the load."""
        if _needs_no_lookup(host):
            return []
        with self._locks[host]:
            expiry, found = self._known.get(host, (0.0, deque()))
            if not found or time.monotonic() > expiry:
                found = deque(_resolve(host))
                self._known[host] = time.monotonic() + _DNS_CACHE_SECONDS, found
            addresses = list(found)
            found.rotate()
        return addresses

    def forget(self, host: str) -> None:
        """Drop a host after a failed connection, as it may have moved."""
        self._known.pop(host, None)


_dns_cache = _DnsCache()


def _needs_no_lookup(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return True


def _resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise BadConfig(f"{host!r} is not a valid host name", "correct the URI or the endpoint.") from None
    except OSError as error:
        raise Transient(f"cannot connect to {host}: {error.strerror or error}") from None
    return [f"[{entry[4][0]}]" if entry[0] == socket.AF_INET6 else str(entry[4][0]) for entry in found]
