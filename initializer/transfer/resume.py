"""The resume log: what has been downloaded so far, for the run that follows a crash.

Nothing here is synced or trusted: each record holds a checksum, and counts only if the bytes on
disk still have it. So a power cut costs a download, and never a wrong file.
"""

import json
import os
import struct
from collections import defaultdict
from collections.abc import Iterator

from initializer.core.types import Algorithm
from initializer.fs.files import CHUNK_BYTES, read_range, sha256_of
from initializer.fs.pagecache import release
from initializer.fs.staging import StagedFile, WorkArea, create_file, write_at
from initializer.transfer.checksums import CRCS, Crc, Data, crc_functions

# An object's name, the start and end of one unbroken run of its bytes, their CRC, and its index in CRCS.
_SPAN = struct.Struct("<32sQQQB")
_MAX_RECORD_BYTES = 4096


class Span:
    """An unbroken range of a file that one stream has written, with its CRC. `save` rewrites its record."""

    def __init__(self, descriptor: int, position: int, name: str, start: int, algorithm: Algorithm) -> None:
        self._descriptor = descriptor
        self._position = position
        self._name = name.encode()
        self._start = start
        self._extend_crc, _ = crc_functions(algorithm)
        self._kind = CRCS.index(algorithm)
        self.crc = self.length = 0

    def extend(self, data: Data) -> None:
        self.crc = self._extend_crc(data, self.crc)
        self.length += len(data)

    def save(self) -> None:
        record = _SPAN.pack(self._name, self._start, self._start + self.length, self.crc, self._kind)
        write_at(self._descriptor, record, self._position)


class ResumeLog:
    """Records the spans of large files, and the files that are finished, in two files of the work area.

    An object is known by the name of its staged file, which is 32 characters long.
    """

    def __init__(self, area: WorkArea) -> None:
        self._spans: dict[str, list[tuple[int, int, int, int]]] = defaultdict(list)
        self._span_file = create_file(area.location("spans"), keep=True)
        with open(self._span_file, "rb", closefd=False) as file:
            while len(record := file.read(_SPAN.size)) == _SPAN.size:
                name, start, end, crc, kind = _SPAN.unpack(record)
                self._spans[name.decode(errors="replace")].append((start, end, crc, kind))
        os.lseek(self._span_file, sum(map(len, self._spans.values())) * _SPAN.size, os.SEEK_SET)
        self._finished_file = create_file(area.location("finished"), keep=True, append=True)
        with open(self._finished_file, "rb", closefd=False) as file:
            lines = iter(lambda: file.readline(_MAX_RECORD_BYTES), b"")
            self._finished = {line[:32].decode(errors="replace"): line[32:] for line in lines}

    def new_span(self, location: str, start: int, algorithm: Algorithm) -> Span:
        """Begin a span. With the store's own kind of CRC, one pass serves the log and the verification."""
        # The file's offset marks the next free record. Worker processes share it, and a seek is atomic.
        position = os.lseek(self._span_file, _SPAN.size, os.SEEK_CUR) - _SPAN.size
        return Span(self._span_file, position, _name(location), start, algorithm)

    def take_spans(self, location: str, descriptor: int) -> Iterator[tuple[int, int]]:
        """The ranges that an earlier run left whole, by their start. They may overlap."""
        buffer = memoryview(bytearray(CHUNK_BYTES))
        for start, end, expected, kind in sorted(self._spans.pop(_name(location), ())):
            if kind < len(CRCS) and start < end <= os.fstat(descriptor).st_size:
                crc = Crc(CRCS[kind])
                for chunk in read_range(descriptor, start, end, buffer):
                    crc.update(chunk)
                release(descriptor, start, end - start)
                if crc.value == expected:
                    yield start, end

    def finish(self, file: StagedFile, *, md5: bool) -> None:
        """Record a verified file. `md5` is the setting that it was checked under."""
        record = json.dumps([file.size, file.sha256, file.verified_by, file.version_id, md5])
        # The line break goes first, so that a record cut short does not spoil the next.
        os.write(self._finished_file, f"\n{_name(file.location)}{record}".encode())

    def take_finished(self, location: str, *, md5: bool) -> StagedFile | None:
        """A file that an earlier run finished, unless this run would have checked it differently."""
        if (record := self._finished.pop(_name(location), None)) is None:
            return None
        try:
            size, sha256, verified_by, version_id, under_md5 = json.loads(record)
            file = StagedFile(location, size, sha256, str(verified_by), version_id=version_id)
            if under_md5 != md5 and (file.unchecked or file.verified_by.startswith("md5")):
                return None
            if os.lstat(location).st_size == size and sha256_of(location) == sha256:
                return file
        except (ValueError, TypeError, OSError, RecursionError):
            pass
        return None

    def close(self) -> None:
        os.close(self._span_file)
        os.close(self._finished_file)


def _name(location: str) -> str:
    return location[-32:]
