"""A proxy that answers under the clouds' own host names, and records which of them a client asks for.

    with FaultProxy(stand_in) as s3, CloudProxy({"*.amazonaws.com": s3.url}) as cloud:
        run(uri, dest, env=cloud.env()).ok()                  # the proxy variables, and trust in its CA
        assert cloud.take_hosts() == {"models.s3.eu-west-1.amazonaws.com"}

It ends TLS with a test CA, and connects only to the loopback servers in its routes, which see the Host header
unchanged. Any other host gets 403 and is noted in `refused`, as behind an egress allow-list.
"""

import base64
import contextlib
import http.client
import socket
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from tests.support import wire
from tests.support.tunnel import Tunnel


class CloudProxy(Tunnel):
    def __init__(self, routes: Mapping[str, str], credentials: str | None = None) -> None:
        """`routes` maps host patterns to http://127.0.0.1:PORT, and the first that matches wins.

        `credentials` is the "user:password" that the proxy demands, if any.
        """
        self._patterns = dict(routes)
        self._authorization = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self._hosts: set[str] = set()
        super().__init__()

    def proxy_env(self) -> dict[str, str]:
        """As `env`, but with no trust in the proxy's CA, which is in the file `bundle`."""
        return {name: value for name, value in self.env().items() if name.endswith("_PROXY")}

    def take_hosts(self) -> set[str]:
        """The hosts that were asked for since the last call, refused or not."""
        hosts, self._hosts = self._hosts, set()
        return hosts

    def handle(self, request: wire.Request, client: socket.socket) -> bool:
        tunnel = request.method == "CONNECT"
        host = urlsplit(f"//{request.target}" if tunnel else request.target).hostname or ""
        self._hosts.add(host)
        if self._authorization and request.headers.get("proxy-authorization") != self._authorization:
            client.sendall(wire.head(407, {"content-length": 0, "proxy-authenticate": "Basic"}))
            return False
        upstream = next((url for name, url in self._patterns.items() if fnmatchcase(host, name)), None)
        if upstream and not tunnel:
            client.sendall(_forward(request, urlsplit(upstream).port))
            return True
        if upstream:
            self.routes[host] = upstream
        return super().handle(request, client)


def _forward(request: wire.Request, port: int | None) -> bytes:
    """Pass a plain HTTP request to a loopback port, and return the whole reply."""
    headers = {name: value for name, value in request.headers.items() if not name.startswith("proxy-")}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(
            request.method, "/" + request.target.split("/", 3)[3], request.body or None, headers
        )
        reply = connection.getresponse()
        body = reply.read()
    fields = {
        name.lower(): value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"
    }
    return wire.head(reply.status, {"content-length": len(body)} | fields) + body
