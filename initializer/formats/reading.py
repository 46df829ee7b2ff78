"""What the readers of all formats share: a bounded cursor, a work budget, and the errors that end a check."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

from initializer.core.manifest import Finding

# Returns a seekable file for a path. Raises OSError if the bytes are not available, as during `plan`.
Open = Callable[[str], BinaryIO]
Severity = Literal["error", "warning"]
MemberKind = Literal["file", "directory", "symlink", "hardlink", "special"]

# How much of a file's start is used to identify it.
HEAD_BYTES = 512
MAX_LINK_BYTES = 4096
UPLOAD_AGAIN = "upload the file again, or wait for the upload to end."
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BLOCK_BYTES = 256 * 1024
_OVERLAP_BYTES = 2048
# A remote file costs one request for each seek that is longer than its read-ahead.
_READ_AHEAD_BYTES = 64 * 1024
_STEPS_PER_LONG_SEEK = 100


class FormatError(Exception):
    """Something is wrong with a file. `detail` completes a sentence that starts with the file's path."""

    def __init__(self, code: str, detail: str, fix: str = UPLOAD_AGAIN, severity: Severity = "error") -> None:
        super().__init__(detail)
        self.code, self.detail, self.fix, self.severity = code, detail, fix, severity


class WrongFormat(FormatError):
    """The file is not of the format that its reader is for."""

    def __init__(self) -> None:
        super().__init__("wrong-format", "is in no format that we know")


class Unchecked(Exception):
    """A reader stopped at one of its limits, so the rest of the file may be good or bad. Says which limit."""


@dataclass(frozen=True, kw_only=True)
class MissingFiles(Finding):
    """A finding that lists the missing files, so that they can be compared with the user's patterns."""

    # Relative to the directory of `path`, the file that names them, so they stay right when that is moved.
    names: tuple[str, ...]


class FileReference(NamedTuple):
    """Another file that a loader opens because this one names it."""

    # Relative to the directory of the file that names it.
    name: str
    kind: str | None = None
    min_size: int = 0
    # None if the loader opens the file only when it is there.
    code_if_missing: str | None = "missing-file"
    # A warning if some loaders manage without the file.
    severity: Severity = "error"


class Tensor(NamedTuple):
    """What a header says of one tensor of a checkpoint."""

    shape: tuple[int, ...]
    # Quantisers pack several weights into one integer, so only a float tensor has its layer's own shape.
    is_float: bool


class ArchiveMember(NamedTuple):
    """One member of a tar or a zip, as it is read."""

    name: str
    kind: MemberKind
    size: int = 0
    executable: bool = False
    # What a link points to.
    target: str = ""
    # The content. It can be read only until the next member is asked for.
    chunks: Iterable[bytes] = ()
    # In seconds since 1970, or 0 if it is not known.
    modified: float = 0


@dataclass
class ReadBudget:
    """The work that checking one file may still cost. Each method raises Unchecked once that is spent.

    A step is about the work of parsing one field. The defaults take under a second.
    """

    steps: int = 600_000
    inflated_bytes: int = 32 * 2**20

    def step(self, count: int = 1) -> None:
        self.steps -= count
        if self.steps < 0:
            raise Unchecked("it has too many parts")

    def seek(self, distance: int) -> None:
        if abs(distance) > _READ_AHEAD_BYTES:
            self.step(_STEPS_PER_LONG_SEEK)

    def inflate(self, count: int) -> None:
        self.inflated_bytes -= count
        if self.inflated_bytes < 0:
            raise Unchecked("it inflates to too many bytes")


class Reader:
    """A cursor in a file of known size. Moving past the end raises a FormatError."""

    def __init__(self, path: str, size: int, file: BinaryIO) -> None:
        self.path, self.size, self.file = path, size, file
        self.budget = ReadBudget()
        self.position = 0
        self.head = file.read(HEAD_BYTES)
        file.seek(0)

    def require_size(self, size: int) -> None:
        if size > self.size:
            detail = f"has {self.size} bytes, and its own structure needs at least {size}"
            raise FormatError("truncated", detail)

    def seek(self, position: int) -> None:
        if position < 0:
            raise damaged("it holds a negative offset")
        self.require_size(position)
        self.budget.seek(position - self.position)
        self.position = self.file.seek(position)

    def skip(self, count: int) -> None:
        if count < 0:
            raise damaged("it holds a negative length")
        self.seek(self.position + count)

    def take(self, count: int) -> bytes:
        """Return exactly `count` bytes. The caller must bound `count`, as they are held in memory."""
        self.require_size(self.position + count)
        data = self.file.read(count)
        if len(data) < count:
            raise OSError(f"{self.path} is shorter than it was listed")
        self.position += count
        return data

    def number(self, width: int, order: Literal["little", "big"] = "little", *, signed: bool = False) -> int:
        """Read an integer of `width` bytes."""
        return int.from_bytes(self.take(width), order, signed=signed)

    def tail(self, count: int) -> bytes:
        """Return the last `count` bytes, or the whole of a shorter file."""
        self.seek(max(0, self.size - count))
        return self.take(self.size - self.position)

    def blocks(self, end: int) -> Iterator[bytes]:
        while self.position < end:
            yield self.take(min(_BLOCK_BYTES, end - self.position))

    def windows(self, end: int) -> Iterator[bytes]:
        """Yield blocks that overlap, so that a search finds any short text whole in one of them."""
        window = b""
        for block in self.blocks(end):
            window = window[-_OVERLAP_BYTES:] + block
            yield window

    def matches(self, pattern: re.Pattern[bytes], end: int) -> Iterator[re.Match[bytes]]:
        """Yield each match once. The pattern must match only short texts, and no prefix of one."""
        window = b""
        for block in self.blocks(end):
            window, consumed = window + block, 0
            for match in pattern.finditer(window):
                consumed = match.end()
                yield match
            window = window[max(consumed, len(window) - _OVERLAP_BYTES) :]


def refuse_byte_order_mark(head: bytes) -> None:
    if head.startswith(BYTE_ORDER_MARKS):
        fix = "save it as UTF-8 with no byte order mark."
        raise FormatError("byte-order-mark", "starts with a byte order mark, which its parser refuses", fix)


def damaged(reason: str, severity: Severity = "error") -> FormatError:
    return FormatError("damaged", f"is damaged: {reason}", severity=severity)


def cut_short(reason: str, severity: Severity = "error") -> FormatError:
    return FormatError("truncated", f"is cut short: {reason}", severity=severity)
