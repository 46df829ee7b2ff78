"""`shaper.py PORT UPSTREAM_PORT DELAY BYTES_PER_SECOND COUNTER_FILE`: a distant store, on loopback.

A TCP relay, so TLS runs from end to end. What the client sends is held for DELAY, which a request pays
once and a TLS handshake once more. Responses are paced for each connection, and moved by splice(2) so that
they never enter this process. COUNTER_FILE holds the bytes delivered so far.
"""

import contextlib
import fcntl
import mmap
import os
import select
import socket
import sys
import threading
import time
from collections import deque

PORT, UPSTREAM_PORT = map(int, sys.argv[1:3])
DELAY, RATE = map(float, sys.argv[3:5])
BLOCK = 2**18
# A response that this process was late in passing on may catch up by this many seconds.
CATCH_UP = 0.02

with open(sys.argv[5], "r+b") as counter_file:
    delivered = memoryview(mmap.mmap(counter_file.fileno(), 8)).cast("Q")
counting = threading.Lock()


class Connection:
    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self.response_is_new = True

    def carry_requests(self) -> None:
        held: deque[tuple[float, bytes]] = deque()
        readable = select.poll()
        readable.register(self.client, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                wait = held[0][0] - time.monotonic() if held else None
                if wait is not None and wait < 0.001:
                    time.sleep(max(wait, 0))
                    self.response_is_new = True
                    self.server.sendall(held.popleft()[1])
                elif readable.poll(wait and int(wait * 1000)):
                    if not (data := self.client.recv(BLOCK)):
                        break
                    held.append((time.monotonic() + DELAY, data))
        _hang_up(self.server)

    def carry_responses(self) -> None:
        outlet, inlet = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, BLOCK)
        due = 0.0
        with contextlib.suppress(OSError):
            while size := os.splice(self.server.fileno(), inlet, BLOCK):
                now = time.monotonic()
                due = max(due, now if self.response_is_new else now - CATCH_UP) + size / RATE
                self.response_is_new = False
                if due - now > 0.001:
                    time.sleep(due - now)
                left = size
                while left:
                    left -= os.splice(outlet, self.client.fileno(), left)
                with counting:
                    delivered[0] += size
        os.close(outlet)
        os.close(inlet)
        _hang_up(self.client)


def _hang_up(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def serve(client: socket.socket) -> None:
    with client, socket.create_connection(("127.0.0.1", UPSTREAM_PORT)) as server:
        for peer in (client, server):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(client, server)
        requests = threading.Thread(target=connection.carry_requests, daemon=True)
        requests.start()
        connection.carry_responses()
        requests.join()


with socket.create_server(("127.0.0.1", PORT), backlog=2048) as listener:
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
