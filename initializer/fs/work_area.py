"""The work area, where a run keeps its files until they are published."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from initializer.fs.directory import Directory
from initializer.fs.lease import Lease

# Above this many files, one syncfs is faster than an fsync for each. It is not always used, because it also
# waits for whatever other pods have written to the node's disk.
_MAX_FSYNC_FILES = 64
_MAX_LINE_BYTES = 16 * 2**20
_PROBES = ("probe-0", "probe-1")


class WorkArea(Directory):
    """The names in one directory that start with a prefix, used as if they were a directory.

    A real directory inside DEST would not do, as servers take any directory there for a model.
    """

    def __init__(self, location: str, prefix: str = "", lease: Lease | None = None) -> None:
        super().__init__(os.open(location, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        self.path = location
        self._prefix = prefix
        self._lease = lease
        # A path through /proc starts at the descriptor, even if a link has since taken the directory's place.
        anchored = f"/proc/self/fd/{self.descriptor}"
        self.directory = anchored if os.path.isdir(anchored) else location

    def at(self, path: str) -> tuple[int, str]:
        return super().at(self._prefix + path)

    def child(self, path: str) -> Directory:
        return super().child(self._prefix + path)

    def require_lease(self, *, confirm: bool = False) -> None:
        """Raise if another run has taken DEST over. See `Lease.require`."""
        if self._lease:
            self._lease.require(confirm=confirm)

    @functools.cached_property
    def can_exchange(self) -> bool:
        """Whether the volume can swap two names atomically, which only trying it can tell."""
        for name in _PROBES:
            self.write_text(name, ())
        try:
            return self.exchange(_PROBES[0], self, _PROBES[1])
        finally:
            for name in _PROBES:
                self.remove(name)

    def location(self, name: str) -> str:
        """Return a path to `name` that is valid only in this process, and so is of no use in a message."""
        self.require_lease()
        return f"{self.directory}/{self._prefix}{name}"

    def name_of(self, location: str) -> str | None:
        """Return the name that `location` was made from, or None if it is not in this work area."""
        start = self.location("")
        return location[len(start) :] if location.startswith(start) else None

    def names(self) -> list[str]:
        return [name[len(self._prefix) :] for name, _ in self.scan() if name.startswith(self._prefix)]

    def write_lines(self, name: str, values: Iterable[object]) -> None:
        """Write each value as a line of JSON."""
        self.write_text(name, (json.dumps(value) + "\n" for value in values))

    def write_text(self, name: str, pieces: Iterable[str]) -> None:
        self.require_lease()
        self.remove(name)
        try:
            with open(self.create_file(name), "w") as file:
                file.writelines(pieces)
        except OSError:
            self.remove(name)
            raise

    def read_lines(self, name: str) -> Iterator[Any]:
        """Yield each line that is valid JSON, ignoring a trailing comma. An unreadable file has none."""
        with contextlib.suppress(OSError), open(self.open_file(name), "rb") as file:
            while 0 < len(line := file.readline(_MAX_LINE_BYTES)) < _MAX_LINE_BYTES:
                with contextlib.suppress(ValueError, RecursionError):
                    yield json.loads(line.rstrip(b",\n"))


def sync_all(directory: Directory, paths: Iterable[str]) -> None:
    """Make these files and directories durable."""
    rest = iter(paths)
    first = list(itertools.islice(rest, _MAX_FSYNC_FILES + 1))
    if len(first) > _MAX_FSYNC_FILES:
        import ctypes  # The standard library has no syncfs, and os.sync waits for every volume.

        syncfs = getattr(ctypes.CDLL(None), "syncfs", None)
        if syncfs and syncfs(directory.descriptor) == 0:
            return
    for path in itertools.chain(first, rest):
        directory.sync(path)
