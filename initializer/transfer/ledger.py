"""What has been fetched so far, for the run that follows a crash.

Nothing here is synced or trusted: each record holds a checksum, and counts only if the bytes on
disk still have it. So a power cut costs a download, and never a wrong file.
"""

import itertools
import json
import os
import struct
from collections import defaultdict
from collections.abc import Iterator

from initializer.transfer.checksums import Data
from initializer.volume.files import CHUNK, read_range, sha256_of
from initializer.volume.staged import StagedFile, create_file, write_at

# An object's name, then the start, end and CRC-32 of one unbroken run of its bytes.
_SPAN = struct.Struct("<32sQQI")


class Span:
    """Follows one stream, rewriting one record as it grows."""

    def __init__(self, descriptor: int, slot: int, name: str, start: int) -> None:
        from zlib_ng.zlib_ng import crc32

        self._crc32 = crc32
        self._descriptor = descriptor
        self._position = slot * _SPAN.size
        self._name = name.encode()
        self._start = self._end = start
        self._crc = 0

    def extend(self, data: Data) -> None:
        self._crc = self._crc32(data, self._crc)
        self._end += len(data)
        write_at(self._descriptor, _SPAN.pack(self._name, self._start, self._end, self._crc), self._position)


class Ledger:
    """Objects are known by their staged file, whose name is 32 characters long."""

    def __init__(self, folder: str) -> None:
        self._spans: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        self._finished: dict[str, bytes] = {}
        self._span_file = create_file(f"{folder}/spans", keep=True)
        with open(self._span_file, "rb", closefd=False) as file:
            while len(record := file.read(_SPAN.size)) == _SPAN.size:
                name, start, end, crc = _SPAN.unpack(record)
                self._spans[name.decode(errors="replace")].append((start, end, crc))
        self._slots = itertools.count(sum(map(len, self._spans.values())))
        self._finished_file = create_file(f"{folder}/finished", keep=True, append=True)
        with open(self._finished_file, "rb", closefd=False) as file:
            self._finished = {line[:32].decode(errors="replace"): line[32:] for line in file}

    def new_span(self, location: str, start: int) -> Span:
        return Span(self._span_file, next(self._slots), _name(location), start)

    def has_spans(self, location: str) -> bool:
        return _name(location) in self._spans

    def take_spans(self, location: str, descriptor: int) -> Iterator[tuple[int, int]]:
        """The ranges that an earlier run left whole, by their start. They may overlap."""
        from zlib_ng.zlib_ng import crc32

        buffer = memoryview(bytearray(CHUNK))
        for start, end, expected in sorted(self._spans.pop(_name(location), ())):
            crc, offset = 0, start
            for chunk in read_range(descriptor, start, min(end, os.fstat(descriptor).st_size), buffer):
                crc, offset = crc32(chunk, crc), offset + len(chunk)
            if start < offset == end and crc == expected:
                yield start, end

    def finish(self, file: StagedFile) -> None:
        record = json.dumps([file.size, file.sha256, file.verified_by, file.version_id])
        # The line break goes first, so that a record cut short does not spoil the next.
        os.write(self._finished_file, f"\n{_name(file.location)}{record}".encode())

    def take_finished(self, location: str) -> StagedFile | None:
        if (record := self._finished.pop(_name(location), None)) is None:
            return None
        try:
            size, sha256, verified_by, version_id = json.loads(record)
            if os.lstat(location).st_size == size and sha256_of(location) == sha256:
                return StagedFile(location, size, sha256, verified_by, version_id=version_id)
        except (ValueError, TypeError, OSError, RecursionError):
            pass
        return None

    def close(self) -> None:
        os.close(self._span_file)
        os.close(self._finished_file)


def _name(location: str) -> str:
    return location[-32:]
