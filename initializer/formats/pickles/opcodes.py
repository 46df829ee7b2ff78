"""Splits a pickle into opcodes.

`pickletools.genops` would hold each argument, of any size, in memory. So this uses the table behind it,
`pickletools.opcodes`, which the manual leaves out. The only other way is to keep a copy of that table.
"""

import io
import pickletools
import re
from collections.abc import Iterator
from typing import BinaryIO

from initializer.formats.reading import FormatError, ReadBudget, Unchecked

# An argument is cut to this many bytes. No name that a pickle imports is this long.
MAX_ARGUMENT_BYTES = 256
_MAX_FILE_BYTES = 2**42
_BY_BYTE = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# For an argument that starts with its own length, how many bytes give that length.
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_HIGHEST_PROTOCOL = 5


class InvalidPickle(FormatError):
    """The opcodes are not valid. Any other FormatError comes from the archive or stream that holds them."""


def invalid(reason: str) -> InvalidPickle:
    return InvalidPickle("damaged", f"is not a valid pickle: {reason}")


class Opcodes:
    """Reads opcodes from a file's position, and keeps track of the frames that they lie in."""

    def __init__(self, file: BinaryIO, budget: ReadBudget) -> None:
        self._file, self._budget = file, budget
        self._position = self._frame_end = 0
        # GLOBAL and INST have two arguments. This is the second of the latest such opcode.
        self.second_line = b""

    def __iter__(self) -> Iterator[tuple[pickletools.OpcodeInfo, bytes]]:
        """Yield each opcode with its argument, cut to MAX_ARGUMENT_BYTES."""
        while True:
            self._budget.step()
            start = self._position
            if (opcode := _BY_BYTE.get(self.take(1))) is None:
                raise invalid("it holds a byte that is no pickle opcode")
            argument = self._argument(opcode.arg.n) if opcode.arg else b""
            if opcode.name in ("GLOBAL", "INST"):
                self.second_line = self._line()
            # Python's C and pure unpicklers would continue from different bytes, so we cannot follow both.
            if start < self._frame_end < self._position:
                raise Unchecked("an opcode crosses the end of a frame")
            if opcode.name == "FRAME":
                self.leave_frame()
                self._frame_end = self._position + int.from_bytes(argument, "little")
            elif opcode.name == "PROTO" and argument[0] > _HIGHEST_PROTOCOL:
                raise invalid("it names a pickle protocol that does not exist")
            else:
                yield opcode, argument

    def leave_frame(self) -> None:
        """Check that the current frame is over, before a new frame or raw array bytes are read.

        An unpickler reads a whole frame ahead, so it would take other bytes for them than we do.
        """
        if self._frame_end > _MAX_FILE_BYTES:
            raise _no_end()
        if self._position < self._frame_end:
            raise Unchecked("a frame holds what must come after it")

    def take(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count:
            raise _no_end()
        self._position += count
        return data

    def skip(self, count: int) -> None:
        if count > _MAX_FILE_BYTES:
            raise _no_end()
        if count:
            self._budget.seek(count)
            self._file.seek(count - 1, io.SEEK_CUR)
            self._position += count - 1
            self.take(1)

    def _line(self) -> bytes:
        first = piece = self._file.readline(MAX_ARGUMENT_BYTES)
        self._position += len(piece)
        while not piece.endswith(b"\n"):
            self._budget.step(16)
            if not (piece := self._file.readline(2**16)):
                raise _no_end()
            self._position += len(piece)
        return first.removesuffix(b"\n")

    def _argument(self, width: int) -> bytes:
        if width == pickletools.UP_TO_NEWLINE:
            return self._line()
        if width < 0:
            width = int.from_bytes(self.take(_LENGTH_WIDTHS[width]), "little")
        kept = self.take(min(width, MAX_ARGUMENT_BYTES))
        self.skip(width - len(kept))
        return kept


def memo_index(opcode: pickletools.OpcodeInfo, argument: bytes) -> int:
    """Return the index that a PUT or GET opcode names. Protocol 0 writes it as text."""
    if opcode.proto:
        return int.from_bytes(argument, "little")
    if len(argument) == MAX_ARGUMENT_BYTES and re.fullmatch(rb"[\s\d_+-]*", argument):
        raise Unchecked("a memo index is too long")
    try:
        return int(argument.partition(b"\0")[0])
    except ValueError:
        raise invalid("a memo index is not a number") from None


def _no_end() -> FormatError:
    return InvalidPickle("truncated", "does not end as a pickle does")
