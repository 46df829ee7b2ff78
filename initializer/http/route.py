"""Sets libcurl up for one origin, and says what its failures to get there mean."""

import contextlib
import re
import threading
from dataclasses import dataclass

import pycurl

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.http.libcurl import E_PROXY, Handle
from initializer.http.names import known_names
from initializer.http.origin import Origin
from initializer.http.proxy import Proxy
from initializer.http.tls import NotTls, Tls

# libcurl returns after a burst of 11 reads, which bounds what it holds in memory.
_READ_SIZE = 32 * 2**10
_NOT_TLS = re.compile("wrong version number|packet length too long|record layer failure")


@dataclass(frozen=True, eq=False)
class Route:
    """How one transport reaches one origin."""

    origin: Origin
    proxy: Proxy | None
    tls: Tls
    settings: Settings
    closed: threading.Event

    @property
    def first_hop(self) -> Origin:
        return self.proxy.origin if self.proxy else self.origin

    @property
    def target_prefix(self) -> str:
        """An HTTP proxy takes whole URLs for plain requests. Everything else takes only the path."""
        relayed = self.proxy and self.proxy.origin.scheme.startswith("http") and self.origin.scheme == "http"
        return str(self.origin).removesuffix(":80") if relayed else ""


def new_handle(route: Route) -> Handle:
    proxy, tls, hop = route.proxy, route.tls, route.first_hop
    addresses = known_names.addresses(hop.host)
    options: dict[int, int | str | None] = {
        pycurl.URL: str(route.origin),
        pycurl.NOSIGNAL: 1,
        # HTTP/2 costs more CPU for each byte, and parts need connections of their own anyway.
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.BUFFERSIZE: _READ_SIZE,
        pycurl.CONNECTTIMEOUT_MS: min(max(1, int(route.settings.connect_timeout * 1000)), 2**31 - 1),
        # Both are set even if empty, or libcurl would read the process's own variables.
        pycurl.PROXY: str(proxy.origin) if proxy else "",
        pycurl.NOPROXY: "",
    }
    if proxy and proxy.user:
        options |= {pycurl.PROXYUSERNAME: proxy.user, pycurl.PROXYPASSWORD: proxy.password}
    if tls.client_cert:
        options |= {pycurl.SSLCERT: tls.client_cert, pycurl.SSLKEY: tls.client_key, pycurl.KEYPASSWD: ""}
    if not tls.verify:
        checks = (pycurl.SSL_VERIFYPEER, pycurl.SSL_VERIFYHOST)
        options |= dict.fromkeys((*checks, pycurl.PROXY_SSL_VERIFYPEER, pycurl.PROXY_SSL_VERIFYHOST), 0)
    with contextlib.ExitStack() as on_failure:
        handle = on_failure.enter_context(contextlib.closing(Handle()))
        for option, value in options.items():
            handle.set(option, value.encode(errors="surrogateescape") if isinstance(value, str) else value)
        if addresses:
            handle.set_list(pycurl.RESOLVE, [f"{hop.host}:{hop.port}:{','.join(addresses)}".encode()])
        if "https" in (route.origin.scheme, hop.scheme):
            handle.trust(tls.bundle())
        on_failure.pop_all()
    return handle


def proxy_refusal(route: Route, answer: str) -> Denied:
    proxy = route.proxy
    return Denied(
        f"{proxy or 'a proxy on the way'} refused a connection to {route.origin.host} ({answer})",
        f"give its user and password in {proxy.variable if proxy else 'HTTPS_PROXY'}, "
        "have it allow that host, or list the host in NO_PROXY.",
    )


def explain(route: Route, url: Url, code: int, text: str) -> InitializerError:
    address = f"{route.origin} through {route.proxy}" if route.proxy else str(route.origin)
    if code == pycurl.E_PEER_FAILED_VERIFICATION:
        return Denied(
            f"the certificate of {address} is not trusted ({text})",
            "name its CA in AWS_CA_BUNDLE or SSL_CERT_FILE, and use a host name that it was issued for.",
        )
    if code == pycurl.E_SSL_CERTPROBLEM or (code == pycurl.E_BAD_FUNCTION_ARGUMENT and route.tls.client_cert):
        return BadConfig(
            f"the client certificate cannot be loaded ({text})",
            "give a PEM certificate and its unencrypted key.",
        )
    if code == pycurl.E_SSL_CONNECT_ERROR and _NOT_TLS.search(text):
        fix = "use an http:// endpoint (for S3, or S3_USE_HTTPS=0)"
        if route.proxy and route.proxy.origin.scheme == "https":
            fix = f"write {route.proxy.variable} with http://, or {fix}"
        return NotTls(f"{address} does not speak TLS", f"{fix}.")
    if code == pycurl.E_URL_MALFORMAT:
        return BadConfig(f"{address} is not a valid HTTP address", "write it as https://host[:port]/path.")
    if code in (
        pycurl.E_COULDNT_CONNECT,
        pycurl.E_OPERATION_TIMEDOUT,
        pycurl.E_SSL_CONNECT_ERROR,
        E_PROXY,
    ):
        known_names.forget(route.first_hop.host)
        return Transient(f"cannot connect to {address}: {text}")
    return Transient(
        f"the connection to {url}{f' through {route.proxy}' if route.proxy else ''} failed: {text}"
    )
