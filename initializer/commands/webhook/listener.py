"""Accepts connections, each with the certificate of the moment, and no faster than they are answered.

The API server opens a connection for each review in flight, and asyncio gives every TLS connection a
buffer of 256 KiB. So a burst waits in the kernel's queue, where it costs us no memory.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

from initializer.core.errors import BadConfig

_BACKLOG = 4096
_MAX_CONNECTIONS = 24
_MAX_KEPT_CONNECTIONS = 12
_PAUSE_SECONDS = 0.002
# Half a second if we are idle, and longer if we are busy answering.
_MAX_PAUSES = 250
_HANDSHAKE_SECONDS = 10.0
_SHUTDOWN_SECONDS = 1.0


def bind(address: str, given_as: str) -> socket.socket:
    """Return a socket that listens on [HOST]:PORT. With no host, it takes every IPv4 and IPv6 address."""
    host, _, port = address.rpartition(":")
    every_address = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if every_address or host.startswith("[") else socket.AF_INET
    try:
        bound = socket.create_server(
            (host.strip("[]"), int(port)), family=family, backlog=_BACKLOG, dualstack_ipv6=every_address
        )
    except (OSError, ValueError, OverflowError) as error:
        raise BadConfig(
            f"cannot listen on {address}: {error}", f"set {given_as} to a free [HOST]:PORT."
        ) from None
    bound.setblocking(False)
    return bound


class TlsListener:
    """Hands the connections of one socket to an HTTP server."""

    def __init__(self, bound: socket.socket, context: Callable[[], ssl.SSLContext]) -> None:
        self._bound = bound
        self._context = context
        self._counted: list[socket.socket] = []
        self._handshakes: set[asyncio.Task[None]] = set()

    @property
    def is_crowded(self) -> bool:
        """Whether a connection should be closed after its response, to make room."""
        return self._count() > _MAX_KEPT_CONNECTIONS

    @property
    def is_accepting(self) -> bool:
        """Whether a client has connected and has yet to finish its handshake."""
        return bool(self._handshakes)

    def _count(self) -> int:
        self._counted = [client for client in self._counted if client.fileno() >= 0]
        return len(self._counted)

    async def _wait_for_room(self) -> None:
        for _ in range(_MAX_PAUSES):
            if self._count() < _MAX_CONNECTIONS:
                return
            await asyncio.sleep(_PAUSE_SECONDS)
        # None has ended. Clients that send nothing must not lock the API server out, so they stop counting.
        self._counted = []

    async def run(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        with self._bound:
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(self._bound)
                except OSError:  # The client has gone, or we are out of descriptors.
                    await asyncio.sleep(_PAUSE_SECONDS)
                    continue
                self._counted.append(client)
                handshake = asyncio.create_task(self._start(client, protocol))
                self._handshakes.add(handshake)
                handshake.add_done_callback(self._handshakes.discard)
                await self._wait_for_room()

    async def _start(self, client: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        with contextlib.suppress(OSError):
            # Otherwise a response can wait 40 ms for the client to acknowledge the handshake.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                protocol,
                client,
                ssl=self._context(),
                ssl_handshake_timeout=_HANDSHAKE_SECONDS,
                ssl_shutdown_timeout=_SHUTDOWN_SECONDS,
            )
