"""One try at one object: what both ways of fetching it start from, and fill in."""

from dataclasses import dataclass

from initializer.core.retry import Retry
from initializer.core.types import Checksum, Entry
from initializer.sources.base import Source
from initializer.transfer.checksums import Digests
from initializer.transfer.ledger import Ledger
from initializer.transfer.progress import Progress


@dataclass(slots=True)
class Download:
    source: Source
    entry: Entry
    location: str
    retry: Retry
    ledger: Ledger
    progress: Progress
    check_md5: bool

    size: int = 0
    version_id: str | None = None
    counted: int = 0

    def digests_for(self, checksum: Checksum | None) -> Digests:
        usable = checksum and (self.check_md5 or checksum.algorithm != "md5")
        return Digests(checksum if usable else None, self.entry.size)

    def count(self, size: int) -> None:
        self.counted += size
        self.progress.advance(size)

    def uncount(self) -> None:
        self.count(-self.counted)
