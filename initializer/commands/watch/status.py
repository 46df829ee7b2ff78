"""Reports the state of `watch`: readiness and Prometheus metrics on `--listen`, and failures in the log."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.exposition import choose_encoder

from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.manifest import Manifest

_PREFIX = "storage_initializer"
_CLIENT_TIMEOUT_SECONDS = 10

# Why the source, DEST and the server do not agree.
Reason = Literal["no_model", "wrong_model", "damaged", "uploading", "failing", "refused", "unanswered"]

# The listener has no authentication, so these quote nothing from the store or the server.
_EXPLANATIONS: dict[Reason, str] = {
    "no_model": "no model yet",
    "wrong_model": "the model in the destination is not known to be the one that was asked for",
    "damaged": "files of the model are missing, have changed, or are hidden by others",
    "uploading": "waiting for an upload to the source to end",
    "failing": "the last update failed, and the log says why",
    "refused": "the server has refused the newest version",
    "unanswered": "the server has not accepted the model yet",
}


class WatchStatus:
    """The metrics and the readiness that the listener serves. It is started if `listen` is given."""

    def __init__(self, listen: str | None, waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._model = Gauge(
            f"{_PREFIX}_model_info", "The model in DEST.", ("digest", "revision"), registry=registry
        )
        self._accepted = Gauge(
            f"{_PREFIX}_accepted_info",
            "The last model that the server accepted.",
            ("digest",),
            registry=registry,
        )
        self._reasons = Gauge(
            f"{_PREFIX}_out_of_sync",
            "Why the source, DEST and the server differ.",
            ("reason",),
            registry=registry,
        )
        self._last_success = Gauge(
            f"{_PREFIX}_last_success_timestamp_seconds",
            "When DEST was last seen to be current.",
            registry=registry,
        )
        self._failures = Counter(
            f"{_PREFIX}_failures", "Rounds that failed.", ("exit_code",), registry=registry
        )
        self.updates = Counter(f"{_PREFIX}_updates", "Changes of the model in DEST.", registry=registry)
        self.rollbacks = Counter(
            f"{_PREFIX}_rollbacks", "Refused versions taken out of DEST.", registry=registry
        )
        self.fetched = Counter(
            f"{_PREFIX}_fetched_bytes", "Bytes from the store or the cache.", registry=registry
        )
        Gauge(f"{_PREFIX}_notifications_waiting", "Calls not yet accepted.", registry=registry).set_function(
            waiting
        )
        self._shown: dict[Gauge, tuple[str, ...] | None] = {}
        # The status and body of /ready, in one value, as another thread reads it.
        self.readiness = (503, "")
        self.show(None, None, {"no_model"}, is_ready=False)
        if listen:
            _serve(listen, self)

    def show(
        self, manifest: Manifest | None, accepted: str | None, reasons: set[Reason], *, is_ready: bool
    ) -> None:
        """Update the readiness and the gauges."""
        self._set_info(self._model, (manifest.digest, manifest.revision or "") if manifest else None)
        self._set_info(self._accepted, (accepted,) if accepted else None)
        for reason in _EXPLANATIONS:
            self._reasons.labels(reason).set(reason in reasons)
        lines = "".join(f"{text}\n" for reason, text in _EXPLANATIONS.items() if reason in reasons)
        self.readiness = (200, f"ready\n{lines}") if is_ready else (503, lines)

    def _set_info(self, gauge: Gauge, labels: tuple[str, ...] | None) -> None:
        """Make an info gauge show only these labels. Leave it alone if they are unchanged."""
        if labels != self._shown.get(gauge):
            self._shown[gauge] = labels
            gauge.clear()
            if labels:
                gauge.labels(*labels).set(1)

    def succeeded(self) -> None:
        self._last_success.set_to_current_time()

    def failed(self, exit_code: int) -> None:
        self._failures.labels(exit_code).inc()


def _serve(listen: str, status: WatchStatus) -> None:
    class StatusHandler(BaseHTTPRequestHandler):
        timeout = _CLIENT_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            code, kind, body = 404, "text/plain", b"try /ready or /metrics\n"
            if (path := self.path.partition("?")[0]) == "/ready":
                code, text = status.readiness
                body = text.encode()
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

    class StatusServer(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if every_address or host.startswith("[") else socket.AF_INET

        def server_bind(self) -> None:
            if every_address:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            # HTTPServer's own would also look up this machine's name.
            socketserver.TCPServer.server_bind(self)

        def handle_error(self, *_: object) -> None:
            """Print no traceback when a probe hangs up early."""

    try:
        server = StatusServer((host.strip("[]"), int(port)), StatusHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise BadConfig(
            f"cannot listen on {listen}: {error}", "set --listen to a free [HOST]:PORT."
        ) from None


class FailureLog:
    """Counts every failure, and logs each only once for as long as it lasts."""

    def __init__(self, status: WatchStatus) -> None:
        self._status = status
        # By step, the exit code and the version of the failure that was logged last.
        self._logged: dict[str, tuple[int, str | None]] = {}

    def add(self, step: str, error: InitializerError, version: str | None = None, prefix: str = "") -> None:
        self._status.failed(error.exit_code)
        if self._logged.get(step) != (error.exit_code, version):
            self._logged[step] = (error.exit_code, version)
            details = {"exit_code": error.exit_code, "cause": error.cause, "fix": error.fix}
            log.error("%s%s", prefix, error, extra=details)

    def clear(self, step: str) -> None:
        self._logged.pop(step, None)

    @contextlib.contextmanager
    def catching(self, step: str) -> Iterator[None]:
        """Report an error in the block as a failure of `step`, and do not raise it."""
        try:
            yield
        except InitializerError as error:
            self.add(step, error)
        else:
            self.clear(step)
