"""The limits on unpacking: how many members, bytes and directories, and how large a decoder's window."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import BinaryIO

from initializer.core import paths
from initializer.core.errors import UnsafeContent
from initializer.core.log import human_size
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.formats.compression import CHUNK_BYTES
from initializer.formats.reading import damaged
from initializer.formats.zip import DIRECTORY_ENTRY_SIGNATURE
from initializer.fs.files import require_space
from initializer.fs.limits import memory_limit, resident_memory

# Free space is checked only before a member of at least this size.
_MIN_SPACE_CHECK_BYTES = 2**20
# An image may hold this much beside its model, whatever the limit on the model's size.
_MAX_BASE_IMAGE_BYTES = 64 * 2**30
# The directories that an archive's names imply, each counted as its path's length plus the overhead.
_MAX_DIRECTORY_BYTES, _MAX_DIRECTORY_BYTES_PER_MEMBER = 12 * 2**20, 512
_DIRECTORY_OVERHEAD_BYTES = 100
# A zip's central directory, which is its list of members.
_MAX_ZIP_LIST_BYTES, _MAX_ZIP_LIST_BYTES_PER_MEMBER = 8 * 2**20, 512
# What `zstd --long` needs, and twice what `xz -9` does.
_MAX_WINDOW_BYTES = 2**27
# What `xz -6` and `zstd -19` need.
_MIN_WINDOW_BYTES = 2**23
_RESERVED_MEMORY_BYTES = 8 * 2**20


def max_window() -> int:
    """Return the largest window to decode with. It is less in a small container, to avoid being killed."""
    if (limit := memory_limit()) is None:
        return _MAX_WINDOW_BYTES
    return max(_MIN_WINDOW_BYTES, min(_MAX_WINDOW_BYTES, limit - resident_memory() - _RESERVED_MEMORY_BYTES))


@dataclass
class UnpackCounter:
    """Counts what a source's archives unpack to, and raises UnsafeContent when that passes a limit."""

    settings: Settings
    # The archive's key, for messages.
    subject: str
    # Where free space is checked. None while the archive's own space is being freed as it is read.
    directory: str | None
    members: int = 0
    size: int = 0
    # The bytes that were read and not kept, such as an image's files outside the model.
    skipped: int = 0
    # Set from another thread, to stop the unpacking.
    cancelled: bool = False

    def check(self, members: int = 0, size: int = 0) -> None:
        """Raise if this many more members and bytes would pass a limit."""
        if self.cancelled:
            raise Cancelled
        if self.members + members > self.settings.max_files:
            raise paths.too_many_files(self.subject, self.settings.max_files)
        max_size = self.settings.max_unpacked_size
        if self.size + size > max_size or self.skipped > max_size + _MAX_BASE_IMAGE_BYTES:
            raise UnsafeContent(
                f"{self.subject} unpacks to over {human_size(max_size)}", "raise STORAGE_MAX_UNPACKED_SIZE."
            )
        if size >= _MIN_SPACE_CHECK_BYTES and self.directory:
            require_space(self.directory, size, f"unpacking {self.subject}")

    def check_directories(self, members: Collection[str]) -> None:
        """Raise if these paths imply far more directories than members. Publishing keeps each in memory."""
        left, seen = _MAX_DIRECTORY_BYTES + len(members) * _MAX_DIRECTORY_BYTES_PER_MEMBER, set[str]()
        for member in members:
            for directory in takewhile(lambda parent: parent not in seen, paths.parents(member)):
                seen.add(directory)
                if (left := left - len(directory) - _DIRECTORY_OVERHEAD_BYTES) < 0:
                    raise UnsafeContent(
                        f"{self.subject} has too many directories for its {len(members)} members",
                        "pack it again with fewer levels or shorter names.",
                    )

    def check_zip_list(self, file: BinaryIO, size: int) -> None:
        """Count the entries in the central directory at the file's position, before zipfile loads it."""
        start, entries = file.tell(), 0
        for offset in range(0, size, CHUNK_BYTES):
            piece = os.pread(file.fileno(), CHUNK_BYTES + len(DIRECTORY_ENTRY_SIGNATURE) - 1, start + offset)
            entries += piece.count(DIRECTORY_ENTRY_SIGNATURE)
            self.check(members=entries)
            if offset > _MAX_ZIP_LIST_BYTES + entries * _MAX_ZIP_LIST_BYTES_PER_MEMBER:
                raise damaged("its directory is too large")

    def add(self, members: int = 0, size: int = 0) -> None:
        self.check(members, size)
        self.members += members
        self.size += size

    def counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the chunks, and count them as unpacked."""
        for chunk in chunks:
            self.add(size=len(chunk))
            yield chunk

    def skip(self, chunks: Iterable[bytes]) -> None:
        """Read the chunks, and count them as skipped."""
        for chunk in chunks:
            self.skipped += len(chunk)
            self.check()
