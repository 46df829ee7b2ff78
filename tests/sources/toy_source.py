"""`toy://NAME`: a whole source, written as a contributor would. Its files are in the variable TOY_FILES."""

import hashlib
from collections.abc import Iterator

from initializer.core.errors import NotFound
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources.base import Context, Source


def create(url: Url, context: Context) -> Source:
    return ToySource(url, context)


class ToyBody:
    checksum = version_id = None

    def __init__(self, content: bytes) -> None:
        self._content = memoryview(content)

    def chunks(self, size: int) -> Iterator[memoryview]:
        return (self._content[start : start + size] for start in range(0, len(self._content), size))

    def close(self) -> None:
        pass


class ToySource(Source):
    origin = "toy://"

    def __init__(self, url: Url, context: Context) -> None:
        self.uri = str(url)
        self._files = {path: text.encode() for path, text in context.env.json_object("TOY_FILES").items()}
        self._damages = "TOY_DAMAGES" in context.env

    def snapshot(self) -> Snapshot:
        if not self._files:
            raise NotFound(f"{self.uri} holds no files", "set TOY_FILES.")
        entries = []
        for path, content in self._files.items():
            digest = hashlib.sha256(content).digest()
            entries.append(Entry(path, path, len(content), digest.hex(), Checksum("sha256", digest)))
        return Snapshot(tuple(entries))

    def open(self, entry: Entry, start: int, end: int | None) -> ToyBody:
        content = self._files[entry.key][start:end]
        return ToyBody(content.swapcase() if self._damages else content)
