"""Runs and readers that stay alive in the guest between two calls from the host."""

import itertools
import os
import random
import threading
import time
from typing import Any

_objects: dict[int, Any] = {}
_numbers = itertools.count()


def create(kind: type, *arguments: object, **options: object) -> int:
    _objects[number := next(_numbers)] = kind(*arguments, **options)
    return number


def use(number: int, name: str, *arguments: object) -> object:
    member = getattr(_objects[number], name)
    return member(*arguments) if callable(member) else member


class Reader:
    """Holds files open, as a server that has mapped its weights does."""

    def __init__(self, *paths: str) -> None:
        self._descriptors = [os.open(path, os.O_RDONLY) for path in paths]

    def read(self) -> list[bytes]:
        for descriptor in self._descriptors:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return [os.pread(descriptor, 4096, 0) for descriptor in self._descriptors]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


class Poller:
    """Looks for files again and again, and notes each that it misses."""

    def __init__(self, *paths: str) -> None:
        self._missed: set[str] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, args=paths, daemon=True)
        self._thread.start()

    def _poll(self, *paths: str) -> None:
        while not self._closed.wait(0.002):
            self._missed.update(path for path in paths if not os.path.exists(path))

    def close(self) -> set[str]:
        self._closed.set()
        self._thread.join()
        return self._missed


def directories(path: str) -> list[str]:
    """As Triton finds its models, and a model's versions: it fails on a name that it cannot stat."""
    names = sorted(os.listdir(path))
    return [name for name in names if os.stat(f"{path}/{name}").st_mode & 0o040000]


def take_turns(directory: str, seconds: float) -> int:
    """Take DEST's mutex again and again, and return how often. Fails if two processes hold it at once."""
    from initializer.fs import mutex

    mutex.EXPIRY_SECONDS = 6
    end, turns = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        with mutex.Lease(directory) as lease:
            os.mkdir("/tmp/holder")
            time.sleep(0.05)
            lease.require(confirm=True)
            os.rmdir("/tmp/holder")
        turns += 1
        time.sleep(random.random() / 10)
    return turns
