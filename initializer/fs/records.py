"""The file records of the previous manifest, compressed in memory."""

import bisect
import marshal
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from operator import attrgetter

from initializer.core.manifest import FileRecord

_RECORDS_PER_BLOCK = 32
_RECORD_FIELDS = tuple(field.name for field in fields(FileRecord))
_record_values = attrgetter(*_RECORD_FIELDS)


class CompressedRecords:
    """A manifest's file records, compressed in blocks: 100,000 of them take 8 MiB in place of 55.

    They are sorted by key, as a listing is, so consecutive lookups mostly hit the block that is already open.
    """

    def __init__(self, files: Iterable[FileRecord]) -> None:
        ordered = sorted(files, key=_record_key)
        blocks = (
            ordered[start : start + _RECORDS_PER_BLOCK]
            for start in range(0, len(ordered), _RECORDS_PER_BLOCK)
        )
        self._last_keys: list[str] = []
        self._blocks: list[bytes] = []
        for block in blocks:
            self._last_keys.append(_record_key(block[-1]))
            self._blocks.append(zlib.compress(marshal.dumps(list(map(_record_values, block))), 1))
        self._opened: tuple[int, list[FileRecord]] = (-1, [])

    def __iter__(self) -> Iterator[FileRecord]:
        for number in range(len(self._blocks)):
            yield from self._block(number)

    def with_key(self, key: str) -> Iterator[FileRecord]:
        for number in range(bisect.bisect_left(self._last_keys, key), len(self._blocks)):
            yield from (file for file in self._block(number) if file.key == key)
            if self._last_keys[number] != key:
                return

    def _block(self, number: int) -> list[FileRecord]:
        if self._opened[0] != number:
            rows = marshal.loads(zlib.decompress(self._blocks[number]))
            self._opened = (
                number,
                [FileRecord(**dict(zip(_RECORD_FIELDS, row, strict=True))) for row in rows],
            )
        return self._opened[1]


def _record_key(file: FileRecord) -> str:
    return file.key or ""
