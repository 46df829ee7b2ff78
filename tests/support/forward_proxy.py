"""What HTTP_PROXY and HTTPS_PROXY name: a forward proxy, here one that reaches only loopback.

with ForwardProxy() as gateway:
    run(uri, dest, env=env | {"HTTPS_PROXY": gateway.url}).ok()
    assert gateway.requests[0].method == "CONNECT"
"""

import base64
import contextlib
import socket
import threading
from urllib.parse import urlsplit

from tests.support import wire
from tests.support.wire import Request


class ForwardProxy(wire.Listener):
    def __init__(self, credentials: str | None = None) -> None:
        """`credentials` is the "user:password" that it demands, if any."""
        self._authorization = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        super().__init__()

    def handle(self, request: Request, client: socket.socket) -> bool:
        tunnel = request.method == "CONNECT"
        url = urlsplit(f"//{request.target}" if tunnel else request.target)
        if self._authorization and request.headers.get("proxy-authorization") != self._authorization:
            return _refuse(request, client, 407)
        if not url.port or not (url.hostname == "127.0.0.1" or f".{url.hostname}".endswith(".localhost")):
            return _refuse(request, client, 403)
        with socket.create_connection(("127.0.0.1", url.port)) as upstream:
            if tunnel:
                client.sendall(wire.head(200, {}))
                threading.Thread(target=_relay, args=(client, upstream), daemon=True).start()
            else:
                upstream.sendall(_for_the_origin(request))
                upstream.shutdown(socket.SHUT_WR)
                _relay_reply_head(upstream, client)
            _relay(upstream, client)
        return False


def _refuse(request: Request, client: socket.socket, status: int) -> bool:
    request.status = status
    client.sendall(wire.head(status, {"content-length": 0, "connection": "close"}))
    return False


def _for_the_origin(request: Request) -> bytes:
    target = "/" + request.target.split("/", 3)[3]
    headers = [f"{name}: {value}" for name, value in request.headers.items() if not name.startswith("proxy-")]
    return (
        "\r\n".join([f"{request.method} {target} HTTP/1.1", *headers, "", ""]).encode("latin-1")
        + request.body
    )


def _relay_reply_head(upstream: socket.socket, client: socket.socket) -> None:
    """Tell the client that this connection serves one request."""
    received = b""
    while b"\r\n" not in received and (data := upstream.recv(2**16)):
        received += data
    client.sendall(received.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))


def _relay(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class SocksProxy(wire.Listener):
    """A SOCKS5 proxy that demands a login, and takes every host name for loopback."""

    def __init__(self, credentials: str) -> None:
        self._credentials = credentials.encode()
        self.hosts: list[str] = []
        super().__init__()

    def _serve(self, client: socket.socket) -> None:
        with client, client.makefile("rb") as stream, contextlib.suppress(OSError):

            def counted(after: int) -> bytes:
                return stream.read(stream.read(after + 1)[-1])

            counted(1)
            client.sendall(b"\x05\x02")
            accepted = counted(1) + b":" + counted(0) == self._credentials
            client.sendall(bytes([1, not accepted]))
            if accepted:
                self.hosts.append(counted(4).decode())
                with socket.create_connection(("127.0.0.1", int.from_bytes(stream.read(2)))) as upstream:
                    client.sendall(b"\x05\x00\x00\x01" + bytes(6))
                    threading.Thread(target=_relay, args=(client, upstream), daemon=True).start()
                    _relay(upstream, client)
