"""An HTTPS_PROXY that plays cloud hosts on loopback, so that a client can keep its real host names.

    with Tunnel({"acct.blob.core.windows.net": azurite.url}) as tunnel:
        run(uri, dest, env=tunnel.env())

It ends TLS itself, with a certificate for the routed names, and passes the plain bytes to a loopback port.
Every other host is refused and noted in `refused`, so it is also a fence: with no routes, nothing gets out.
"""

import contextlib
import functools
import select
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

import trustme

from tests.support import certificates, wire


@functools.cache
def _authority() -> tuple[trustme.CA, Path]:
    """The CA, and a bundle that holds the loopback CA too."""
    authority, loopback = trustme.CA(), certificates.loopback().ca
    bundle = loopback.parent / "tunnel" / "bundle.pem"
    bundle.parent.mkdir()
    bundle.write_bytes(authority.cert_pem.bytes() + loopback.read_bytes())
    return authority, bundle


class Tunnel(wire.Listener):
    def __init__(self, routes: Mapping[str, str] | None = None) -> None:
        """`routes` maps a host name to the http://127.0.0.1:PORT that answers for it."""
        self.routes = dict(routes or {})
        self.refused: list[str] = []
        self._authority, self.bundle = _authority()
        super().__init__()

    def env(self) -> dict[str, str]:
        return {
            "HTTPS_PROXY": self.url,
            "HTTP_PROXY": self.url,
            "NO_PROXY": "127.0.0.1,localhost",
            "SSL_CERT_FILE": str(self.bundle),
            "REQUESTS_CA_BUNDLE": str(self.bundle),
        }

    def handle(self, request: wire.Request, client: socket.socket) -> bool:
        host = request.target.rpartition(":")[0]
        if request.method != "CONNECT" or host not in self.routes:
            self.refused.append(host if request.method == "CONNECT" else request.target)
            client.sendall(wire.head(403, {"content-length": 0}))
            return False
        client.sendall(wire.head(200, {}))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(host).configure_cert(context)
        with (
            context.wrap_socket(client.dup(), server_side=True) as secure,
            socket.create_connection(("127.0.0.1", urlsplit(self.routes[host]).port)) as upstream,
            contextlib.suppress(OSError),
        ):
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _relay(secure, upstream)
        return False


def _relay(secure: ssl.SSLSocket, upstream: socket.socket) -> None:
    while True:
        for side in [secure] if secure.pending() else select.select([secure, upstream], [], [])[0]:
            if not (data := side.recv(2**18)):
                return
            (upstream if side is secure else secure).sendall(data)
