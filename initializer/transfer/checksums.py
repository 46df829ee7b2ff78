"""SHA-256 and the store's own checksum, computed in one pass."""

import bisect
import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Protocol

from initializer.core.types import Algorithm, Checksum

Data = bytes | memoryview

CRCS: tuple[Algorithm, ...] = ("crc32", "crc32c", "crc64nvme")


class _Hash(Protocol):
    def update(self, data: Data, /) -> None: ...
    def digest(self) -> bytes: ...


class Crc:
    """A running CRC. It can append another range's CRC, so ranges may be summed in any order."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.value = 0
        self._width = 8 if algorithm == "crc64nvme" else 4
        self._extend, self._combine = crc_functions(algorithm)

    def update(self, data: Data, /) -> None:
        self.value = self._extend(data, self.value)

    def append_crc(self, crc: int, length: int) -> None:
        self.value = self._combine(self.value, crc, length)

    def digest(self) -> bytes:
        return self.value.to_bytes(self._width)


@functools.cache
def crc_functions(algorithm: Algorithm) -> tuple[Callable[[Data, int], int], Callable[[int, int, int], int]]:
    """The function that extends a CRC with more bytes, and the one that joins two CRCs."""
    if algorithm == "crc32":
        # Ten times as fast as zlib's or awscrt's. ISA-L's is as fast, but leaves the vector
        # registers in a state that slows the next SHA-256 by half on Intel processors.
        from zlib_ng.zlib_ng import crc32, crc32_combine

        return crc32, crc32_combine
    from awscrt import checksums

    return getattr(checksums, algorithm), getattr(checksums, f"combine_{algorithm}")


class _Composite:
    """A multipart upload's checksum, which is the checksum of its parts' checksums."""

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

    def append_crc(self, crc: int, length: int) -> None:
        """Add a range by its CRC. The range must lie inside one part."""
        self.update(b"")  # Closes the part before it.
        assert isinstance(self._part, Crc)
        self._part.append_crc(crc, length)
        self._left -= length

    def digest(self) -> bytes:
        self.update(b"")  # Closes any empty parts at the end.
        self._whole.update(self._part.digest())
        return self._whole.digest()


def _new(algorithm: Algorithm, size: int = 0) -> _Hash:
    if algorithm in CRCS:
        return Crc(algorithm)
    if algorithm.startswith("git-"):
        return hashlib.new(algorithm.removeprefix("git-"), b"blob %d\0" % size, usedforsecurity=False)
    return hashlib.new(algorithm, usedforsecurity=False)


class Digests:
    """A file's SHA-256, and the digest to compare with the store's `expected` checksum."""

    def __init__(self, expected: Checksum | None = None, size: int | None = None) -> None:
        self.expected = expected
        self.size = size
        # Set if the store's checksum is made of CRCs, which `append_crc` can then supply.
        self.crc_algorithm = expected.algorithm if expected and expected.algorithm in CRCS else None
        part_sizes = expected.part_sizes if expected and self.crc_algorithm else ()
        self._crc_edges = [*itertools.accumulate(part_sizes[:-1]), sys.maxsize]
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

    def crc_edge_after(self, offset: int) -> int:
        """Where the next part of a composite CRC begins. A range for `append_crc` may not cross that."""
        return self._crc_edges[bisect.bisect(self._crc_edges, offset)]

    def append_crc(self, crc: int, length: int) -> None:
        """Add a range by its CRC, in place of `update`. The caller gives its bytes to `sha256` alone."""
        assert isinstance(self.other, Crc | _Composite)
        self.other.append_crc(crc, length)

    def match(self) -> bool:
        """Whether the bytes match the expected checksum, if any. Call it after the last byte."""
        if self._matched is None:
            self._matched = not self.expected or (self.other or self.sha256).digest() == self.expected.value
        return self._matched


def worth_checking(offered: Iterable[Checksum | None], *, md5: bool) -> list[Checksum]:
    """Choose the checksums to verify: all that the store vouches for, or else its hints.

    MD5 is slow, so it counts only where it is alone.
    """
    usable = [checksum for checksum in offered if checksum and (md5 or checksum.algorithm != "md5")]
    if len(usable) < 2:
        return usable
    best = min(map(_weakness, usable))
    chosen = {checksum for checksum in usable if _weakness(checksum) == best}
    return sorted(chosen, key=lambda checksum: (checksum.label != "sha256", checksum.label))


def _weakness(checksum: Checksum) -> tuple[bool, bool]:
    return checksum.hint, checksum.algorithm == "md5"
