"""Checks on an HTTP reply that the shared ones, on the whole file, cannot make."""

import hashlib
from collections.abc import Callable, Iterator

from initializer.core.errors import Corrupt, Transient
from initializer.http.response import Response, range_header
from initializer.http.status import error_for_response
from initializer.sources.http.checksums import digest_of_range

# MERGED: Confirms the end of a body that only a closed connection marks, since a cut looks just the same.
#
# TLS has a closing message of its own. It settles nothing: many servers omit it after a whole body, and a
# proxy sends it after a cut one.

# How many of a body's first bytes are compared, to tell a cut from a file that is generated anew.
START = 4096

_BLOCK = 2**18
# gzip and zip record when they were made, so their length may vary. Unpacking finds a cut in either.
_DATED_FORMATS = (b"\x1f\x8b\x08", b"PK\x03\x04")
_FIX = "have the server state a Content-Length or use chunked encoding, and check any proxy on the way."


class EndCheck:
    def __init__(self, uri: str, get: Callable[[dict[str, str]], Response], *, unpacked: bool) -> None:
        self._uri, self._get, self._unpacked = uri, get, unpacked
        # The file is known to have at least this many bytes, so two shorter bodies that agree are both cut.
        self._least = 0

    def confirm(self, size: int, start: bytes, *, stated: int | None) -> None:
        """Raise Transient unless another response shows that the file ends after `size` bytes."""
        if size != stated and not (size >= self._least and self._ends_at(size, start)):
            raise Transient(
                f"{self._uri} states no length, and ended after {size} bytes, which another request "
                "did not confirm",
                _FIX,
            )

    def _ends_at(self, size: int, start: bytes) -> bool:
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
                other, other_start = total or end, start
            elif response.length is not None:
                other, other_start = response.length, start
            else:
                other, other_start = _measure(response)
        if not (start.startswith(other_start) or other_start.startswith(start)):
            return other == size or (self._unpacked and start.startswith(_DATED_FORMATS))
        self._least = max(size, other)
        return other == size


def _measure(response: Response) -> tuple[int, bytes]:
    size, start = 0, b""
    for chunk in response.chunks(_BLOCK):
        size += len(chunk)
        start += chunk[: START - len(start)]
    return size, start


class CheckedBody:
    """Holds a reply to its own Content-Digest, and to a length that only the probe has stated."""

    version_id: str | None = None

    def __init__(
        self,
        reply: Response,
        uri: str,
        least: int,
        probe: Callable[[], object],
        confirm_end: Callable[[int, bytes], None] | None = None,
    ) -> None:
        """`confirm_end` is given the body's length and its first bytes."""
        self._confirm_end, self._start = confirm_end, b""
        self.checksum = reply.checksum
        self._reply, self._uri, self._least, self._probe = reply, uri, least, probe
        self._expected = digest_of_range(reply)
        self._digest, self._received = hashlib.sha256(), 0

    def chunks(self, size: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(size))
        while count := self.readinto(buffer):
            yield buffer[:count]

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._reply.readinto(buffer)
        self._received += count
        self._start += buffer[: min(count, START - len(self._start))]
        if self._expected:
            self._digest.update(buffer[:count])
            if not count and self._digest.digest() != self._expected:
                raise Corrupt(f"a range of {self._uri} does not match its Content-Digest")
        if not count and self._received < self._least:
            self._probe()  # In case the file has really shrunk.
            raise Transient(f"{self._uri} ended after {self._received} bytes, where more were due")
        if not count and self._confirm_end:
            self._confirm_end(self._received, self._start)
        return count

    def close(self) -> None:
        self._reply.close()
