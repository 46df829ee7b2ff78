"""Downloads many objects at once into the work area, and verifies each."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from initializer.core.errors import Corrupt, RangeIgnored, SourceChanged
from initializer.core.log import log
from initializer.core.retry import Cancelled, Retry
from initializer.core.settings import Settings
from initializer.core.threads import ThreadPool
from initializer.fs import limits, pagecache
from initializer.fs.files import remove_file, require_space
from initializer.fs.staging import StagedFile, WorkArea
from initializer.sources.base import Item
from initializer.transfer.budget import MIB, TransferBudget, process_count
from initializer.transfer.download import Download, fetch_stream, hash_in_place
from initializer.transfer.multipart import PartFetcher
from initializer.transfer.progress import Progress
from initializer.transfer.reader import can_resume, chunk_size
from initializer.transfer.resume import ResumeLog
from initializer.transfer.verification import (
    DAMAGE_FIX,
    HintChecker,
    ReleaseMismatch,
    Unverified,
    WeakChecksumMismatch,
    verify_download,
)

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache
    from initializer.transfer.processes import Attempt, WorkerProcess

OnArrival = Callable[[Item, StagedFile], None]
OnGrowth = Callable[[Item, int], None]
_Mismatch = tuple[Item, WeakChecksumMismatch]
# Makes one attempt at a large file, and verifies it.
_FetchInParts = Callable[[Item, Download], StagedFile]

_MAX_SINGLE_STREAM_BYTES = 8 * MIB
_MAX_DOWNLOADS_IF_DAMAGED = 3
# Workers for small files start in steps, each after the process has used under half a core for this long.
_WORKERS_PER_STEP = 12
_STEP_SECONDS = 0.015


class Downloader:
    """Gets each file from an interrupted run, from the cache or else from its source."""

    def __init__(
        self,
        settings: Settings,
        retry: Retry,
        area: WorkArea,
        resume_log: ResumeLog,
        cache: "NodeCache | None",
    ) -> None:
        self._settings = settings
        self._retry = retry
        self._area = area
        self._resume_log = resume_log
        self._cache = cache
        self._hints = HintChecker(waivable=not settings.require_checksum)
        self._model_size = 0
        self._on_growth: OnGrowth | None = None

    def reused(self, item: Item, file: StagedFile) -> None:
        """Record how a file that needs no download was verified, to judge hints as a fresh run would."""
        self._hints.record(item, file)

    def fetch(self, items: Sequence[Item], on_arrival: OnArrival, on_growth: OnGrowth | None = None) -> None:
        """Download the items, and call `on_arrival` for each, from any thread. Raise the first error.

        `on_growth` follows the download of each archive. It is called with how many of the first bytes are
        on disk, though not yet verified, and with zero before each start.
        """
        if self._cache:
            self._cache.prepare(items)
        self._check_space(items)
        self._on_growth = on_growth
        waived, damaged = self._hints.settle(self._fetch_all(items, on_arrival))
        self._fetch_all(damaged, on_arrival)
        for item, file in waived:
            # With no version it is never reused, so the next run can repair what may be damage.
            on_arrival(item, replace(_with_origin(file, item), version=None))

    def _check_space(self, items: Sequence[Item]) -> None:
        """Raise NoSpace unless the items fit, counting what an interrupted run has already written."""
        staged, needed = set(self._area.names()), 0
        for item in items:
            if not item.entry.link_to:
                held = os.lstat(self._area.location(item.name)).st_blocks * 512 if item.name in staged else 0
                needed += max(
                    0, -(-(item.entry.size or 0) // pagecache.BLOCK_BYTES) * pagecache.BLOCK_BYTES - held
                )
        require_space(self._area.directory, needed, "the model")

    def _fetch_all(self, items: Sequence[Item], on_arrival: OnArrival) -> list[_Mismatch]:
        """Download the items. Return those held back because two downloads agree and a hint does not."""
        mismatches: list[_Mismatch] = []
        if not items:
            return mismatches
        large: list[Item] = []
        small: list[Item] = []
        for item in reversed(items):
            (large if _wants_parts(item) else small).append(item)
        total = sum(item.entry.size or 0 for item in items)
        self._model_size = max(self._model_size, total)
        keeps_pages = pagecache.expect(self._model_size or None)
        budget, progress = TransferBudget.here(self._settings.connections), Progress(total)
        connections = threading.Semaphore(budget.connections)
        # A volume in memory has no page cache to bypass, and buffers would take space from its files.
        direct = bool(large) and not keeps_pages and not limits.free_memory(self._area.directory)
        in_parts = sum(item.entry.size or 0 for item in large)
        parts = PartFetcher(budget, connections, self._resume_log, total=in_parts, direct=direct)
        errors: list[BaseException] = []

        def in_this_process(_: Item, download: Download) -> StagedFile:
            return verify_download(download, parts.fetch(download))

        def work(queue: list[Item], fetch_in_parts: _FetchInParts = in_this_process) -> None:
            while not errors:
                try:
                    item = queue.pop()
                except IndexError:
                    return
                try:
                    download = partial(self._download, item, progress, fetch_in_parts, connections)
                    on_arrival(item, self._obtain(item, download, progress))
                except WeakChecksumMismatch as mismatch:
                    # Without its traceback, which holds the download's buffers.
                    mismatches.append((item, mismatch.with_traceback(None)))
                except BaseException as error:
                    errors.append(error)
                    # After a change at the source, the next attempt can still use the reads under way.
                    if not isinstance(error, SourceChanged):
                        self._retry.cancel()

        chunk_sizes = (chunk_size(item.entry.size) for item in small)
        for_large = min(budget.streams, len(large))
        for_small = budget.small_files_at_once(chunk_sizes, beside_streams=bool(large))
        with (
            contextlib.closing(parts),
            self._in_worker_processes(tuple(large), in_this_process, direct=direct) as fetchers,
            ThreadPool((len(fetchers) or for_large) + for_small) as pool,
        ):
            try:
                workers = [pool.submit(work, large, one) for one in fetchers or [in_this_process] * for_large]
                for number in range(1, for_small + 1):
                    workers.append(pool.submit(work, small))
                    if number % _WORKERS_PER_STEP == 0 and not large:
                        _wait_while_cpu_is_busy(workers, progress)
                while wait(workers, progress.seconds_between_reports).not_done:
                    progress.report()
            except BaseException:
                self._retry.cancel()
                raise
        if errors:
            # The first real cause says more than the cancellations that followed it.
            raise min(errors, key=lambda e: (isinstance(e, Cancelled), isinstance(e, SourceChanged)))
        progress.finish()
        return mismatches

    @contextlib.contextmanager
    def _in_worker_processes(
        self, large: Sequence[Item], fallback: _FetchInParts, *, direct: bool
    ) -> Iterator[list[_FetchInParts]]:
        """Yield a function for each worker process that is worth starting, with which it fetches a file."""
        # An archive is unpacked while it arrives, which takes a thread of this process.
        plain = [item for item in large if not item.packed]
        sizes, settings = [item.entry.size or 0 for item in plain], self._settings
        if settings.processes or settings.connections:
            count = min(settings.processes or 1, len(plain))
        else:
            count = process_count(sizes, limits.cpu_limit(), limits.spare_memory())
        if count < 2:
            yield []
            return
        from initializer.transfer.processes import start_workers

        budget = TransferBudget.for_worker(count, settings.connections)
        numbers = {item.name: number for number, item in enumerate(plain)}

        def new_attempt() -> "Attempt":
            connections, total = threading.Semaphore(budget.connections), sum(sizes) // count
            parts = PartFetcher(budget, connections, self._resume_log, total=total, direct=direct)

            def attempt(number: int, progress: Progress) -> StagedFile:
                download = self._new_download(plain[number], progress)
                return verify_download(download, parts.fetch(download))

            return attempt

        def fetch(worker: "WorkerProcess", item: Item, download: Download) -> StagedFile:
            file = None if item.packed else worker.fetch(numbers[item.name], download.count)
            self._retry.pause(0)  # Raises if the run was cancelled, which ends the workers.
            return file or fallback(item, download)

        with start_workers(count, new_attempt) as workers:
            for worker in workers:
                self._retry.on_cancel(worker.kill)
            yield [partial(fetch, worker) for worker in workers]

    def _new_download(self, item: Item, progress: Progress) -> Download:
        location = self._area.location(item.name)
        on_growth = partial(self._on_growth, item) if self._on_growth and item.packed else None
        return Download(item.source, item.entry, location, self._retry, self._settings, progress, on_growth)

    def _obtain(self, item: Item, download: Callable[[], StagedFile], progress: Progress) -> StagedFile:
        location, entry, md5 = self._area.location(item.name), item.entry, self._settings.md5
        file = self._resume_log.take_finished(location, md5=md5) if entry.version else None
        if file is None or (file.unchecked and self._settings.require_checksum):
            file = self._cache.obtain(item, location, download, progress) if self._cache else download()
            if entry.version and not file.link:
                self._resume_log.finish(file, md5=md5)
        else:
            progress.advance(file.size)
        self._hints.record(item, file)
        return _with_origin(file, item)

    def _download(
        self, item: Item, progress: Progress, fetch_in_parts: _FetchInParts, connections: threading.Semaphore
    ) -> StagedFile:
        """Download and verify one item, starting again if it arrives damaged."""
        entry, location, in_parts = item.entry, self._area.location(item.name), _wants_parts(item)
        # The SHA-256 of each download that failed, if only a hint or a lock file disagreed with it.
        failed: list[str | None] = []
        while True:
            download = self._new_download(item, progress)
            try:
                if in_parts:
                    return fetch_in_parts(item, download)
                with connections:
                    digests = hash_in_place(download) if entry.link_to else fetch_stream(download)
                return verify_download(download, digests)
            except RangeIgnored:
                if not in_parts:
                    raise
                in_parts = False
            except Unverified:
                raise
            except ReleaseMismatch as error:
                # Two downloads that agree show that the stored file is wrong, and was not damaged on the way.
                if error.sha256 in failed or len(failed) + 1 == _MAX_DOWNLOADS_IF_DAMAGED:
                    remove_file(location)
                    raise
                failed.append(error.sha256)
                log.warning("%s; fetching it again", error.cause)
            except Corrupt as error:
                sha256 = error.file.sha256 if isinstance(error, WeakChecksumMismatch) else None
                if (
                    isinstance(error, WeakChecksumMismatch)
                    and sha256 in failed
                    and self._hints.may_waive(item, error)
                ):
                    raise
                failed.append(sha256)
                if len(failed) == _MAX_DOWNLOADS_IF_DAMAGED:
                    remove_file(location)
                    raise Corrupt(
                        f"{error.cause}, in {len(failed)} downloads", error.fix or DAMAGE_FIX
                    ) from None
                (log.debug if sha256 else log.warning)("%s; fetching it again", error.cause)
            download.start_again()
            remove_file(location)


def _wait_while_cpu_is_busy(workers: Sequence[Future[None]], progress: Progress) -> None:
    """Return when the workers mostly wait for the store, or have ended.

    More workers help only against latency. With a near store, their handshakes cost nearly a tenth more.
    """
    while True:
        started, used = time.monotonic(), time.process_time()
        if not wait(workers, _STEP_SECONDS).not_done:
            return
        if time.process_time() - used < (time.monotonic() - started) / 2:
            return
        progress.report()


def _wants_parts(item: Item) -> bool:
    entry = item.entry
    return can_resume(entry) and not entry.link_to and (entry.size or 0) > _MAX_SINGLE_STREAM_BYTES


def _with_origin(file: StagedFile, item: Item) -> StagedFile:
    """Fill in where the file came from."""
    entry = item.entry
    file.source, file.key, file.version, file.modified = item.index, entry.key, entry.version, entry.modified
    if file.size == entry.size:
        file.size = entry.size  # One object in place of two, which counts at 100,000 files.
    return file
