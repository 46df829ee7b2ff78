"""An unpickler's stack and memo, in bounded memory. What they drop becomes Opaque.FORGOTTEN."""

from itertools import islice

from initializer.formats.pickles.opcodes import invalid
from initializer.formats.pickles.values import Dtype, Import, Opaque
from initializer.formats.reading import Unchecked

# Picklers work in batches of 1,000 items, so only a very long tuple goes deeper than this.
_DEEPEST_FOLLOWED = 16_000
_DEEPEST = 1_000_000
_MAX_STORED = 24_000
_LATEST_KEPT = 2000


class Stack:
    def __init__(self) -> None:
        self._values: list[object] = []
        # The height at each mark. Nothing below the last can be reached.
        self._marks = [0]

    def push(self, value: object) -> None:
        if (height := len(self._values)) > _DEEPEST:
            raise Unchecked("it holds too long a tuple")
        self._values.append(value if height < _DEEPEST_FOLLOWED else Opaque.FORGOTTEN)

    def mark(self) -> None:
        if len(self._marks) > _DEEPEST_FOLLOWED:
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
    """A vocabulary stores millions of strings. When full, this keeps the values that say what is imported."""

    def __init__(self, kept_strings: set[str]) -> None:
        self._values: dict[int, object] = {}
        self._kept_strings = kept_strings
        self._next_index = 0
        self._has_given_indexes = self._has_forgotten = False

    def is_empty(self) -> bool:
        return not self._values

    def keep(self, *strings: str) -> None:
        self._kept_strings.update(strings)

    def put(self, index: int | None, value: object) -> None:
        """With no index the value takes the next one, as MEMOIZE has it."""
        if index is not None:
            self._has_given_indexes = True
        elif self._has_given_indexes:
            # The next index is the number stored, which we no longer know once some are forgotten.
            raise Unchecked("it numbers its memo in two ways")
        else:
            index, self._next_index = self._next_index, self._next_index + 1
        self._values[index] = value
        if len(self._values) > _MAX_STORED:
            self._forget()

    def get(self, index: int) -> object:
        if index not in self._values and not self._has_forgotten:
            raise invalid("it refers to a value that it never stored")
        return self._values.get(index, Opaque.FORGOTTEN)

    def _forget(self) -> None:
        self._has_forgotten = True
        for index, value in list(islice(self._values.items(), _MAX_STORED - _LATEST_KEPT)):
            if isinstance(value, dict):
                value[Opaque.ANYTHING] = None
            if not (
                value in self._kept_strings if isinstance(value, str) else isinstance(value, Import | Dtype)
            ):
                del self._values[index]
        if len(self._values) > _MAX_STORED * 3 // 4:
            raise Unchecked("it holds too many types")
