"""Unpacks a sole archive, an artifact's tars or an image's layers, starting while they are downloaded.

What is extracted early has only names of our own in the work area. It joins a tree once its archive has
passed its checksum, and is thrown away, with any error that it gave, if the download starts again.
"""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from initializer.archives.collector import Collector
from initializer.archives.extract import ArchiveFile, ArchiveProgress, ExtractedMember, discard, extract
from initializer.archives.limits import UnpackCounter
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.fs.files import free_space
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.fs.work_area import WorkArea
from initializer.sources.base import Item

_MIN_FOLLOWED = 2**20
# Archives are kept for a rerun unless the volume has less room than this many times their size.
_ROOM_TO_KEEP_ARCHIVES = 2


@dataclass
class _UnpackJob:
    item: Item
    progress: ArchiveProgress
    consume: bool
    # Counts from what the source's earlier jobs have unpacked.
    counter: UnpackCounter | None = None
    # Gives None if the archive cannot be read in one pass.
    outcome: Future[list[ExtractedMember] | None] = field(default_factory=Future)


class Unpacker:
    def __init__(self, area: WorkArea, generated: GeneratedFiles, settings: Settings) -> None:
        self._area = area
        self._generated = generated
        self._settings = settings
        # One thread, so that one decoder's memory is in use at a time.
        self._worker = ThreadPoolExecutor(1)
        self._guard = threading.Lock()
        # By item name.
        self._jobs: dict[str, _UnpackJob] = {}
        self._to_follow: set[str] = set()
        self._tight = False
        # The items whose downloads were freed as they were read, and so cannot be unpacked again.
        self.consumed: set[str] = set()

    def expect(self, missing: Sequence[Item], fetched: Collection[str]) -> None:
        """Call before each round of downloads. `fetched` names the items kept from earlier rounds."""
        for name in self._jobs.keys() - fetched:
            self._abandon(name)
        coming = [item for item in missing if not item.entry.link_to]
        sizes = {item.name: item.entry.size or 0 for item in coming if item.packed}
        self._tight = self._is_tight(sum(sizes.values()), sum(item.entry.size or 0 for item in coming))
        self._to_follow.clear()
        # The cache copies an archive once it is whole, so until then none of it may be freed.
        if not (self._tight and self._settings.cache):
            large = (item for item in coming if sizes.get(item.name, 0) >= _MIN_FOLLOWED)
            self._to_follow = {item.name for item in large if item.entry.encoding != "gzip"}

    def grown(self, item: Item, size: int) -> None:
        """The first `size` bytes of the item's download are hashed and final. 0 means that it starts anew."""
        with self._guard:
            if job := self._jobs.get(item.name):
                if size:
                    job.progress.advance_to(size)
                else:
                    self._abandon(item.name)
            elif size and item.name in self._to_follow:
                self._to_follow.remove(item.name)
                self._start(_UnpackJob(item, ArchiveProgress(item.entry.size or 0, size), self._tight))

    def _start(self, job: _UnpackJob) -> None:
        self._jobs[job.item.name] = job
        try:
            job.outcome = self._worker.submit(self._follow, job)
        except RuntimeError:  # There is no thread to spare.
            self._abandon(job.item.name)

    def _follow(self, job: _UnpackJob) -> list[ExtractedMember] | None:
        with ArchiveFile(self._area.location(job.item.name), job.progress, consume=job.consume) as raw:
            return self._extract(job, raw, "") if raw.is_sequential() else None

    def _extract(self, job: _UnpackJob, raw: ArchiveFile, inside: str) -> list[ExtractedMember]:
        job.counter = self._tally(job.item, None if job.consume else self._generated.directory)
        if job.consume:
            self.consumed.add(job.item.name)
        if job.progress.abandoned:
            raise Cancelled
        return extract(job.item, raw, inside, self._generated, job.counter)

    def _tally(self, item: Item, directory: str | None) -> UnpackCounter:
        """The limits are on a source's archives together."""
        earlier = [
            job.counter for job in list(self._jobs.values()) if job.counter and job.item.index == item.index
        ]
        members, size = (
            max((t.members for t in earlier), default=0),
            max((t.size for t in earlier), default=0),
        )
        return UnpackCounter(self._settings, item.entry.key, directory, members, size)

    def _abandon(self, name: str) -> None:
        job = self._jobs.pop(name)
        job.progress.abandon()
        if job.counter:
            job.counter.cancelled = True
        job.outcome.add_done_callback(lambda done: discard(() if done.exception() else done.result() or ()))

    def unpack_all(self, packed: Sequence[tuple[Item, StagedFile]], directory: str) -> StagedTree:
        """Every download is over and verified. `directory` is the source's destination, relative to the root."""
        for job in self._jobs.values():
            job.progress.advance_to(job.progress.size)
        for job in self._jobs.values():
            job.outcome.exception()
        collector, tight = Collector(), self._is_tight(sum(file.size for _, file in packed), 0)
        for item, file in packed:
            inside = item.path.removeprefix(directory).lstrip("/")
            members = self._members(item, file, inside, tight)
            layer = item.entry.encoding == "layer"
            collector.add(members, file, "" if item.archive_name else inside, layer=layer)
        counter = self._tally(packed[-1][0], None)
        for item, _ in packed:
            self._jobs.pop(item.name, None)
        return collector.finish(directory, self._generated, counter)

    def _members(self, item: Item, file: StagedFile, inside: str, tight: bool) -> list[ExtractedMember]:
        if (job := self._jobs.get(item.name)) and (members := job.outcome.result()) is not None:
            return members
        progress = ArchiveProgress(file.size, file.size)
        with ArchiveFile(file.location, progress) as raw:
            consume = tight and not file.link and raw.is_sequential()
        job = _UnpackJob(item, progress, consume)
        with ArchiveFile(file.location, progress, consume=consume) as raw:
            job.outcome.set_result(members := self._extract(job, raw, inside))
        self._jobs[item.name] = job
        return members

    def _is_tight(self, archives: int, to_come: int) -> bool:
        free = free_space(self._generated.directory)
        return free is not None and free - to_come < _ROOM_TO_KEEP_ARCHIVES * archives

    def close(self) -> None:
        with self._guard:
            self._to_follow.clear()
            for name in list(self._jobs):
                self._abandon(name)
        self._worker.shutdown()
