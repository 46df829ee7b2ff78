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
_NAP_SECONDS = 0.002

_FINAL_HEAD = re.compile(r"^HTTP/[\d.]+ +([2-9]\d\d)[^\n]*\n(.*?)^\r?\n", re.M | re.S | re.I)
_FIELD = re.compile(r"^([^:\s]+)[ \t]*:(.*)", re.M)
_FOLD = re.compile(r"\r?\n[ \t]+")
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
        self._prefix = route.target_prefix
        self._handle = new_handle(route)
        self._url = Url(str(route.origin))
        # libcurl's result, once the transfer has ended.
        self._result: int | None = None
        self._received = 0
        # What has arrived, and how long it took, since the rate was last found to be enough.
        self._recent, self._waited = 0, 0.0

    def send(self, method: str, url: Url, headers: Mapping[str, str], body: bytes | None) -> Head:
        """Send a request, and wait for the final reply's headers."""
        handle, timeout = self._handle, self.route.settings.read_timeout
        self._url, self._result, self._received, self._recent, self._waited = url, None, 0, 0, 0.0
        # As part of the URL, libcurl would respell its escapes, which a signature may cover.
        handle.set(REQUEST_TARGET, (self._prefix + target_of(url)).encode())
        handle.set_list(pycurl.HTTPHEADER, _header_lines(url, headers))
        if body is None and method not in ("POST", "PUT"):
            handle.set(pycurl.NOBODY if method == "HEAD" else pycurl.HTTPGET, 1)
        else:
            handle.set(pycurl.NOBODY, 0)
            handle.set(pycurl.POSTFIELDSIZE, len(body or b""))
            handle.set(pycurl.COPYPOSTFIELDS, body or b"")
        handle.set(pycurl.CUSTOMREQUEST, method.encode())
        handle.start()
        deadline = None
        while True:
            self._result = handle.advance()
            if head := _final_head(handle.head.peek()):
                return self._unless_refused(head)
            if self._result is not None:
                raise self._failure()
            # libcurl times the connecting. Interim replies do not put this deadline off.
            if deadline is None and handle.number(pycurl.REQUEST_SIZE):
                deadline = time.monotonic() + timeout
            if deadline and time.monotonic() > deadline:
                raise Transient(f"the connection to {url} timed out")
            self._wait()

    def readinto(self, buffer: memoryview) -> int:
        """Fill `buffer`, unless that takes long. What did arrive is returned before a failure is raised."""
        handle, size, started = self._handle, len(buffer), time.monotonic()
        filled = handle.body.take_into(buffer)
        while filled < size and self._result is None:
            self._result = handle.advance()
            count = handle.body.take_into(buffer[filled:])
            filled += count
            if count >= _BURST or filled == size or self._result is not None:
                continue
            if time.monotonic() - started > _SECONDS_BETWEEN_CHECKS:
                if filled:
                    break
                started = self._keep_pace(0, started)
            if count and self._received + filled > 2 * _BURST:
                time.sleep(_NAP_SECONDS)
            else:
                self._wait()
        self._keep_pace(filled, started)
        if size and not filled and self._result:
            raise self._failure(in_body=True)
        return filled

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
        if self._received + self._handle.body.waiting() > _BURST // 2:
            self._handle.shrink()
        return True

    def close(self) -> None:
        self._handle.close()

    def _unless_refused(self, head: Head) -> Head:
        if head.status == 407:
            raise proxy_refusal(self.route, "HTTP 407")
        return head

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


def _final_head(received: bytes) -> Head | None:
    """libcurl has checked the syntax and bounded the size. Interim replies come first, and trailers last."""
    if not (match := _FINAL_HEAD.search(received.decode("latin-1"))):
        return None
    fields = _FIELD.findall(_FOLD.sub(" ", match[2]))
    return Head(int(match[1]), [(name.lower(), value.strip(" \t\r")) for name, value in fields])
