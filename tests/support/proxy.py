"""A proxy that stands in front of any HTTP server, logs each request and injects faults.

    with FaultProxy(minio.url) as proxy:                  # give the command proxy.url or proxy.tls_url
        rule = proxy.add(Cut(at=5 * MIB), when=lambda request: request.method == "GET")
        proxy.add(Status(503, {"Retry-After": "1"}), times=3)
        proxy.add(Call(lambda request: overwrite_the_model()), when=is_download, skip=1)
        ...
        assert rule.hits == 1
        assert proxy.sent(is_download) < 2 * size

A rule fires once unless `times` says otherwise (`ALWAYS` for no limit), after letting `skip` matches go.
`at` is an offset in the object, not in the reply: it follows Content-Range, and a reply that does not
hold that byte, or that is an error, is no match. The Host header passes unchanged, so signatures hold.

With no upstream it is a stand-in server: `proxy.add(Call(answer), times=ALWAYS)`, where `answer` returns
a `Reply`, or pass `answer` itself as the upstream to have body faults apply to its replies as well.
"""

import http.client
import math
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tests.support import certificates, wire
from tests.support.wire import Reply, Request

ALWAYS = math.inf
Matcher = Callable[[Request], object]

_BLOCK = 2**16
_HOP_BY_HOP = ("connection", "keep-alive", "transfer-encoding")


@dataclass(frozen=True)
class Status:
    """Answer without asking the upstream."""

    code: int
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""


@dataclass(frozen=True)
class Reset:
    """Send RST in place of a reply."""


@dataclass(frozen=True)
class Lose:
    """Let the upstream act on the request, run `then`, and send RST in place of its reply."""

    then: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Delay:
    seconds: float


@dataclass(frozen=True)
class Call:
    """Run before forwarding. It may edit the request, block, or return a Reply to be sent instead."""

    function: Callable[[Request], object]


@dataclass(frozen=True)
class Rewrite:
    """Edit the upstream's whole reply in place. Content-Length follows the new body, except for HEAD."""

    function: Callable[[Request, Reply], object]


@dataclass(frozen=True)
class Cut:
    """Close the connection just before this byte."""

    at: int


@dataclass(frozen=True)
class Stall:
    """Go silent just before this byte (None: before the headers) until `proxy.release()`."""

    at: int | None = None


@dataclass(frozen=True)
class Flip:
    """Invert one bit of this byte."""

    at: int


@dataclass(frozen=True)
class Throttle:
    bytes_per_second: float


Fault = Status | Reset | Lose | Delay | Call | Rewrite | Cut | Stall | Flip | Throttle


def everything(request: Request) -> bool:
    return True


@dataclass
class Rule:
    fault: Fault
    when: Matcher
    times: float
    skip: int
    hits: int = 0


class FaultProxy(wire.Listener):
    def __init__(self, upstream: str | Callable[[Request], Reply] | None = None, port: int = 0) -> None:
        self.upstream = upstream
        self._rules: list[Rule] = []
        self._lock = threading.Lock()
        self._released = threading.Event()
        super().__init__(port)

    def add(self, fault: Fault, when: Matcher = everything, *, times: float = 1, skip: int = 0) -> Rule:
        rule = Rule(fault, when, times, skip)
        self._rules = [*self._rules, rule]
        return rule

    def remove(self, rule: Rule) -> None:
        self._rules = [other for other in self._rules if other is not rule]

    def seen(self, when: Matcher = everything) -> list[Request]:
        return [request for request in list(self.requests) if when(request)]

    def sent(self, when: Matcher = everything) -> int:
        """Bytes of body sent in successful replies."""
        return sum(request.sent for request in self.seen(when) if request.status in (200, 206))

    def release(self) -> None:
        """Let the replies that are stalled now go on."""
        stalled, self._released = self._released, threading.Event()
        stalled.set()

    def forget(self) -> None:
        """Empty the log. The rules stay."""
        self.requests = []

    def close(self) -> None:
        self._released.set()
        super().close()

    def _fire(self, request: Request, applies: Callable[[Fault], object]) -> Iterator[Fault]:
        for rule in self._rules:
            if not (applies(rule.fault) and rule.when(request)):
                continue
            with self._lock:
                if rule.skip:
                    rule.skip -= 1
                    continue
                if rule.hits >= rule.times:
                    continue
                rule.hits += 1
            yield rule.fault

    def handle(self, request: Request, client: socket.socket) -> bool:
        if len(request.body) < int(request.headers.get("content-length", 0)):
            return False  # The client has died. The upstream would wait for the rest of the body.
        released = self._released
        for fault in self._fire(request, _precedes_the_upstream):
            match fault:
                case Status(code, headers, body):
                    return self._send_whole(request, Reply(code, dict(headers), body), client)
                case Reset():
                    wire.reset(client)
                    return False
                case Delay(seconds):
                    self._closed.wait(seconds)
                case Stall():
                    released.wait()
                case Call(function) if isinstance(reply := function(request), Reply):
                    return self._send_whole(request, reply, client)
        if not isinstance(self.upstream, str):
            reply = self.upstream(request) if self.upstream else Reply(404)
            self._rewrite(request, reply, self._fire(request, _is_rewrite))
            return self._send(request, reply, _blocks(reply.body), client, released)
        connection = _connect(self.upstream)
        try:
            response = _forward(request, connection)
            reply = Reply(response.status, {name: response.getheader(name, "") for name in response.headers})
            for name in _HOP_BY_HOP:
                reply.headers.pop(name, None)
            blocks: Iterable[bytes] = iter(lambda: response.read1(_BLOCK), b"")
            if rewrites := list(self._fire(request, _is_rewrite)):
                reply.body = response.read()
                self._rewrite(request, reply, rewrites)
                blocks = _blocks(reply.body)
            return self._send(request, reply, blocks, client, released)
        finally:
            connection.close()

    def _rewrite(self, request: Request, reply: Reply, rewrites: Iterable[Fault]) -> None:
        for rewrite in rewrites:
            rewrite.function(request, reply)
        if request.method != "HEAD" or reply.body:
            reply.headers["content-length"] = str(len(reply.body))

    def _send_whole(self, request: Request, reply: Reply, client: socket.socket) -> bool:
        body = b"" if request.method == "HEAD" else reply.body
        request.status, request.sent = reply.status, len(body)
        client.sendall(wire.head(reply.status, {"content-length": len(reply.body)} | reply.headers) + body)
        return True

    def _send(
        self,
        request: Request,
        reply: Reply,
        blocks: Iterable[bytes],
        client: socket.socket,
        released: threading.Event,
    ) -> bool:
        request.status = reply.status
        for lost in self._fire(request, lambda fault: isinstance(fault, Lose)):
            lost.then()
            wire.reset(client)
            return False
        if request.method == "HEAD" or reply.status in (204, 304):
            client.sendall(wire.head(reply.status, reply.headers))
            return True
        # A Rewrite or an upstream function asks for a reply of no stated length with this header.
        if reply.headers.get("transfer-encoding"):
            reply.headers.pop("content-length", None)
        chunked = "content-length" not in reply.headers
        client.sendall(
            wire.head(reply.status, reply.headers | ({"transfer-encoding": "chunked"} if chunked else {}))
        )

        def write(data: bytes) -> None:
            if data:
                request.sent += len(data)
                client.sendall(wire.chunk(data) if chunked else data)

        match = re.match(r"bytes (\d+)", reply.headers.get("content-range", ""))
        start = int(match[1]) if match else 0
        throttles = list(self._fire(request, lambda fault: isinstance(fault, Throttle)))
        for block in blocks:
            span = range(start + request.sent, start + request.sent + len(block))
            faults = self._fire(request, _lies_in(span)) if reply.status < 300 else ()
            rest = block
            for fault in sorted(faults, key=lambda fault: fault.at):
                before = fault.at - start - request.sent
                write(rest[:before])
                rest = rest[before:]
                if isinstance(fault, Cut):
                    return False
                if isinstance(fault, Flip):
                    rest = bytes([rest[0] ^ 1]) + rest[1:]
                else:
                    released.wait()
            for throttle in throttles:
                self._closed.wait(len(block) / throttle.bytes_per_second)
            write(rest)
        if chunked:
            client.sendall(wire.chunk(b""))
        # If the upstream's body ended early, so must ours.
        return chunked or request.sent == int(reply.headers["content-length"])


def _precedes_the_upstream(fault: Fault) -> bool:
    return isinstance(fault, Status | Reset | Delay | Call) or fault == Stall(None)


def _is_rewrite(fault: Fault) -> bool:
    return isinstance(fault, Rewrite)


def _lies_in(span: range) -> Callable[[Fault], bool]:
    return lambda fault: isinstance(fault, Cut | Stall | Flip) and fault.at is not None and fault.at in span


def _blocks(body: bytes) -> Iterator[bytes]:
    return (body[start : start + _BLOCK] for start in range(0, len(body), _BLOCK))


def _connect(url: str) -> http.client.HTTPConnection:
    parts = urlsplit(url)
    if parts.scheme == "http":
        return http.client.HTTPConnection(parts.netloc, timeout=120)
    context = ssl.create_default_context()
    context.load_verify_locations(certificates.loopback().ca)
    return http.client.HTTPSConnection(parts.netloc, timeout=120, context=context)


def _forward(request: Request, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    connection.putrequest(request.method, request.target, skip_host=True, skip_accept_encoding=True)
    for name, value in request.headers.items():
        if name not in _HOP_BY_HOP:
            connection.putheader(name, value)
    connection.endheaders(request.body or None)
    return connection.getresponse()
