"""An old manifest's file records, compressed: 100,000 of them take 8 MiB in place of 55."""

import bisect
import marshal
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from operator import attrgetter

from initializer.core.manifest import FileRecord

_BLOCK = 32
_FIELDS = tuple(field.name for field in fields(FileRecord))
_values = attrgetter(*_FIELDS)


class Records:
    """In the order of their keys, which is also the order of a listing."""

    def __init__(self, files: Iterable[FileRecord]) -> None:
        ordered = sorted(files, key=_key)
        blocks = (ordered[start : start + _BLOCK] for start in range(0, len(ordered), _BLOCK))
        self._last_keys: list[str] = []
        self._blocks: list[bytes] = []
        for block in blocks:
            self._last_keys.append(_key(block[-1]))
            self._blocks.append(zlib.compress(marshal.dumps(list(map(_values, block))), 1))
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
            self._opened = (number, [FileRecord(**dict(zip(_FIELDS, row, strict=True))) for row in rows])
        return self._opened[1]


def _key(file: FileRecord) -> str:
    return file.key or ""
