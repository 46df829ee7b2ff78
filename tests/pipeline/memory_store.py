"""A source in a dict, for tests of a run's logic that need no server and no process."""

import hashlib
import io
from collections import Counter

from initializer.core.errors import NotFound, changed
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.sources.base import Source


class Body(io.BytesIO):
    checksum = version_id = None

    def chunks(self, size):
        while data := self.read(size):
            yield memoryview(data)


class MemoryStore(Source):
    """`after_listing` holds functions, of which each listing calls and drops the first."""

    uri = origin = "memory://model"

    def __init__(self):
        self.files = {}
        self.after_listing = []
        self.listings = 0
        self.has_checksums = True
        self.reads = Counter()

    def entry(self, path):
        digest = hashlib.sha256(self.files[path])
        return Entry(
            path,
            path,
            len(self.files[path]),
            digest.hexdigest(),
            Checksum("sha256", digest.digest()) if self.has_checksums else None,
        )

    def snapshot(self):
        self.listings += 1
        entries = tuple(map(self.entry, sorted(self.files)))
        if self.after_listing:
            self.after_listing.pop(0)()
        if not entries:
            raise NotFound("nothing is stored")
        return Snapshot(entries)

    def open(self, entry, start, end):
        if entry.key not in self.files or self.entry(entry.key).version != entry.version:
            raise changed(entry.key)
        self.reads[entry.key] += 1
        return Body(self.files[entry.key][start:end])
