"""Checks on an HTTP reply that the shared ones, on the whole file, cannot make."""

import hashlib
from collections.abc import Callable

from initializer.core.errors import Corrupt, Transient
from initializer.net.response import Response
from initializer.sources.http.checksums import digest_of_range


class CheckedBody:
    """Holds a reply to its own Content-Digest, and to a length that only the probe has stated."""

    version_id: str | None = None

    def __init__(self, reply: Response, uri: str, least: int, probe: Callable[[], object]) -> None:
        self.checksum = reply.checksum
        self._reply, self._uri, self._least, self._probe = reply, uri, least, probe
        self._expected = digest_of_range(reply)
        self._digest, self._received = hashlib.sha256(), 0

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._reply.readinto(buffer)
        self._received += count
        if self._expected:
            self._digest.update(buffer[:count])
            if not count and self._digest.digest() != self._expected:
                raise Corrupt(f"a range of {self._uri} does not match its Content-Digest")
        if not count and self._received < self._least:
            self._probe()  # In case the file has really shrunk.
            raise Transient(f"{self._uri} ended after {self._received} bytes, where more were due")
        return count

    def close(self) -> None:
        self._reply.close()
