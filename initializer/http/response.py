"""A response that is being read, and the checks that every source makes on one."""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from initializer.core.errors import (
    ENCODING_FIX,
    InitializerError,
    RangeIgnored,
    Resized,
    Transient,
    UnsafeContent,
    changed,
)
from initializer.core.types import Checksum, Entry
from initializer.core.urls import Url
from initializer.http.origin import origin_of
from initializer.http.status import error_for_response

if TYPE_CHECKING:
    from initializer.http.connection import HttpConnection

_MAX_DOCUMENT_BYTES = 32 * 2**20
_MAX_ERROR_BYTES = 16 * 2**10
# A number with more digits is no size and no delay.
_NUMBER = r"(\d{1,18})"
_CONTENT_RANGE = re.compile(rf"bytes[ =]{_NUMBER}-{_NUMBER}/(?:{_NUMBER}|\*)", re.ASCII)
_CONTENT_LENGTH = re.compile(rf"{_NUMBER}(?:, *\1)*", re.ASCII)
_DELAY = re.compile(rf"{_NUMBER}(?:\.\d{{1,9}})?", re.ASCII)
# Seconds until the reset, in the two drafts of the RateLimit header.
_RATE_LIMIT_RESET = re.compile(rf"\b(?:t|reset)={_NUMBER}\b", re.ASCII)
# A reset above this is a Unix time, and not a delay.
_MIN_TIMESTAMP_SECONDS = 10**9


class Head(NamedTuple):
    """A response's status and headers, as they arrived."""

    status: int
    # Names are in lower case.
    fields: list[tuple[str, str]]


class Response:
    """A response whose body is read on demand. It satisfies `sources.base.Body`.

    Closing it returns the connection to the pool, if the body was read to its end.
    """

    checksum: Checksum | None = None
    version_id: str | None = None
    # The names of the headers that were dropped on a redirect to another server.
    dropped_headers: Sequence[str] = ()
    _error_text: str | None = None

    def __init__(
        self,
        address: Url,
        head: Head,
        connection: "HttpConnection | None",
        release: Callable[["HttpConnection"], None],
    ) -> None:
        # The address that responded, after any redirects.
        self.address = address
        self.status = head.status
        # Names are in lower case, and a repeated header's values are joined by commas.
        self.headers: dict[str, str] = {}
        for name, value in head.fields:
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        self.set_cookies = [value for name, value in head.fields if name == "set-cookie"]
        self._connection: HttpConnection | None = connection
        self._release = release
        if connection:
            connection.body_ends_at_close = self.ends_at_close

    def chunks(self, size: int) -> Iterator[memoryview]:
        """Yield the body, about `size` bytes at a time. A chunk is valid until the next, or until `close`."""
        while self._connection and (chunk := self._connection.read_chunk(size)):
            yield chunk

    def _read_up_to(self, limit: int) -> bytes:
        data = bytearray()
        with self:
            for piece in self.chunks(min(limit, 2**16)):
                data += piece[: limit - len(data)]
                if len(data) == limit:
                    break
        return bytes(data)

    def read(self, limit: int = _MAX_DOCUMENT_BYTES) -> bytes:
        """The whole of a small body, such as a listing. Closes the response."""
        data = self._read_up_to(limit + 1)
        if len(data) > limit:
            raise UnsafeContent(
                f"{self.address} sent a document of over {limit} bytes", "check the endpoint."
            )
        return data

    def json(self) -> Any:
        try:
            return json.loads(self.read())
        except (ValueError, RecursionError):
            raise Transient(f"{self.address} did not answer in JSON", "check the endpoint.") from None

    def error_text(self) -> str:
        """The start of an error's body, or nothing if it cannot be read. Closes the response."""
        if self._error_text is None:
            try:
                self._error_text = self._read_up_to(_MAX_ERROR_BYTES).decode(errors="replace")
            except Transient:
                self._error_text = ""
        return self._error_text

    @property
    def explanation(self) -> str:
        """What the server says of an error, short and safe to show, or "". Closes the response."""
        from initializer.http.explanation import explanation_in

        # Any other body is content, which may be a key.
        text = self.error_text()
        return explanation_in(text, self.address) if self.status >= 300 else ""

    @property
    def length(self) -> int | None:
        """The Content-Length, if there is a valid one."""
        match = _CONTENT_LENGTH.fullmatch(self.headers.get("content-length", ""))
        return int(match[1]) if match else None

    @property
    def ends_at_close(self) -> bool:
        """Whether only the connection's end marks the body's, so that a cut looks the same."""
        return self.length is None and "chunked" not in self.headers.get("transfer-encoding", "").lower()

    @property
    def redirect_note(self) -> str:
        """A clause for an error message that names the headers which a redirect dropped, if it did."""
        if not self.dropped_headers:
            return ""
        names = ", ".join(name.title() for name in self.dropped_headers)
        return f"{names} did not follow the redirect to {origin_of(self.address)}, which is another server"

    @property
    def content_range(self) -> tuple[int, int, int | None] | None:
        """The start, exclusive end and total size that Content-Range states."""
        match = _CONTENT_RANGE.fullmatch(self.headers.get("content-range", ""))
        if not match:
            return None
        return int(match[1]), int(match[2]) + 1, int(match[3]) if match[3] else None

    @property
    def retry_after(self) -> float | None:
        """Seconds until the server wants another request: its Retry-After, or a spent rate limit's reset."""
        headers = self.headers
        if text := headers.get("retry-after"):
            return float(text) if _DELAY.fullmatch(text) else _seconds_until(text)
        if self.status != 429 and "0" not in map(
            headers.get, ("x-ratelimit-remaining", "ratelimit-remaining")
        ):
            return None
        if match := _RATE_LIMIT_RESET.search(headers.get("ratelimit", "")):
            return float(match[1])
        if _DELAY.fullmatch(text := headers.get("ratelimit-reset") or headers.get("x-ratelimit-reset", "")):
            return float(text) - (time.time() if float(text) > _MIN_TIMESTAMP_SECONDS else 0)
        return None

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            self._release(connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def range_header(start: int, end: int | None) -> dict[str, str]:
    """The header that asks for [start, end), or no header for a whole object."""
    if start == 0 and end is None:
        return {}
    return {"range": f"bytes={start}-{'' if end is None else end - 1}"}


def pinned_body(response: Response, entry: Entry, start: int, end: int | None) -> Response:
    """Return `response` if it holds the range that `Source.open` was asked for. Else close it and raise."""
    error: InitializerError | None = None
    if response.status in (404, 410):
        error = changed(entry.key)
    elif response.status == 200:
        if start or end not in (None, entry.size):
            error = RangeIgnored(f"the server ignores ranges for {entry.key}")
        elif entry.size is not None and response.length not in (None, entry.size):
            error = _other_size(response, entry)
    elif response.status == 206:
        first, last, total = response.content_range or (None, None, None)
        if None not in (total, entry.size) and total != entry.size:
            error = changed(entry.key)
        elif first != start or last is None or last > (end or entry.size or last):
            error = Transient(f"the server sent the wrong range of {entry.key}")
        elif end is None and entry.size is None and total not in (None, last):
            # With no listed size, nothing later would notice that the rest is missing.
            error = Transient(f"the server sent the wrong range of {entry.key}")
    else:
        error = error_for_response(response, entry.key)
    if error:
        response.close()
        raise error
    return response


def _other_size(response: Response, entry: Entry) -> InitializerError:
    """Return the error for a whole object of another size than was listed."""
    etag = response.headers.get("etag", "").removeprefix("W/").strip('"')
    if etag not in (entry.version or "") and entry.encoding != "gzip":
        return changed(entry.key)
    return Resized(
        f"{entry.key} arrives as {response.length} bytes where the store lists {entry.size}, so it is being "
        "overwritten, or its Content-Encoding is changed on the way",
        f"let any upload end. {ENCODING_FIX}",
    )


def _seconds_until(date: str) -> float | None:
    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(date).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
