"""Counts what a source's archives unpack to, and refuses what passes a limit."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.core.text import human_size
from initializer.fs.files import require_space

_MIN_SPACE_CHECK = 2**20
# An image may hold this much beside its model, whatever the limit on the model's size.
_MAX_BASE_IMAGE = 64 * 2**30
# The directories that an archive's names imply, each counted as its path's length plus the overhead.
_DIRECTORY_BYTES_TO_SPARE = 12 * 2**20
_DIRECTORY_BYTES_FOR_EACH = 512
_DIRECTORY_OVERHEAD = 100


@dataclass
class Tally:
    settings: Settings
    # The archive's key, for messages.
    subject: str
    # Where free space is checked. None while the archive's own space is being freed as it is read.
    directory: str | None
    members: int = 0
    size: int = 0
    skipped: int = 0
    # Set from another thread, to stop the unpacking.
    cancelled: bool = False

    def admit(self, members: int, size: int) -> None:
        """Raise if this much more would pass a limit."""
        if self.cancelled:
            raise Cancelled
        if self.members + members > self.settings.max_files:
            raise paths.too_many_files(self.subject, self.settings.max_files)
        most = self.settings.max_unpacked_size
        if self.size + size > most or self.skipped > most + _MAX_BASE_IMAGE:
            raise UnsafeContent(
                f"{self.subject} unpacks to over {human_size(most)}", "raise STORAGE_MAX_UNPACKED_SIZE."
            )
        if size >= _MIN_SPACE_CHECK and self.directory:
            require_space(self.directory, size, f"unpacking {self.subject}")

    def admit_directories(self, members: Collection[str]) -> None:
        """Raise if these paths imply far more directories than members. Publishing holds each one's path."""
        room, seen = _DIRECTORY_BYTES_TO_SPARE + len(members) * _DIRECTORY_BYTES_FOR_EACH, set[str]()
        for member in members:
            for directory in takewhile(lambda parent: parent not in seen, paths.parents(member)):
                seen.add(directory)
                if (room := room - len(directory) - _DIRECTORY_OVERHEAD) < 0:
                    raise UnsafeContent(
                        f"{self.subject} has too many directories for its {len(members)} members",
                        "pack it again with fewer levels or shorter names.",
                    )

    def add(self, members: int, size: int) -> None:
        self.admit(members, size)
        self.members += members
        self.size += size

    def counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.add(0, len(chunk))
            yield chunk

    def skip(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self.skipped += len(chunk)
            self.admit(0, 0)
