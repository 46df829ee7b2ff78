"""One try at one object: what both ways of fetching it start from, and fill in."""

from collections.abc import Callable
from dataclasses import dataclass, field

from initializer.core.errors import Corrupt
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.types import Checksum, Entry
from initializer.sources.base import Body, Source
from initializer.transfer.checksums import Digests, worth_checking
from initializer.transfer.progress import Progress


class Unverified(Corrupt):
    """--require-checksum is set, and there is none to check. Another download would not help."""

    def __init__(self, key: str) -> None:
        super().__init__(
            f"{key} has no checksum that could be verified, and --require-checksum is set",
            "upload it with a checksum, or drop that option and pin the model with --lock.",
        )


@dataclass(slots=True)
class Download:
    source: Source
    entry: Entry
    location: str
    retry: Retry
    settings: Settings
    progress: Progress
    # Told how many of the first bytes are on disk, and zero whenever the file starts again.
    grown: Callable[[int], None] | None = None

    size: int = 0
    version_id: str | None = None
    counted: int = 0
    # From the listing, the source and every reply.
    offered: set[Checksum | None] = field(default_factory=set)

    def checksums(self) -> list[Checksum]:
        """Those that the bytes must match."""
        return worth_checking((self.entry.checksum, *self.offered), md5=self.settings.md5)

    def new_digests(self) -> Digests:
        return Digests(next(iter(self.checksums()), None), self.entry.size)

    def opened(self, body: Body) -> None:
        self.version_id = body.version_id
        self.offered.add(body.checksum)
        if self.settings.require_checksum and not self.checksums():
            raise Unverified(self.entry.key)

    def count(self, size: int) -> None:
        self.counted += size
        self.progress.advance(size)

    def start_again(self) -> None:
        self.count(-self.counted)
        self.offered.clear()
        if self.grown:
            self.grown(0)
