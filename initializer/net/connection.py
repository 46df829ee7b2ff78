"""One HTTP/1.1 connection through libcurl, which carries one request at a time."""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple

import pycurl

from initializer.core.errors import BadConfig, InitializerError, Transient
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.net.libcurl import E_PROXY, REQUEST_TARGET
from initializer.net.origin import target_of
from initializer.net.route import Route, explain, new_handle, proxy_refusal

# Averaged over the read timeout. A server that trickles would otherwise hold a run for ever.
_LEAST_BYTES_PER_SECOND = 1024
_SECONDS_BETWEEN_CHECKS = 0.2
# A long body is collected in bursts of this size, with a nap in between, and not packet by packet.
_BURST = 128 * 2**10
_NAP_SECONDS = 0.004
_LARGEST_LOAN = 2 * 2**20
# After a body this long, its buffer is given back at once: that costs little, and it may be twice the usual.
_VERY_LONG = 32 * 2**20

_STATUS = re.compile(r"\s*HTTP/[\d.]+ +(\d{3})", re.IGNORECASE)
_FORBIDDEN = re.compile("[\r\n\0\u0100-\U0010ffff]")
# An empty value stops libcurl from adding its own.
_NOT_ADDED = ("accept", "content-type", "expect")


class Head(NamedTuple):
    status: int
    # Names are in lower case.
    fields: list[tuple[str, str]]


class Connection:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._prefix, self._largest_burst = route.target_prefix, route.largest_burst
        self._handle = new_handle(route)
        self._url = Url(str(route.origin))
        # libcurl's result, once the transfer has ended.
        self._result: int | None = None
        self._received = 0
        self._long = self._streaming = False
        # The method that libcurl is set to, if it was set with no body.
        self._method = "GET"
        # What has arrived, and how long it took, since the rate was last found to be enough.
        self._recent, self._waited = 0, 0.0

    def send(self, method: str, url: Url, headers: Mapping[str, str], body: bytes | None) -> Head:
        """Send a request, and wait for the final reply's headers."""
        handle, timeout = self._handle, self.route.settings.read_timeout
        self._url, self._result, self._received, self._recent, self._waited = url, None, 0, 0, 0.0
        # As part of the URL, libcurl would respell its escapes, which a signature may cover.
        handle.set(REQUEST_TARGET, (self._prefix + target_of(url)).encode())
        handle.set_list(pycurl.HTTPHEADER, _header_lines(url, headers))
        if method != self._method or body is not None:
            self._set_method(method, body)
        handle.start()
        started, deadline = time.monotonic(), None
        while True:
            self._result = handle.advance()
            if handle.head.waiting() and (head := _final_head(handle.head.peek())):
                if head.status == 407:
                    raise proxy_refusal(self.route, "HTTP 407")
                self._received = handle.body.waiting()
                return head
            if self._result is not None:
                raise self._failure()
            # libcurl times the connecting. Interim replies do not put this deadline off.
            now = time.monotonic()
            if (
                not deadline
                and now - started > _SECONDS_BETWEEN_CHECKS
                and handle.number(pycurl.REQUEST_SIZE)
            ):
                deadline = now + timeout
            if deadline and now > deadline:
                raise Transient(f"the connection to {url} timed out")
            self._wait()

    def _set_method(self, method: str, body: bytes | None) -> None:
        handle, self._method = self._handle, method if body is None else ""
        if body is None and method not in ("POST", "PUT"):
            handle.set(pycurl.NOBODY if method == "HEAD" else pycurl.HTTPGET, 1)
        else:
            handle.set(pycurl.NOBODY, 0)
            handle.set(pycurl.POSTFIELDSIZE, len(body or b""))
            handle.set(pycurl.COPYPOSTFIELDS, body or b"")
        handle.set(pycurl.CUSTOMREQUEST, method.encode())

    def readinto(self, buffer: memoryview) -> int:
        self._collect(min(len(buffer), 2 * _BURST))
        return self._handle.body.take_into(buffer)

    def lend(self, size: int) -> memoryview:
        return self._handle.body.take(self._collect(min(size, _LARGEST_LOAN)))

    def _collect(self, wanted: int) -> int:
        """Wait for about this much of the body, or less if that takes long, and return how much waits.

        What did arrive is handed out before a failure is raised.
        """
        handle, started = self._handle, time.monotonic()
        if held := handle.body.waiting():
            return held
        while held < wanted and self._result is None:
            # While the socket is full, counting the bytes after each burst costs as much as asking for it.
            bursts = max(1, (wanted - held) // self._largest_burst) if self._streaming else 1
            self._result = handle.advance(bursts)
            before, held = held, handle.body.waiting()
            self._streaming = held - before >= _BURST * bursts
            if self._streaming or held >= wanted or self._result is not None:
                continue
            if time.monotonic() - started > _SECONDS_BETWEEN_CHECKS:
                if held:
                    break
                started = self._keep_pace(0, started)
            if held > before and self._received + held > 2 * _BURST:
                time.sleep(_NAP_SECONDS)
            else:
                self._wait()
        self._keep_pace(held, started)
        if wanted and not held and self._result:
            raise self._failure(in_body=True)
        return held

    def _keep_pace(self, count: int, started: float) -> float:
        """Time the transfer out if it is too slow. Only time spent reading counts. Returns the time now."""
        now, timeout = time.monotonic(), self.route.settings.read_timeout
        self._received += count
        self._recent, self._waited = self._recent + count, self._waited + now - started
        if self._recent >= timeout * _LEAST_BYTES_PER_SECOND:
            self._recent, self._waited = 0, 0.0
        elif self._waited > timeout and self._result is None:
            self._result = pycurl.E_OPERATION_TIMEDOUT
        return now

    def _wait(self) -> None:
        if self.route.closed.is_set():
            raise Cancelled
        self._handle.wait(int(_SECONDS_BETWEEN_CHECKS * 1000))

    def finish(self) -> bool:
        """End the request, and say whether the connection can carry another."""
        if self._result is None:
            self._result = self._handle.advance()
        if self._result != pycurl.E_OK:
            return False
        # A connection keeps a large buffer only while it carries long bodies.
        was_long, self._long = self._long, self._received > _BURST
        if (was_long and not self._long) or self._received > _VERY_LONG:
            self._handle.body.shrink()
        return True

    def close(self) -> None:
        self._handle.close()

    def _failure(self, *, in_body: bool = False) -> InitializerError:
        code, text, route = self._result or 0, self._handle.error, self.route
        if code == pycurl.E_OPERATION_TIMEDOUT and in_body:
            slow = f" (under {_LEAST_BYTES_PER_SECOND} bytes a second for {route.settings.read_timeout:g} s)"
            return Transient(f"the connection to {self._url} timed out{slow}")
        if code in (pycurl.E_OK, pycurl.E_PARTIAL_FILE, pycurl.E_GOT_NOTHING):
            return Transient(f"the connection to {self._url} closed early")
        status = self._handle.number(pycurl.HTTP_CONNECTCODE)
        if status in (403, 407) or (code == E_PROXY and re.search("reject|authenticat", text)):
            return proxy_refusal(route, f"HTTP {status}" if status else text)
        return explain(route, self._url, code, text)


def _header_lines(url: Url, headers: Mapping[str, str]) -> list[bytes]:
    lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
    if _FORBIDDEN.search("".join(lines)):
        raise BadConfig(
            f"a header for {url} holds characters that HTTP forbids",
            "remove line breaks and non-ASCII text from its credentials and headers.",
        )
    lines += [f"{name}:" for name in _NOT_ADDED if name not in headers]
    return [line.encode("latin-1") for line in lines]


def _final_head(received: memoryview) -> Head | None:
    """libcurl has checked the syntax and bounded the size. Interim replies come first, and trailers last."""
    text = str(received, "latin-1").replace("\r\n", "\n").replace("\n ", " ").replace("\n\t", " ")
    for block in text.split("\n\n")[:-1]:
        if (match := _STATUS.match(block)) and (status := int(match[1])) >= 200:
            pairs = (line.partition(":") for line in block.split("\n")[1:])
            return Head(status, [(name.rstrip().lower(), value.strip(" \t")) for name, _, value in pairs])
    return None
