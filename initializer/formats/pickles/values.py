"""Placeholders for the objects that a pickle would build, and the stack and memo that hold them.

They keep only what shows a pickle's imports and the sizes of its raw arrays, so that memory stays bounded.
"""

import enum
import math
import re
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from initializer.formats.pickles.opcodes import invalid
from initializer.formats.reading import Unchecked

# The attributes of joblib's NumpyArrayWrapper.
WRAPPER_KEYS = ("subclass", "shape", "order", "dtype", "allow_mmap", "numpy_array_alignment_bytes")
# Bytes for each element, by the start of a PyTorch storage's name.
_STORAGE_WIDTHS = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_MAX_TUPLE_TEXT_CHARACTERS = 24

# Picklers work in batches of 1,000 items, so only a very long tuple goes deeper than this.
_MAX_FOLLOWED_DEPTH = 16_000
_MAX_DEPTH = 1_000_000
_MAX_MEMO_VALUES = 24_000
# A full memo keeps this many of its latest values, whatever they are.
_RECENT_MEMO_VALUES = 2000


class Opaque(enum.Enum):
    """A value whose content is not followed."""

    # It may be anything, a string included.
    ANYTHING = enum.auto()
    # It is certainly not a string.
    OBJECT = enum.auto()
    # It was dropped to save memory, so it may be a value that we follow.
    FORGOTTEN = enum.auto()


@dataclass(frozen=True, order=True, slots=True)
class Import:
    """A class or function that the pickle imports."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


def is_array_wrapper(value: object) -> bool:
    """Whether `value` is joblib's wrapper class, or the copy of it in old releases of scikit-learn."""
    return isinstance(value, Import) and str(value).endswith("joblib.numpy_pickle.NumpyArrayWrapper")


class ArrayWrapper:
    """An instance of joblib's wrapper. An array's raw bytes follow the BUILD opcode that fills it."""


@dataclass(slots=True, eq=False)
class Dtype:
    """A NumPy dtype: the arguments that made it, and the state that BUILD gave it."""

    arguments: object
    state: object = None


class RawArray(NamedTuple):
    """The bytes that joblib writes after a wrapper."""

    # None for an array of objects, which is a pickle of its own.
    size: int | None
    # Since joblib 1.2, a byte gives the length of the padding before the array.
    is_padded: bool


def tuple_item(item: object) -> object:
    """Return what a tuple keeps of an item, so that no placeholder grows with the pickle."""
    too_long = isinstance(item, str) and len(item) > _MAX_TUPLE_TEXT_CHARACTERS
    return Opaque.ANYTHING if too_long or isinstance(item, tuple | dict | Dtype) else item


def raw_array(state: object) -> RawArray:
    """Describe what follows a wrapper with this state. Raise Unchecked if joblib writes no such state."""
    match state if isinstance(state, dict) and Opaque.ANYTHING not in state else None:
        case {"shape": tuple(shape), "dtype": Dtype() as dtype, **rest}:
            alignment = rest.get("numpy_array_alignment_bytes")
            if all(type(number) is int and number >= 0 for number in (*shape, alignment or 0)):
                width = _item_size(dtype)
                return RawArray(None if width is None else width * math.prod(shape), alignment is not None)
    raise Unchecked("a joblib array is described in an unusual way")


def _item_size(dtype: Dtype) -> int | None:
    """Return the bytes in one element, or None if the elements hold Python objects."""
    match dtype.arguments, dtype.state:
        case (str(code), 0, 1), (3 | 4, _, _, _, _, int(size), _, int(flags), *_):
            has_objects = bool(flags & 1)
            if re.fullmatch(r"[SUV]\d+", code) and size >= 0:
                return None if has_objects else size
            if re.fullmatch(r"O[48]?", code) and has_objects:
                return None
            if re.fullmatch(r"[biufcmM]\d\d?", code, re.ASCII) and not has_objects:
                return int(code[1:])
    raise Unchecked("a joblib array has an unusual type")


def storage_of(persistent_id: object) -> dict[str, int]:
    """Return the key and the minimum size in bytes of the PyTorch storage that a persistent ID names."""
    match persistent_id:
        case ("storage", Import(name=name), str(key), _, int(count), *_):
            return {key: count * _STORAGE_WIDTHS.get(name.removesuffix("Storage"), 1)}
    return {}


class Stack:
    """An unpickler's stack. Values above _MAX_FOLLOWED_DEPTH become Opaque.FORGOTTEN."""

    def __init__(self) -> None:
        self._values: list[object] = []
        # The height at each mark. Nothing below the last can be reached.
        self._marks = [0]

    def push(self, value: object) -> None:
        if (height := len(self._values)) > _MAX_DEPTH:
            raise Unchecked("it holds too long a tuple")
        self._values.append(value if height < _MAX_FOLLOWED_DEPTH else Opaque.FORGOTTEN)

    def mark(self) -> None:
        if len(self._marks) > _MAX_FOLLOWED_DEPTH:
            raise Unchecked("it is nested too deeply")
        self._marks.append(len(self._values))

    def is_at_mark(self) -> bool:
        return len(self._values) == self._marks[-1]

    def top(self) -> object:
        if len(self._values) == self._marks[-1]:
            raise invalid("an opcode lacks its operands")
        return self._values[-1]

    def pop(self, count: int) -> list[object]:
        if (start := len(self._values) - count) < self._marks[-1]:
            raise invalid("an opcode lacks its operands")
        values = self._values[start:]
        del self._values[start:]
        return values

    def pop_to_mark(self) -> list[object]:
        if len(self._marks) == 1:
            raise invalid("an opcode lacks its operands")
        values = self.pop(len(self._values) - self._marks[-1])
        self._marks.pop()
        return values


class Memo:
    """An unpickler's memo. When full, it forgets old values, except those that show what is imported.

    It does fill up, because a vocabulary stores millions of strings.
    """

    def __init__(self, kept_strings: set[str]) -> None:
        self._values: dict[int, object] = {}
        self._kept_strings = kept_strings
        self._next_index = 0
        self._has_given_indexes = self._has_forgotten = False

    def is_empty(self) -> bool:
        return not self._values

    def keep(self, *strings: str) -> None:
        """Never forget these strings."""
        self._kept_strings.update(strings)

    def put(self, index: int | None, value: object) -> None:
        """Store a value. With no index it takes the next one, as the MEMOIZE opcode does."""
        if index is not None:
            self._has_given_indexes = True
        elif self._has_given_indexes:
            # The next index is the number stored, which we no longer know once some are forgotten.
            raise Unchecked("it numbers its memo in two ways")
        else:
            index, self._next_index = self._next_index, self._next_index + 1
        self._values[index] = value
        if len(self._values) > _MAX_MEMO_VALUES:
            self._forget()

    def get(self, index: int) -> object:
        if index not in self._values and not self._has_forgotten:
            raise invalid("it refers to a value that it never stored")
        return self._values.get(index, Opaque.FORGOTTEN)

    def _forget(self) -> None:
        self._has_forgotten = True
        for index, value in list(islice(self._values.items(), _MAX_MEMO_VALUES - _RECENT_MEMO_VALUES)):
            if isinstance(value, dict):
                value[Opaque.ANYTHING] = None
            if not (
                value in self._kept_strings if isinstance(value, str) else isinstance(value, Import | Dtype)
            ):
                del self._values[index]
        if len(self._values) > _MAX_MEMO_VALUES * 3 // 4:
            raise Unchecked("it holds too many types")
