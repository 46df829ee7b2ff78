"""What every format's reader shares: a bounded cursor, and the ways in which a reading can end."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

from initializer.core.layout import Finding

# MERGED: A finding that says which files are missing, so that they can be compared with the user's patterns.


@dataclass(frozen=True, kw_only=True)
class Missing(Finding):
    # Relative to the directory of `path`, the file that names them, so they hold wherever it is moved.
    names: tuple[str, ...]


# Gives a seekable reader for a path. Raises OSError if the bytes are not available, as during `plan`.
Open = Callable[[str], BinaryIO]
Severity = Literal["error", "warning"]

HEAD_SIZE = 512
BLOCK_SIZE = 256 * 1024
UPLOAD_AGAIN = "upload the file again, or wait for the upload to end."
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_OVERLAP = 2048
# A remote file costs one request for each jump that is longer than its read-ahead.
_READ_AHEAD = 64 * 1024
_STEPS_FOR_A_JUMP = 100


class FormatError(Exception):
    """Something is wrong with a file. `detail` completes a sentence that starts with the file's path."""

    def __init__(self, code: str, detail: str, fix: str = UPLOAD_AGAIN, severity: Severity = "error") -> None:
        super().__init__(detail)
        self.code, self.detail, self.fix, self.severity = code, detail, fix, severity


class OtherKind(FormatError):
    """The file does not start as its format does."""

    def __init__(self) -> None:
        super().__init__("wrong-format", "is in no format that we know")


class Unchecked(Exception):
    """The reading stopped at a limit of ours, so the rest of the file may be good or bad. Says why."""


class Reference(NamedTuple):
    """Another file that a loader opens because this one names it."""

    # Relative to the directory of the file that names it.
    name: str
    kind: str | None = None
    least_size: int = 0
    # None if the loader opens the file only when it is there.
    code_if_missing: str | None = "missing-file"
    # A warning if some loaders manage without the file.
    severity: Severity = "error"


@dataclass
class ReadBudget:
    """The work that one file may cost. The defaults take under a second."""

    steps: int = 600_000
    inflated_bytes: int = 32 * 2**20

    def step(self, count: int = 1) -> None:
        self.steps -= count
        if self.steps < 0:
            raise Unchecked("it has too many parts")

    def jump(self, distance: int) -> None:
        if abs(distance) > _READ_AHEAD:
            self.step(_STEPS_FOR_A_JUMP)

    def inflate(self, count: int) -> None:
        self.inflated_bytes -= count
        if self.inflated_bytes < 0:
            raise Unchecked("it inflates to too many bytes")


class Reader:
    """A cursor that raises a Fault rather than pass the end of its file."""

    def __init__(self, path: str, size: int, file: BinaryIO) -> None:
        self.path, self.size, self.file = path, size, file
        self.budget = ReadBudget()
        self.position = 0
        self.head = file.read(HEAD_SIZE)
        file.seek(0)

    def need(self, end: int) -> None:
        if end > self.size:
            raise FormatError(
                "truncated", f"has {self.size} bytes, and its own structure needs at least {end}"
            )

    def seek(self, position: int) -> None:
        if position < 0:
            raise damaged("it holds a negative offset")
        self.need(position)
        self.budget.jump(position - self.position)
        self.position = self.file.seek(position)

    def skip(self, count: int) -> None:
        if count < 0:
            raise damaged("it holds a negative length")
        self.seek(self.position + count)

    def take(self, count: int) -> bytes:
        """The caller bounds `count`."""
        self.need(self.position + count)
        data = self.file.read(count)
        if len(data) < count:
            raise OSError(f"{self.path} is shorter than it was listed")
        self.position += count
        return data

    def number(self, width: int, order: Literal["little", "big"] = "little", *, signed: bool = False) -> int:
        return int.from_bytes(self.take(width), order, signed=signed)

    def tail(self, count: int) -> bytes:
        self.seek(max(0, self.size - count))
        return self.take(self.size - self.position)

    def blocks(self, end: int) -> Iterator[bytes]:
        while self.position < end:
            yield self.take(min(BLOCK_SIZE, end - self.position))

    def windows(self, end: int) -> Iterator[bytes]:
        """Blocks that overlap, so that a search finds any short text whole in one of them."""
        window = b""
        for block in self.blocks(end):
            window = window[-_OVERLAP:] + block
            yield window


def refuse_byte_order_mark(head: bytes) -> None:
    if head.startswith(BYTE_ORDER_MARKS):
        fix = "save it as UTF-8 with no byte order mark."
        raise FormatError("byte-order-mark", "starts with a byte order mark, which its parser refuses", fix)


def damaged(reason: str, severity: Severity = "error") -> FormatError:
    return FormatError("damaged", f"is damaged: {reason}", severity=severity)


def cut_short(reason: str, severity: Severity = "error") -> FormatError:
    return FormatError("truncated", f"is cut short: {reason}", severity=severity)
