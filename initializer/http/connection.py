"""One HTTP/1.1 connection through libcurl, which carries one request at a time."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pycurl

from initializer.core.errors import BadConfig, InitializerError, Transient
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.http.gather import FULL_BURST, MAX_MILLISECONDS, gatherer
from initializer.http.libcurl import E_PROXY, REQUEST_TARGET
from initializer.http.origin import target_of
from initializer.http.route import Route, explain, new_handle, proxy_refusal

# Averaged over the read timeout. A server that trickles would otherwise hold a run for ever.
_MIN_BYTES_PER_SECOND = 1024
_SECONDS_BETWEEN_CHECKS = MAX_MILLISECONDS / 1000
_LONG = 2 * FULL_BURST
_MAX_CHUNK = 2 * 2**20
_MAX_IN_PLACE = 8 * 2**20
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
        self._prefix = route.target_prefix
        self._handle = new_handle(route)
        self._gather = gatherer(self._handle)
        self._url = Url(str(route.origin))
        # libcurl's result, once the transfer has ended.
        self._result: int | None = None
        self._received = 0
        self._long = False
        # The method that libcurl is set to, if it was set with no body.
        self._method = "GET"
        # What had arrived when the rate was last found to be enough, and the time spent waiting since.
        self._credited, self._waited = 0, 0.0

    def send(self, method: str, url: Url, headers: Mapping[str, str], body: bytes | None) -> Head:
        """Send a request, and wait for the final reply's headers."""
        handle, timeout = self._handle, self.route.settings.read_timeout
        self._url, self._result, self._received, self._credited, self._waited = url, None, 0, 0, 0.0
        # As part of the URL, libcurl would respell its escapes, which a signature may cover.
        handle.set(REQUEST_TARGET, (self._prefix + target_of(url)).encode())
        handle.set_list(pycurl.HTTPHEADER, _header_lines(url, headers))
        if method != self._method or body is not None:
            self._set_method(method, body)
        handle.start()
        started, deadline = time.monotonic(), None
        while True:
            self._result = handle.advance()
            if handle.head.count() and (head := _final_head(handle.head.peek())):
                if head.status == 407:
                    raise proxy_refusal(self.route, "HTTP 407")
                self._received = self._credited = handle.body.count()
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
            if self.route.closed.is_set():
                raise Cancelled
            handle.wait(MAX_MILLISECONDS)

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
        handle = self._handle
        if (
            not handle.body.waiting
            and len(buffer) > _LONG
            and _LONG < handle.body_length - self._received < len(buffer)
        ):
            # The rest of the body fits, so libcurl can put it there, and no copy is needed.
            with handle.body_in(buffer):
                return self._collect(min(len(buffer), _MAX_IN_PLACE))
        self._collect(min(len(buffer), _LONG))
        return handle.body.take_into(buffer)

    def chunks(self, size: int) -> Iterator[memoryview]:
        body, size = self._handle.body, min(size, _MAX_CHUNK)
        while self._collect(size):
            yield body.take()

    def _collect(self, wanted: int) -> int:
        """Wait for about this much of the body, or less if that takes long, and return how much waits.

        What did arrive is handed out before a failure is raised.
        """
        body = self._handle.body
        while wanted and not body.waiting and self._result is None:
            # A long chunk is either full, and so came fast enough, or it took all the time allowed.
            started = time.monotonic() if wanted < _LONG else None
            naps_after = 0 if self._received > _LONG else _LONG - self._received
            body.start, body.waiting = 0, self._gather(body.file, wanted, naps_after)
            if body.waiting < wanted:
                self._result = self._handle.advance()
                body.count()
                if self._result is None and self.route.closed.is_set():
                    raise Cancelled
            self._received += body.waiting
            if body.waiting < _LONG:
                self._keep_pace(time.monotonic() - started if started else _SECONDS_BETWEEN_CHECKS)
        if self._result and wanted and not body.waiting:
            raise self._failure(in_body=True)
        return body.waiting

    def _keep_pace(self, seconds: float) -> None:
        """Time the transfer out if it is too slow. Only time spent reading counts."""
        timeout = self.route.settings.read_timeout
        self._waited += seconds
        if self._received - self._credited >= timeout * _MIN_BYTES_PER_SECOND:
            self._credited, self._waited = self._received, 0.0
        elif self._waited > timeout and self._result is None:
            self._result = pycurl.E_OPERATION_TIMEDOUT

    def finish(self) -> bool:
        """End the request, and say whether the connection can carry another."""
        if self._result is None:
            self._result = self._handle.advance()
        if self._result != pycurl.E_OK:
            return False
        # A connection keeps a large buffer only while it carries long bodies.
        was_long, self._long = self._long, self._received > FULL_BURST
        if (was_long and not self._long) or self._received > _VERY_LONG:
            self._handle.shrink()
        return True

    def close(self) -> None:
        self._handle.close()

    def _failure(self, *, in_body: bool = False) -> InitializerError:
        code, text, route = self._result or 0, self._handle.error, self.route
        if code == pycurl.E_OPERATION_TIMEDOUT and in_body:
            slow = f" (under {_MIN_BYTES_PER_SECOND} bytes a second for {route.settings.read_timeout:g} s)"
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
