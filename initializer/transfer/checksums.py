"""SHA-256 and the store's own checksum, computed in one pass."""

import hashlib
from collections.abc import Callable
from typing import Protocol

from initializer.core.types import Algorithm, Checksum

Data = bytes | memoryview


class _Hash(Protocol):
    def update(self, data: Data, /) -> None: ...
    def digest(self) -> bytes: ...


class _Crc:
    def __init__(self, function: Callable[[Data, int], int], width: int) -> None:
        self._function = function
        self._width = width
        self._value = 0

    def update(self, data: Data, /) -> None:
        self._value = self._function(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._width)


class _Composite:
    """The checksum of the parts' checksums."""

    def __init__(self, algorithm: Algorithm, part_sizes: tuple[int, ...]) -> None:
        self._algorithm = algorithm
        self._later_sizes = list(reversed(part_sizes))
        self._left = self._later_sizes.pop()
        self._part = _new(algorithm)
        self._whole = _new(algorithm)

    def update(self, data: Data, /) -> None:
        while self._later_sizes and len(data) >= self._left:
            self._part.update(data[: self._left])
            self._whole.update(self._part.digest())
            data = data[self._left :]
            self._part, self._left = _new(self._algorithm), self._later_sizes.pop()
        self._part.update(data)
        self._left -= len(data)

    def digest(self) -> bytes:
        self.update(b"")  # Closes any empty parts at the end.
        self._whole.update(self._part.digest())
        return self._whole.digest()


def _new(algorithm: Algorithm, size: int = 0) -> _Hash:
    if algorithm == "crc32":
        # Ten times as fast as zlib's or awscrt's. ISA-L's is as fast, but leaves the vector
        # registers in a state that slows the next SHA-256 by half on Intel processors.
        from zlib_ng.zlib_ng import crc32

        return _Crc(crc32, 4)
    if algorithm in ("crc32c", "crc64nvme"):
        from awscrt import checksums

        return _Crc(getattr(checksums, algorithm), 4 if algorithm == "crc32c" else 8)
    if algorithm.startswith("git-"):
        return hashlib.new(algorithm.removeprefix("git-"), b"blob %d\0" % size, usedforsecurity=False)
    return hashlib.new(algorithm, usedforsecurity=False)


class Digests:
    def __init__(self, expected: Checksum | None = None, size: int | None = None) -> None:
        self.expected = expected
        self.sha256 = hashlib.sha256()
        # None if the store offers nothing, or the SHA-256 that is computed anyway.
        self.other: _Hash | None = None
        self._matched: bool | None = None
        if expected and expected.part_sizes:
            self.other = _Composite(expected.algorithm, expected.part_sizes)
        elif expected and expected.algorithm != "sha256":
            self.other = _new(expected.algorithm, size or 0)

    def update(self, data: Data) -> None:
        self.sha256.update(data)
        if self.other:
            self.other.update(data)

    def match(self) -> bool:
        """After the last byte."""
        if self._matched is None:
            self._matched = not self.expected or (self.other or self.sha256).digest() == self.expected.value
        return self._matched
