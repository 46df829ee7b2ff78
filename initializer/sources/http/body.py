"""Checks on a web server's response body that the size and checksum of the whole file cannot make."""

import hashlib
from collections.abc import Callable, Iterator

from initializer.core.errors import Corrupt, Transient
from initializer.http.response import Response, range_header
from initializer.http.status import error_for_response
from initializer.sources.http.checksums import digest_of_range

# How many of a body's first bytes are compared, to tell truncation from a file that is generated anew.
_HEAD_BYTES = 4096

_CHUNK_BYTES = 2**18
# gzip and zip record when they were made, so their length may vary. Unpacking detects truncation in either.
_DATED_FORMATS = (b"\x1f\x8b\x08", b"PK\x03\x04")
_FIX = "have the server state a Content-Length or use chunked encoding, and check any proxy on the way."


class EndCheck:
    """Confirms the end of a body that only a closed connection marks, since a truncated one looks the same.

    TLS's closing message does not settle it: many servers omit it after a whole body, and a proxy sends it
    after a truncated one.
    """

    def __init__(self, uri: str, get: Callable[[dict[str, str]], Response], *, unpacked: bool) -> None:
        self._uri, self._get, self._unpacked = uri, get, unpacked
        # The file has at least this many bytes, so two shorter bodies that agree are both truncated.
        self._min_size = 0

    def confirm(self, size: int, head: bytes, *, stated: int | None) -> None:
        """Raise Transient unless another response shows that the file ends after `size` bytes."""
        if size != stated and not (size >= self._min_size and self._ends_at(size, head)):
            raise Transient(
                f"{self._uri} states no length, and ended after {size} bytes, which another request "
                "did not confirm",
                _FIX,
            )

    def _ends_at(self, size: int, head: bytes) -> bool:
        # The last byte is asked for too, because servers disagree on how to refuse an empty range.
        response = self._get(range_header(size - 1, None))
        if response.status in (400, 416, 501):
            response.close()
            response = self._get({})
        if response.status not in (200, 206):
            raise error_for_response(response, self._uri)
        with response:
            if response.status == 206:
                _, end, total = response.content_range or (0, 0, None)
                other_size, other_head = total or end, head
            elif response.length is not None:
                other_size, other_head = response.length, head
            else:
                other_size, other_head = _measure(response)
        if not (head.startswith(other_head) or other_head.startswith(head)):
            return other_size == size or (self._unpacked and head.startswith(_DATED_FORMATS))
        self._min_size = max(size, other_size)
        return other_size == size


def _measure(response: Response) -> tuple[int, bytes]:
    size, head = 0, b""
    for chunk in response.chunks(_CHUNK_BYTES):
        size += len(chunk)
        head += chunk[: _HEAD_BYTES - len(head)]
    return size, head


class CheckedBody:
    """A `Body` that checks a response against its Content-Digest, a minimum size and `confirm_end`."""

    version_id: str | None = None

    def __init__(
        self,
        response: Response,
        uri: str,
        min_size: int,
        probe: Callable[[], object],
        confirm_end: Callable[[int, bytes], None] | None = None,
    ) -> None:
        """`probe` asks for the file's size again. `confirm_end` gets the body's size and its first bytes."""
        self.checksum = response.checksum
        self._response, self._uri, self._min_size = response, uri, min_size
        self._probe, self._confirm_end = probe, confirm_end

    def chunks(self, size: int) -> Iterator[memoryview]:
        expected, digest = digest_of_range(self._response), hashlib.sha256()
        received, head = 0, b""
        for chunk in self._response.chunks(size):
            received += len(chunk)
            head += chunk[: _HEAD_BYTES - len(head)]
            if expected:
                digest.update(chunk)
            yield chunk
        if expected and digest.digest() != expected:
            raise Corrupt(f"a range of {self._uri} does not match its Content-Digest")
        if received < self._min_size:
            self._probe()  # In case the file has really shrunk.
            raise Transient(f"{self._uri} ended after {received} bytes, where more were due")
        if self._confirm_end:
            self._confirm_end(received, head)

    def close(self) -> None:
        self._response.close()
