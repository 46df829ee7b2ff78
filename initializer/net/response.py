"""A reply that is being read, and the checks that every source makes on one."""

import http.client
import json
import re
import socket
import ssl
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any, Self

from initializer.core.errors import (
    BadConfig,
    Denied,
    InitializerError,
    NotFound,
    RangeIgnored,
    Transient,
    UnsafeContent,
)
from initializer.core.errors import changed as changed
from initializer.core.types import Checksum, Entry
from initializer.core.urls import Url
from initializer.net.reply import Reply

_LARGEST_DOCUMENT = 32 * 2**20
_LARGEST_ERROR = 16 * 2**10
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")


class Response:
    """Satisfies `sources.base.Body`. Closing it returns a fully read connection to its pool."""

    checksum: Checksum | None = None
    version_id: str | None = None

    def __init__(
        self,
        url: str,
        reply: Reply,
        stream: socket.socket,
        release: Callable[[bool], None],
    ) -> None:
        # After redirects.
        self.address = Url(url)
        self.url = url
        self.status = reply.status
        # Names are in lower case, and a repeated header's values are joined by commas.
        self.headers = reply.fields
        self._reply = reply
        self._receive: Callable[..., Any] = (
            stream.read
            if isinstance(stream, ssl.SSLSocket)
            else lambda size, into: stream.recv_into(into, size)
        )
        self._release: Callable[[bool], None] | None = release
        self._left = reply.length
        self._buffer_drained = False
        self._failure: Transient | None = None

    def readinto(self, buffer: memoryview, /) -> int:
        if self._failure:
            raise self._failure
        if self._left is None:
            return self._read_unsized(buffer)
        wanted = min(len(buffer), self._left)
        filled = 0
        try:
            if wanted and not self._buffer_drained:
                # Whatever arrived with the headers sits in http.client's buffer. The rest comes
                # straight from the socket, as each layer above it costs a call per TLS record.
                head = self._reply.fp.read1(wanted)
                buffer[: len(head)] = head
                filled = len(head)
                self._buffer_drained = filled < wanted
            while filled < wanted:
                if not (count := self._receive(wanted - filled, buffer[filled:])):
                    raise http.client.IncompleteRead(b"")
                filled += count
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Bytes that did arrive are returned first, so that a retry continues after them.
            self._failure = broken(self.url, error)
            if not filled:
                raise self._failure from None
        self._left -= filled
        return filled

    def _read_unsized(self, buffer: memoryview) -> int:
        try:
            data = self._reply.read1(len(buffer))
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._failure = broken(self.url, error)
            raise self._failure from None
        buffer[: len(data)] = data
        return len(data)

    def _read_up_to(self, limit: int) -> bytes:
        data = bytearray()
        buffer = memoryview(bytearray(min(limit, 2**16)))
        with self:
            while len(data) < limit and (count := self.readinto(buffer)):
                data += buffer[:count]
        return bytes(data)

    def read(self, limit: int = _LARGEST_DOCUMENT) -> bytes:
        """The whole of a small body, such as a listing. Closes the response."""
        data = self._read_up_to(limit + 1)
        if len(data) > limit:
            raise UnsafeContent(f"{self.url} sent a document of over {limit} bytes", "check the endpoint.")
        return data

    def json(self) -> Any:
        try:
            return json.loads(self.read())
        except (ValueError, RecursionError):
            raise Transient(f"{self.url} did not answer in JSON", "check the endpoint.") from None

    def error_text(self) -> str:
        """The start of an error's body, or nothing if it cannot be read. Closes the response."""
        try:
            return self._read_up_to(_LARGEST_ERROR).decode(errors="replace")
        except Transient:
            return ""

    @property
    def length(self) -> int | None:
        text = self.headers.get("content-length", "")
        return int(text) if text.isdecimal() else None

    @property
    def content_range(self) -> tuple[int, int, int | None] | None:
        """Start, exclusive end and total size."""
        match = _CONTENT_RANGE.fullmatch(self.headers.get("content-range", ""))
        if not match:
            return None
        return int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])

    def close(self) -> None:
        if release := self._release:
            self._release = None
            finished = self._left == 0 or (self._left is None and self._reply.isclosed())
            self._reply.close()
            release(finished and not self._reply.will_close and not self._failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def broken(url: str, error: Exception) -> Transient:
    if isinstance(error, TimeoutError):
        reason = "timed out"
    elif isinstance(error, http.client.IncompleteRead | http.client.RemoteDisconnected):
        reason = "closed early"
    else:
        reason = f"failed: {getattr(error, 'strerror', None) or type(error).__name__}"
    return Transient(f"the connection to {url} {reason}")


def failure(response: Response, subject: str, *, detail: str = "", denied_fix: str = "") -> InitializerError:
    """The error that a reply's status stands for. Closes the response."""
    response.error_text()
    status = response.status
    cause = f"{subject}: HTTP {status}" + (f" ({detail})" if detail else "")
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return Transient(cause, retry_after=_retry_after(response))
    if status in (401, 403, 407):
        return Denied(f"access denied to {cause}", denied_fix or "give credentials that may read it.")
    if status in (404, 410):
        return NotFound(f"nothing found at {cause}", "check the URI.")
    if status in (412, 416):
        return changed(subject)
    return BadConfig(f"unexpected answer for {cause}", "check the URI and the endpoint.")


def range_header(start: int, end: int | None) -> dict[str, str]:
    if start == 0 and end is None:
        return {}
    return {"range": f"bytes={start}-{'' if end is None else end - 1}"}


def pinned_body(response: Response, entry: Entry, start: int, end: int | None) -> Response:
    """`response`, if it holds exactly the bytes that `Source.open` was asked for."""
    error: InitializerError | None = None
    if response.status in (404, 410):
        error = changed(entry.key)
    elif response.status == 200:
        if start or end not in (None, entry.size):
            error = RangeIgnored(f"the server ignores ranges for {entry.key}")
        elif entry.size is not None and response.length not in (None, entry.size):
            error = changed(entry.key)
    elif response.status == 206:
        first, last, total = response.content_range or (None, None, None)
        if None not in (total, entry.size) and total != entry.size:
            error = changed(entry.key)
        elif first != start or last is None or last > (end or entry.size or last):
            error = Transient(f"the server sent the wrong range of {entry.key}")
    else:
        error = failure(response, entry.key)
    if error:
        response.close()
        raise error
    return response


def _retry_after(response: Response) -> float | None:
    text = response.headers.get("retry-after", "")
    try:
        return float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return None
