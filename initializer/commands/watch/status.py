"""`--listen`: readiness and Prometheus metrics."""

import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.exposition import choose_encoder

from initializer.core.errors import BadConfig
from initializer.core.manifest import Manifest

_PREFIX = "storage_initializer"
_CLIENT_TIMEOUT = 10


class Status:
    def __init__(self, listen: str | None, current: Manifest | None, waiting: Callable[[], int]) -> None:
        self.registry = kept = CollectorRegistry()
        ProcessCollector(registry=kept)
        self._model = Gauge(
            f"{_PREFIX}_model_info", "The model in DEST.", ("digest", "revision"), registry=kept
        )
        self._last_success = Gauge(
            f"{_PREFIX}_last_success_timestamp_seconds",
            "When DEST was last seen to be current.",
            registry=kept,
        )
        self._failures = Counter(f"{_PREFIX}_failures", "Rounds that failed.", ("exit_code",), registry=kept)
        self._updates = Counter(f"{_PREFIX}_updates", "Changes of the model in DEST.", registry=kept)
        self._bytes = Counter(f"{_PREFIX}_fetched_bytes", "Bytes from the store or the cache.", registry=kept)
        Gauge(f"{_PREFIX}_notifications_waiting", "Calls not yet accepted.", registry=kept).set_function(
            waiting
        )
        self.is_ready = False
        if current:
            self.show(current, changed=False)
        if listen:
            _serve(listen, self)

    def show(self, manifest: Manifest, *, changed: bool) -> None:
        self._model.clear()
        self._model.labels(manifest.digest, manifest.revision or "").set(1)
        self._updates.inc(changed)
        self.is_ready = True

    def succeeded(self) -> None:
        self._last_success.set_to_current_time()

    def failed(self, exit_code: int) -> None:
        self._failures.labels(exit_code).inc()

    def count_bytes(self, size: int) -> None:
        self._bytes.inc(size)


def _serve(listen: str, status: Status) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = _CLIENT_TIMEOUT

        def do_GET(self) -> None:
            code, kind, body = 404, "text/plain", b"try /ready or /metrics\n"
            if (path := self.path.partition("?")[0]) == "/ready":
                code, body = (200, b"ready\n") if status.is_ready else (503, b"no model yet\n")
            elif path == "/metrics":
                encode, kind = choose_encoder(self.headers.get("accept", ""))
                code, body = 200, encode(status.registry)
            self.send_response(code)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    host, _, port = listen.rpartition(":")
    every_address = not host and socket.has_dualstack_ipv6()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if every_address or host.startswith("[") else socket.AF_INET

        def server_bind(self) -> None:
            if every_address:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            # HTTPServer's own would also look up this machine's name.
            socketserver.TCPServer.server_bind(self)

        def handle_error(self, *_: object) -> None:
            """A probe that hangs up early is no fault of ours, and the default prints a traceback."""

    try:
        server = Server((host.strip("[]"), int(port)), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise BadConfig(
            f"cannot listen on {listen}: {error}", "set --listen to a free [HOST]:PORT."
        ) from None
