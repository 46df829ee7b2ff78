"""Checks on an HTTP reply that the shared ones, on the whole file, cannot make."""

import hashlib
from collections.abc import Callable, Iterator

from initializer.core.errors import Corrupt, Transient
from initializer.http.response import Response
from initializer.sources.http.checksums import digest_of_range
from initializer.sources.http.ending import START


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
