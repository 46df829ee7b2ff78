"""GGUF: metadata, a table of tensors, then their data. A large model is split into numbered files."""

import math
import posixpath
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from initializer.formats.reading import FileReference, FormatError, Reader, Unchecked, WrongFormat, damaged

_STRING, _ARRAY = 8, 9
# The width in bytes of each other type of metadata value.
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# By tensor type, how many elements a block holds and how many bytes it takes.
BLOCKS = {
    0: (1, 4),
    1: (1, 2),
    2: (32, 18),
    3: (32, 20),
    6: (32, 22),
    7: (32, 24),
    8: (32, 34),
    10: (256, 84),
    11: (256, 110),
    12: (256, 144),
    13: (256, 176),
    14: (256, 210),
    15: (256, 292),
    16: (256, 66),
    17: (256, 74),
    18: (256, 98),
    19: (256, 50),
    20: (32, 18),
    21: (256, 110),
    22: (256, 82),
    23: (256, 136),
    24: (1, 1),
    25: (1, 2),
    26: (1, 4),
    27: (1, 8),
    28: (1, 8),
    29: (256, 56),
    30: (1, 2),
    34: (256, 54),
    35: (256, 66),
    39: (32, 17),
}
_MAX_KEY_BYTES = 2**16
_MAX_DIMENSIONS = 64
_MAX_PARTS = 1000
_MAX_DEPTH = 16
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_BLOCK = re.compile(rb"blk\.(\d{1,6})\.")
_LAYOUT_KEYS = (b"general.alignment", b"split.count", b"split.no")
_MAX_KEPT_KEYS = 1000
_MAX_KEPT_BYTES = 200


class ArrayLength(NamedTuple):
    length: int


# Numbers are read as unsigned integers, and a long string as an empty one.
Metadata = dict[bytes, int | bytes | ArrayLength]


class Summary(NamedTuple):
    """What a file's header says of the model, and what its table of tensors has."""

    metadata: Metadata
    blocks: set[int]
    # The rows of the embeddings, or 0 if there are none.
    embeddings: int


def read(reader: Reader) -> Iterator[FileReference]:
    header = _GgufHeader(reader)
    numbers = {key: value for key, value in header.metadata().items() if isinstance(value, int)}
    count, number = numbers.get(b"split.count", 0), numbers.get(b"split.no", 0) + 1
    name = _PART_NAME.fullmatch(posixpath.basename(reader.path))
    if name and int(name[3]) == count:
        yield from _parts(name[1], count)
    if not (alignment := numbers.get(b"general.alignment", 32)):
        raise damaged("its alignment is zero")
    length = max((end for _, _, end in header.tensors()), default=0)
    end = reader.position + -reader.position % alignment + length
    if length:
        reader.require_size(end)
    if count > 1 and (not name or (int(name[2]), int(name[3])) != (number, count)):
        raise _misnamed_part(reader, number, count, end + -end % alignment)


def summarise(reader: Reader) -> Summary:
    header, blocks, embeddings = _GgufHeader(reader), set[int](), 0
    metadata = header.metadata()
    for name, shape, _ in header.tensors():
        if block := _BLOCK.match(name):
            blocks.add(int(block[1]))
        elif name == b"token_embd.weight" and len(shape) == 2:
            embeddings = shape[1]
    return Summary(metadata, blocks, embeddings)


def _parts(stem: str, count: int) -> Iterator[FileReference]:
    """Yield the parts of a split model, which llama.cpp finds by their names."""
    for number in range(1, count + 1) if 1 < count <= _MAX_PARTS else ():
        yield FileReference(f"{stem}-{number:05}-of-{count:05}.gguf", "gguf", code_if_missing="missing-shard")


def _misnamed_part(reader: Reader, number: int, count: int, end: int) -> FormatError:
    """Explain a part whose name gives other numbers than its header. Its tensors take it up to `end`."""
    detail = f"is part {number} of a model that was split into {count}"
    fix = (
        f"upload all {count} parts under their own names, such as NAME-{number:05}-of-{count:05}.gguf, "
        "or join them with `llama-gguf-split --merge`."
    )
    if end + 4 <= reader.size:
        reader.seek(end)
        if reader.take(4) == b"GGUF":
            return FormatError("split-file", f"{detail}, with other parts appended, as by cat", fix)
    return FormatError("split-file", f"{detail}, and its name does not say so", fix)


class _GgufHeader:
    """Reads a header in its order: the metadata, and then the tensors."""

    def __init__(self, reader: Reader) -> None:
        if not b"GGUF".startswith(reader.head[:4]):
            raise WrongFormat
        reader.skip(4)
        self._reader = reader
        self._order: Literal["little", "big"] = "big" if reader.head[4:6] == b"\0\0" else "little"
        if (version := self.number(4)) not in (2, 3):
            raise Unchecked(f"it is in version {version} of GGUF")
        self._tensors, self._pairs = self.number(8), self.number(8)

    def number(self, width: int) -> int:
        return self._reader.number(width, self._order)

    def metadata(self) -> Metadata:
        found: Metadata = {}
        for _ in range(self._pairs):
            self._reader.budget.step()
            if (length := self.number(8)) > _MAX_KEY_BYTES:
                raise damaged("a key in its metadata is too long")
            key, value = self._reader.take(length), self._value()
            if length <= _MAX_KEPT_BYTES and (len(found) < _MAX_KEPT_KEYS or key in _LAYOUT_KEYS):
                found[key] = value
        return found

    def _value(self) -> int | bytes | ArrayLength:
        if (kind := self.number(4)) in _WIDTHS:
            return self.number(_WIDTHS[kind])
        if kind == _STRING:
            return self._short_string()
        if kind != _ARRAY:
            raise damaged("its metadata holds a value of no known type")
        kind, count = self.number(4), self.number(8)
        self._skip_values(kind, count, 1)
        return ArrayLength(count)

    def _short_string(self) -> bytes:
        if (length := self.number(8)) <= _MAX_KEPT_BYTES:
            return self._reader.take(length)
        self._reader.skip(length)
        return b""

    def _skip_values(self, kind: int, count: int, depth: int) -> None:
        reader = self._reader
        if kind in _WIDTHS:
            reader.skip(count * _WIDTHS[kind])
        elif kind == _STRING:
            self._skip_strings(count)
        elif kind == _ARRAY and depth < _MAX_DEPTH:
            for _ in range(count):
                reader.budget.step()
                self._skip_values(self.number(4), self.number(8), depth + 1)
        else:
            raise damaged("its metadata holds a value of no known type")

    def _skip_strings(self, count: int) -> None:
        """Skip strings a block at a time, because a vocabulary has hundreds of thousands."""
        reader, order = self._reader, self._order
        while count:
            start, before = reader.position, count
            reader.require_size(start + 8 * count)
            block, offset = reader.take(min(8 * count, 2**16)), 0
            while count and offset + 8 <= len(block):
                offset += 8 + int.from_bytes(block[offset : offset + 8], order)
                count -= 1
            reader.budget.step(1 + (before - count) // 4)
            reader.seek(start + offset)

    def tensors(self) -> Iterator[tuple[bytes, list[int], int]]:
        """Yield each tensor's name, its shape, and where it ends, counted from the start of the data."""
        for _ in range(self._tensors):
            self._reader.budget.step(4)
            name = self._short_string()
            if (dimensions := self.number(4)) > _MAX_DIMENSIONS:
                raise damaged("a tensor has too many dimensions")
            shape = [self.number(8) for _ in range(dimensions)]
            # A tensor of a type that is newer than BLOCKS counts as empty, so only its start is checked.
            per_block, block_size = BLOCKS.get(self.number(4), (1, 0))
            yield name, shape, self.number(8) + math.prod(shape) // per_block * block_size
