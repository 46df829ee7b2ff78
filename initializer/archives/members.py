"""The members of a tar or a zip, in one shape."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from initializer.fs.staging import StagedFile

MAX_LINK = 4096

Kind = Literal["file", "directory", "symlink", "hardlink", "special"]


class Member(NamedTuple):
    """As it is read."""

    name: str
    kind: Kind
    size: int = 0
    executable: bool = False
    target: str = ""
    # Valid until the next member is asked for.
    chunks: Iterable[bytes] = ()
    # In seconds since 1970, or 0 if it is not known.
    modified: float = 0


class Extracted(NamedTuple):
    """With its bytes in the work area, and not yet placed in a tree."""

    # Clean, and relative to the archive's top.
    path: str
    kind: Kind
    target: str = ""
    file: StagedFile | None = None
    modified: float = 0
