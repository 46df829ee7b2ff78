"""One HTTP/1.1 connection through pycurl, which carries one request at a time.

Each connection has a `CurlMulti` of its own, so libcurl runs only while the caller reads, and a slow
reader slows the server down. libcurl hands its data to the `write` methods of two buffers, so no Python
frame runs for each TLS record or header line.
"""

import contextlib
import io
import mmap
import re
import select
import time
from collections.abc import Mapping
from functools import partial

import pycurl

from initializer.core.errors import BadConfig, InitializerError, Transient
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.http.origin import target_of
from initializer.http.request_body import RequestBody
from initializer.http.response import Head
from initializer.http.route import HttpRoute

# Averaged over the read timeout. A server that trickles would otherwise hold a run for ever.
_MIN_BYTES_PER_SECOND = 1024
# How often a waiting connection checks its timeouts, and whether its client was closed.
_POLL_SECONDS = 0.2
# libcurl accepts 300 KiB of headers. This bounds trailers too.
_MAX_HEADER_BYTES = 2**19
_MAX_CHUNK_BYTES = 2**20
_MAX_SHORT_BODY_BYTES = 128 * 2**10
# Holds a chunk and one more call's data, which older versions of libcurl bound at about 3 MiB.
_BODY_BUFFER_BYTES = 6 * 2**20

_STATUS = re.compile(r"\s*HTTP/[\d.]+ +(\d{3})", re.IGNORECASE)
_FORBIDDEN_IN_HEADERS = re.compile("[\r\n\0\u0100-\U0010ffff]")
# libcurl adds these headers unless it is given them with no value.
_SUPPRESSED_HEADERS = ("accept", "content-type", "expect")
# libcurl has no result code for a socket that closed without TLS's close_notify. Its versions word it so.
_TLS_NOT_CLOSED = re.compile("unexpected (TLS )?EOF|SSL_ERROR_SYSCALL, errno 0", re.IGNORECASE)
_POLL_EVENTS = {
    pycurl.POLL_IN: select.POLLIN,
    pycurl.POLL_OUT: select.POLLOUT,
    pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
}


class _HeaderBuffer(io.BytesIO):
    """Collects the header lines of one request's responses."""

    # When the request went out. It is None while libcurl connects.
    sent_at: float | None = None

    def clear(self) -> None:
        self.seek(0)
        self.truncate()
        self.sent_at = None

    def on_request(self, *_addresses: object) -> int:
        """Called by libcurl just before it sends the request. Earlier lines were a proxy's, to CONNECT."""
        self.clear()
        self.sent_at = time.monotonic()
        return pycurl.PREREQFUNC_OK

    def final_head(self) -> Head | None:
        """The final response's head, once it is whole. Interim responses come first, and trailers last."""
        if self.sent_at is None:
            return None
        text = (
            self.getvalue().decode("latin-1").replace("\r\n", "\n").replace("\n ", " ").replace("\n\t", " ")
        )
        for block in text.split("\n\n")[:-1]:
            if (match := _STATUS.match(block)) and (status := int(match[1])) >= 200:
                pairs = (line.partition(":") for line in block.split("\n")[1:])
                return Head(status, [(name.rstrip().lower(), value.strip(" \t")) for name, _, value in pairs])
        return None


class _BodyReader:
    """Hands a `RequestBody` to libcurl, in the pieces that it asks for."""

    def __init__(self, body: RequestBody) -> None:
        self._chunks = filter(None, body.chunks())
        self._chunk = io.BytesIO()
        # pycurl would print an exception that left its callback, so `send` raises it.
        self.error: Exception | None = None

    def read(self, size: int) -> bytes | int:
        try:
            if not (piece := self._chunk.read(size)):
                self._chunk = io.BytesIO(next(self._chunks, b""))
            return piece or self._chunk.read(size)
        except Exception as error:
            self.error = error
            return pycurl.READFUNC_ABORT


class HttpConnection:
    """Sends a request and reads its response, as often as the server allows. Not thread-safe."""

    def __init__(self, route: HttpRoute) -> None:
        self.route = route
        self._headers = _HeaderBuffer()
        # Unlike a BytesIO, a mapping can be rewritten while a view of it exists, and can free its pages.
        self._body = mmap.mmap(-1, _BODY_BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            self._body.madvise(mmap.MADV_NOHUGEPAGE)  # Only the pages that are written take up memory.
        # `CurlMulti.select` cannot wait for a descriptor above 1023, so we poll the sockets ourselves.
        self._sockets = select.poll()
        self._curl, self._multi = route.new_handles()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, partial(_watch_socket, self._sockets))
        self._curl.setopt(pycurl.PREREQFUNCTION, self._headers.on_request)
        self._curl.setopt(pycurl.HEADERFUNCTION, self._headers.write)
        self._curl.setopt(pycurl.WRITEFUNCTION, self._body.write, use_memoryview=True)
        # The method that libcurl is set to, if it was set with no body.
        self._method = "GET"
        self._last_body_was_long = False
        self._reset(Url(str(route.origin)))

    def _reset(self, url: Url) -> None:
        self._url = url
        self._headers.clear()
        self._body.seek(0)
        # Whether only the end of the connection marks the end of the body. `Response` sets it.
        self.body_ends_at_close = False
        # libcurl's result code and error text, once the transfer has ended.
        self._result: int | None = None
        self._error_text = ""
        # The bytes of the body so far.
        self._received = 0
        # `_received` when the rate was last found to be enough, and the time spent reading since.
        self._rate_checked_at, self._seconds_reading = 0, 0.0

    def send(
        self, method: str, url: Url, headers: Mapping[str, str], body: bytes | RequestBody | None
    ) -> Head:
        """Send a request, and wait for the final response's headers."""
        self._reset(url)
        # As part of the URL, libcurl would respell the target's escapes, which a signature may cover.
        self._curl.setopt(pycurl.REQUEST_TARGET, self.route.target_prefix + target_of(url))
        self._curl.setopt(pycurl.HTTPHEADER, _header_lines(url, headers))
        reader, uploaded = None, 0
        if method != self._method or body is not None:
            reader = self._set_method(method, body)
        self._multi.add_handle(self._curl)
        self._advance(0)
        while not (self._headers.tell() and (head := self._headers.final_head())):
            if self._result is not None:
                raise (reader and reader.error) or self._error()
            # The wait for the response starts when the body's last byte goes out.
            if body and (total := self._curl.getinfo(pycurl.SIZE_UPLOAD_T)) > uploaded:
                uploaded, self._headers.sent_at = total, time.monotonic()
            # libcurl times the connecting. Interim responses do not extend this deadline.
            sent_at = self._headers.sent_at
            if sent_at is not None and time.monotonic() - sent_at > self.route.settings.read_timeout:
                raise Transient(f"the connection to {url} timed out")
            if self.route.closed.is_set():
                raise Cancelled
            self._advance(_POLL_SECONDS)
        if head.status == 407:
            raise self.route.proxy_error("HTTP 407")
        self._received = self._rate_checked_at = self._body.tell()
        return head

    def _set_method(self, method: str, body: bytes | RequestBody | None) -> _BodyReader | None:
        self._method, reader = method if body is None else "", None
        self._curl.setopt(pycurl.HTTPGET, 1)  # Undoes NOBODY and UPLOAD.
        if isinstance(body, RequestBody):
            reader = _BodyReader(body)
            self._curl.setopt(pycurl.UPLOAD, 1)
            self._curl.setopt(pycurl.INFILESIZE_LARGE, body.size)
            self._curl.setopt(pycurl.READFUNCTION, reader.read)
        elif body is not None or method in ("POST", "PUT"):
            self._curl.setopt(pycurl.POSTFIELDS, body or b"")
        elif method == "HEAD":
            self._curl.setopt(pycurl.NOBODY, 1)
        self._curl.setopt(pycurl.CUSTOMREQUEST, method)
        return reader

    def _advance(self, seconds: float) -> None:
        """Wait up to this long for a socket or one of libcurl's timers, and let libcurl do what it can."""
        timer = self._multi.timeout()
        ready = self._sockets.poll(min(timer, seconds * 1000) if timer >= 0 else seconds * 1000)
        for socket, _ in ready or [(pycurl.SOCKET_TIMEOUT, 0)]:
            _, running = self._multi.socket_action(socket, 0)
        if not running:
            _, _, failed = self._multi.info_read()
            self._result, self._error_text = failed[0][1:] if failed else (pycurl.E_OK, "")
            self._multi.remove_handle(self._curl)
        elif self._headers.tell() > _MAX_HEADER_BYTES:
            self._result, self._error_text = pycurl.E_WRITE_ERROR, "the headers are too long"

    def read_chunk(self, size: int) -> memoryview:
        """About `size` bytes of the body, or fewer if they come slowly. They are valid until the next call.

        The chunk is empty at the body's end. A failed transfer raises after all that did arrive is read.
        """
        while not self._body.tell() and self._result is None:
            self._receive(min(max(1, size), _MAX_CHUNK_BYTES))
        chunk = memoryview(self._body)[: self._body.tell()]
        self._body.seek(0)
        # Many servers end such a body without closing TLS, and Python's clients accept that. A cut looks
        # the same with or without TLS's closing message, so the caller has to confirm the length anyway.
        if not chunk and self._result and not (self.body_ends_at_close and self._tls_was_cut()):
            raise self._error(in_body=True)
        return chunk

    def _receive(self, wanted: int) -> None:
        """Run libcurl until the empty body buffer holds `wanted` bytes, or it is time to check the rate."""
        started, seconds = time.monotonic(), 0.0
        while self._result is None and self._body.tell() < wanted and seconds < _POLL_SECONDS:
            self._advance(_POLL_SECONDS - seconds)
            seconds = time.monotonic() - started
        if self._result is None and self.route.closed.is_set():
            raise Cancelled
        self._received += self._body.tell()
        self._check_rate(seconds)

    def _check_rate(self, seconds: float) -> None:
        """Time the transfer out if it is too slow. Only time spent reading counts."""
        timeout = self.route.settings.read_timeout
        self._seconds_reading += seconds
        if self._received - self._rate_checked_at >= timeout * _MIN_BYTES_PER_SECOND:
            self._rate_checked_at, self._seconds_reading = self._received, 0.0
        elif self._seconds_reading > timeout and self._result is None:
            self._result = pycurl.E_OPERATION_TIMEDOUT

    def finish(self) -> bool:
        """End the request, and return whether the connection can carry another."""
        if self._result is None:
            self._advance(0)
        if self._result != pycurl.E_OK:
            return False
        # A connection keeps the pages of its buffer only while it carries long bodies.
        was_long, self._last_body_was_long = self._last_body_was_long, self._received > _MAX_SHORT_BODY_BYTES
        if was_long and not self._last_body_was_long:
            self._body.madvise(mmap.MADV_DONTNEED)
        return True

    def close(self) -> None:
        self._multi.close()
        self._curl.close()

    def _tls_was_cut(self) -> bool:
        return self._result == pycurl.E_RECV_ERROR and bool(_TLS_NOT_CLOSED.search(self._error_text))

    def _error(self, *, in_body: bool = False) -> InitializerError:
        code, route = self._result or pycurl.E_OK, self.route
        if code == pycurl.E_OPERATION_TIMEDOUT and in_body:
            slow = f"under {_MIN_BYTES_PER_SECOND} bytes a second for {route.settings.read_timeout:g} s"
            return Transient(f"the connection to {self._url} timed out ({slow})")
        if code in (pycurl.E_OK, pycurl.E_PARTIAL_FILE, pycurl.E_GOT_NOTHING) or self._tls_was_cut():
            return Transient(f"the connection to {self._url} closed early")
        if (status := self._curl.getinfo(pycurl.HTTP_CONNECTCODE)) in (403, 407):
            return route.proxy_error(f"HTTP {status}")
        return route.error_for(self._url, code, self._error_text.strip())


def _watch_socket(sockets: "select.poll", event: int, socket: int, *_: object) -> None:
    """Called by libcurl to say which events it awaits on a socket."""
    if event in _POLL_EVENTS:
        sockets.register(socket, _POLL_EVENTS[event])
    else:
        with contextlib.suppress(KeyError):
            sockets.unregister(socket)


def _header_lines(url: Url, headers: Mapping[str, str]) -> list[bytes]:
    """Headers as libcurl takes them: `name;` sends an empty value, and `name:` sends no such header."""
    lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
    if _FORBIDDEN_IN_HEADERS.search("".join(lines)):
        raise BadConfig(
            f"a header for {url} holds characters that HTTP forbids",
            "remove line breaks and non-ASCII text from its credentials and headers.",
        )
    lines += [f"{name}:" for name in _SUPPRESSED_HEADERS if name not in headers]
    return [line.encode("latin-1") for line in lines]
