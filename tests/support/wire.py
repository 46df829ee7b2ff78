"""A threaded HTTP/1.1 listener on loopback that leaves every byte of a reply to its subclass."""

import contextlib
import http.client
import re
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, Self
from urllib.parse import parse_qsl, unquote

from tests.support import certificates

_TLS_HANDSHAKE = b"\x16"


@dataclass
class Request:
    method: str
    # As sent: percent-encoded, with the query.
    target: str
    # Names are in lower case.
    headers: dict[str, str]
    body: bytes = b""
    secure: bool = False
    time: float = field(default_factory=time.monotonic)
    # Filled in as it is answered: the status, and the bytes of body sent so far.
    status: int | None = None
    sent: int = 0

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def offset(self) -> int:
        """Where the range that it asks for starts."""
        match = re.match(r"bytes=(\d+)", self.headers.get("x-ms-range") or self.headers.get("range", ""))
        return int(match[1]) if match else 0


def is_pointer(request: Request) -> bool:
    """Whether it asks for a release's pointer, as the first request for any directory in a store does."""
    return request.path.endswith("/.model-release")


@dataclass
class Reply:
    status: int = 200
    # Names are put in lower case.
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""

    def __post_init__(self) -> None:
        self.headers = {name.lower(): value for name, value in self.headers.items()}


def head(status: int, headers: Mapping[str, object]) -> bytes:
    lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, 'Unknown')}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def reset(client: socket.socket) -> None:
    """Have the coming close send RST."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _read_request(stream: BinaryIO, client: socket.socket) -> Request | None:
    words = stream.readline().decode("latin-1").split()
    if len(words) != 3:
        return None
    headers: dict[str, str] = {}
    while line := stream.readline().decode("latin-1").strip():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    if headers.get("expect", "").lower() == "100-continue":
        client.sendall(head(100, {}))
    body = stream.read(int(headers.get("content-length", 0)))
    if headers.pop("transfer-encoding", None):
        while size := int(stream.readline().partition(b";")[0], 16):
            body += stream.read(size + 2)[:-2]
        stream.readline()
        headers["content-length"] = str(len(body))
    return Request(words[0], words[1], headers, body)


class Listener:
    """Speaks plain HTTP at `url` and, on the same port, TLS at `tls_url` (see `certificates`)."""

    def __init__(self, port: int = 0) -> None:
        self._socket = socket.create_server(("127.0.0.1", port), backlog=512)
        self.port: int = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.tls_url = f"https://localhost:{self.port}"
        self.requests: list[Request] = []
        self._closed = threading.Event()
        self._errors: list[Exception] = []
        self._tls = certificates.loopback().server_context()
        threading.Thread(target=self._accept, daemon=True).start()

    def handle(self, request: Request, client: socket.socket) -> bool:
        """Answer, and say whether the connection stays open."""
        raise NotImplementedError

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secure = client.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
            if secure:
                client = self._tls.wrap_socket(client, server_side=True)
            with client.makefile("rb") as stream:
                while (request := _read_request(stream, client)) and not self._closed.is_set():
                    request.secure = secure
                    self.requests.append(request)
                    if not self.handle(request, client):
                        break
        except (OSError, http.client.HTTPException):
            pass  # Either side may hang up at any time; that is what these tests are about.
        except Exception as error:
            self._errors.append(error)
        finally:
            client.close()

    def close(self) -> None:
        """Raises whatever a test's own callback raised."""
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._errors:
            raise self._errors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scripted(Listener):
    """Answers every request with exactly the pieces that `script` yields, then hangs up."""

    def __init__(self, script: Callable[[Request], Iterable[bytes]], pause: float = 0) -> None:
        self._script, self._pause = script, pause
        super().__init__()

    def handle(self, request: Request, client: socket.socket) -> bool:
        for piece in self._script(request):
            client.sendall(piece)
            if self._closed.wait(self._pause):
                break
        return False
