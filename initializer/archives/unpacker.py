"""Unpacks a sole archive, an artifact's tars or an image's layers, starting while they are downloaded.

Files that are extracted early stay in the work area, under generated names. They join a tree once their
archive has passed its checksum. If the download starts again, they are thrown away, with any error.
"""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from initializer.archives.collector import Collector
from initializer.archives.extract import ArchiveFile, ArchiveProgress, ExtractedMember, discard, extract
from initializer.archives.limits import UnpackCounter
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.core.threads import ThreadPool
from initializer.fs.files import free_space
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree, WorkArea
from initializer.sources.base import Item

# A smaller archive is unpacked after its download.
_MIN_EARLY_BYTES = 2**20
# Archives are kept for a rerun unless the volume has less free space than this many times their size.
_MIN_FREE_SPACE_RATIO = 2


@dataclass
class _UnpackJob:
    """The extraction of one archive."""

    item: Item
    progress: ArchiveProgress
    # Whether the archive's disk space is freed as it is read.
    consume: bool
    # Starts from what the source's earlier jobs have unpacked.
    counter: UnpackCounter | None = None
    # Its result is None if the archive cannot be read in one pass.
    future: Future[list[ExtractedMember] | None] = field(default_factory=Future)


class Unpacker:
    """Unpacks the archives of one target.

    Call `expect` before each set of downloads, `grown` as they progress, and then `unpack_all`.
    """

    def __init__(self, area: WorkArea, generated: GeneratedFiles, settings: Settings) -> None:
        self._area = area
        self._generated = generated
        self._settings = settings
        # One thread, so that one decoder's memory is in use at a time.
        self._worker = ThreadPool(1)
        self._jobs_mutex = threading.Lock()
        # By item name.
        self._jobs: dict[str, _UnpackJob] = {}
        self._to_extract_early: set[str] = set()
        self._low_on_space = False
        # The items whose downloads were freed as they were read, and so cannot be unpacked again.
        self.consumed: set[str] = set()

    def expect(self, missing: Sequence[Item], fetched: Collection[str]) -> None:
        """Choose which of the `missing` items to extract early. `fetched` names the items that are kept."""
        for name in self._jobs.keys() - fetched:
            self._abandon(name)
        coming = [item for item in missing if not item.entry.link_to]
        sizes = {item.name: item.entry.size or 0 for item in coming if item.packed}
        self._low_on_space = self._is_low_on_space(
            sum(sizes.values()), sum(item.entry.size or 0 for item in coming)
        )
        self._to_extract_early.clear()
        # The cache copies an archive once it is whole, so until then none of it may be freed.
        if not (self._low_on_space and self._settings.cache):
            large = (item for item in coming if sizes.get(item.name, 0) >= _MIN_EARLY_BYTES)
            self._to_extract_early = {item.name for item in large if item.entry.encoding != "gzip"}

    def grown(self, item: Item, size: int) -> None:
        """Report that the first `size` bytes of a download are hashed and final. 0 means that it restarts."""
        with self._jobs_mutex:
            if job := self._jobs.get(item.name):
                if size:
                    job.progress.advance_to(size)
                else:
                    self._abandon(item.name)
            elif size and item.name in self._to_extract_early:
                self._to_extract_early.remove(item.name)
                self._start(_UnpackJob(item, ArchiveProgress(item.entry.size or 0, size), self._low_on_space))

    def _start(self, job: _UnpackJob) -> None:
        self._jobs[job.item.name] = job
        if future := self._worker.try_submit(self._extract_early, job):
            job.future = future
        else:  # No thread can be started, so it is unpacked after the download.
            self._abandon(job.item.name)

    def _extract_early(self, job: _UnpackJob) -> list[ExtractedMember] | None:
        with ArchiveFile(self._area.location(job.item.name), job.progress, consume=job.consume) as archive:
            return self._extract(job, archive, "") if archive.is_sequential() else None

    def _extract(self, job: _UnpackJob, archive: ArchiveFile, own_path: str) -> list[ExtractedMember]:
        job.counter = self._new_counter(job.item, None if job.consume else self._generated.directory)
        if job.consume:
            self.consumed.add(job.item.name)
        if job.progress.abandoned:
            raise Cancelled
        return extract(job.item, archive, own_path, self._generated, job.counter)

    def _new_counter(self, item: Item, directory: str | None) -> UnpackCounter:
        """Return a counter that starts where the source's other archives ended, as they share the limits."""
        earlier = [
            job.counter for job in list(self._jobs.values()) if job.counter and job.item.index == item.index
        ]
        members = max((counter.members for counter in earlier), default=0)
        size = max((counter.size for counter in earlier), default=0)
        return UnpackCounter(self._settings, item.entry.key, directory, members, size)

    def _abandon(self, name: str) -> None:
        job = self._jobs.pop(name)
        job.progress.abandon()
        if job.counter:
            job.counter.cancelled = True
        job.future.add_done_callback(lambda done: discard(() if done.exception() else done.result() or ()))

    def unpack_all(self, packed: Sequence[tuple[Item, StagedFile]], directory: str) -> StagedTree:
        """Return the tree that one source's archives unpack to. Every download must be over and verified.

        `directory` is the source's destination, relative to the target.
        """
        for job in self._jobs.values():
            job.progress.advance_to(job.progress.size)
        for job in self._jobs.values():
            job.future.exception()
        collector, low_on_space = Collector(), self._is_low_on_space(sum(file.size for _, file in packed), 0)
        for item, file in packed:
            own_path = item.path.removeprefix(directory).lstrip("/")
            members = self._members(item, file, own_path, low_on_space)
            layer = item.entry.encoding == "layer"
            collector.add(members, file, "" if item.archive_name else own_path, layer=layer)
        counter = self._new_counter(packed[-1][0], None)
        for item, _ in packed:
            self._jobs.pop(item.name, None)
        return collector.finish(directory, self._generated, counter)

    def _members(
        self, item: Item, file: StagedFile, own_path: str, low_on_space: bool
    ) -> list[ExtractedMember]:
        """Return what was extracted early, or else extract the archive now."""
        if (job := self._jobs.get(item.name)) and (members := job.future.result()) is not None:
            return members
        progress = ArchiveProgress(file.size, file.size)
        with ArchiveFile(file.location, progress) as archive:
            consume = low_on_space and not file.link and archive.is_sequential()
        job = _UnpackJob(item, progress, consume)
        with ArchiveFile(file.location, progress, consume=consume) as archive:
            job.future.set_result(members := self._extract(job, archive, own_path))
        self._jobs[item.name] = job
        return members

    def _is_low_on_space(self, archives: int, to_come: int) -> bool:
        free = free_space(self._generated.directory)
        return free is not None and free - to_come < _MIN_FREE_SPACE_RATIO * archives

    def close(self) -> None:
        with self._jobs_mutex:
            self._to_extract_early.clear()
            for name in list(self._jobs):
                self._abandon(name)
        self._worker.close()
