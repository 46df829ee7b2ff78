"""Confirms the end of a body that only a closed connection marks, since a cut looks just the same.

TLS has a closing message of its own. It settles nothing: many servers omit it after a whole body, and a
proxy sends it after a cut one.
"""

from collections.abc import Callable

from initializer.core.errors import Transient
from initializer.http.response import Response, range_header
from initializer.http.status import error_for_response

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
