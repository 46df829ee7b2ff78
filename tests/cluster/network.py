"""The way from the API server to a Service, in a cluster with no pod network.

The API server sends that traffic through a tunnel, as it does on GKE. The tunnel ends at the Service's
replicas on loopback, so the chart is installed unchanged and its certificate must name the real Service.
"""

import contextlib
import itertools
import json
import select
import socket
import socketserver
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path


class Services(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, path: str) -> None:
        super().__init__(path, _Tunnel)
        # By a Service's IP:PORT, the loopback ports of its ready replicas.
        self.endpoints: dict[str, list[int]] = {}
        self._turns = itertools.count()

    def connect(self, address: str) -> socket.socket:
        if not (ports := self.endpoints.get(address)):
            raise ConnectionRefusedError(address)
        return socket.create_connection(("127.0.0.1", ports[next(self._turns) % len(ports)]))


class _Tunnel(socketserver.StreamRequestHandler):
    server: Services

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            _, address, _ = self.rfile.readline().decode().split()
            while self.rfile.readline().strip():
                pass
            with self.server.connect(address) as replica:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                self._relay({self.connection: replica, replica: self.connection})

    def _relay(self, peers: dict[socket.socket, socket.socket]) -> None:
        while True:
            for source in select.select(list(peers), [], [])[0]:
                if not (data := source.recv(2**16)):
                    return
                peers[source].sendall(data)


@contextlib.contextmanager
def serve(configuration: Path) -> Iterator[Services]:
    """Start the tunnel, and write the API server's egress configuration for it."""
    # A socket's path is limited to about 100 bytes, which pytest's directories can exceed.
    with tempfile.TemporaryDirectory() as folder, Services(f"{folder}/socket") as services:
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": f"{folder}/socket"}}}
        selector = {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        }
        configuration.write_text(json.dumps(selector))
        threading.Thread(target=services.serve_forever, daemon=True).start()
        try:
            yield services
        finally:
            services.shutdown()
