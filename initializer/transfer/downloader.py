"""Fetches many objects at once into staging, each verified, none twice."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from initializer.core.errors import Corrupt, RangeIgnored, SourceChanged
from initializer.core.log import log
from initializer.core.retry import Cancelled, Retry
from initializer.core.settings import Settings
from initializer.fs import pagecache
from initializer.fs.files import remove_file, require_space
from initializer.fs.staging import StagedFile
from initializer.fs.work_area import WorkArea
from initializer.sources.base import Item
from initializer.transfer.acceptance import DAMAGE_FIX, Hints, WeakChecksumMismatch, verified
from initializer.transfer.budget import MIB, Budget
from initializer.transfer.download import Download, Unverified
from initializer.transfer.multipart import PartFetcher
from initializer.transfer.pace import Pace
from initializer.transfer.progress import Progress
from initializer.transfer.reader import can_resume, chunk_size
from initializer.transfer.resume import ResumeLog
from initializer.transfer.stream import fetch_stream, hash_in_place
from initializer.transfer.workers import Workers

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache

Arrived = Callable[[Item, StagedFile], None]
Grown = Callable[[Item, int], None]

_MAX_SINGLE_STREAM = 8 * MIB
_TRIES_AT_A_DAMAGED_OBJECT = 3


class Downloader:
    def __init__(
        self,
        settings: Settings,
        retry: Retry,
        area: WorkArea,
        ledger: ResumeLog,
        cache: "NodeCache | None",
    ) -> None:
        self._settings = settings
        self._retry = retry
        self._area = area
        self._ledger = ledger
        self._cache = cache
        self._hints = Hints(waivable=not settings.require_checksum)
        self._model_size = 0
        self._grown: Grown | None = None

    def reused(self, item: Item, file: StagedFile) -> None:
        """Learn from a file that needs no download what a fresh run would have learnt from fetching it."""
        self._hints.note(item, file)

    def fetch(self, items: Sequence[Item], arrived: Arrived, grown: Grown | None = None) -> None:
        """Call `arrived`, from any thread, for each item. Raise the first failure.

        `grown` follows the download of each packed item. It is told how many of the first bytes are on
        disk, though not yet verified, and zero before each start.
        """
        if self._cache:
            self._cache.prepare(items)
        self._check_space(items)
        self._grown = grown
        waived, damaged = self._hints.settle(self._fetch_all(items, arrived))
        self._fetch_all(damaged, arrived)
        for item, file in waived:
            # With no version it is never reused, so the next run can put right what may be damage.
            arrived(item, replace(_described(file, item), version=None))

    def _check_space(self, items: Sequence[Item]) -> None:
        staged, needed = set(self._area.names()), 0
        for item in items:
            if not item.entry.link_to:
                held = os.lstat(self._area.location(item.name)).st_blocks * 512 if item.name in staged else 0
                needed += max(0, -(-(item.entry.size or 0) // pagecache.BLOCK) * pagecache.BLOCK - held)
        require_space(self._area.directory, needed, "the model")

    def _fetch_all(self, items: Sequence[Item], arrived: Arrived) -> list[tuple[Item, WeakChecksumMismatch]]:
        """Return the files that have not arrived, as two downloads agree and a hint does not."""
        doubtful: list[tuple[Item, WeakChecksumMismatch]] = []
        if not items:
            return doubtful
        large: list[Item] = []
        small: list[Item] = []
        for item in reversed(items):
            (large if _wants_parts(item) else small).append(item)
        total = sum(item.entry.size or 0 for item in items)
        self._model_size = max(self._model_size, total)
        keeps_pages = pagecache.expect(self._model_size or None)
        budget, progress = Budget.here(self._settings.connections), Progress(total)
        connections = threading.Semaphore(budget.connections)
        # Parts that bypass the page cache are too short to be asked for one at a time.
        in_order = budget.cpus == 1 and keeps_pages and not self._settings.connections
        pace = Pace(lambda: progress.done) if in_order else None
        in_parts, direct = sum(item.entry.size or 0 for item in large), bool(large) and not keeps_pages
        parts = PartFetcher(budget, connections, self._ledger, pace, total=in_parts, direct=direct)
        failures: list[BaseException] = []

        def work(queue: list[Item]) -> None:
            while not failures:
                try:
                    item = queue.pop()
                except IndexError:
                    return
                try:
                    download = partial(self._download, item, progress, parts, connections)
                    arrived(item, self._obtain(item, download, progress))
                except WeakChecksumMismatch as doubt:
                    # Without its traceback, which holds the download's buffers.
                    doubtful.append((item, doubt.with_traceback(None)))
                except BaseException as error:
                    failures.append(error)
                    # After a change, the reads under way are still of use to the next round.
                    if not isinstance(error, SourceChanged):
                        self._retry.cancel()

        chunks = (chunk_size(item.entry.size) for item in small)
        for_large = [partial(work, large)] * min(budget.streams, len(large))
        for_small = [partial(work, small)] * budget.workers_for(chunks, beside_streams=bool(large))
        with contextlib.closing(parts), contextlib.closing(Workers(len(for_large + for_small))) as workers:
            try:
                for _ in workers.run(for_large, for_small, progress.seconds_between_reports):
                    progress.report()
            except BaseException:
                self._retry.cancel()
                raise
        if failures:
            raise min(failures, key=lambda e: (isinstance(e, Cancelled), isinstance(e, SourceChanged)))
        progress.finish()
        return doubtful

    def _obtain(self, item: Item, download: Callable[[], StagedFile], progress: Progress) -> StagedFile:
        location, entry, md5 = self._area.location(item.name), item.entry, self._settings.md5
        file = self._ledger.take_finished(location, md5=md5) if entry.version else None
        if file is None or (file.unchecked and self._settings.require_checksum):
            file = self._cache.obtain(item, location, download, progress) if self._cache else download()
            if entry.version and not file.link:
                self._ledger.finish(file, md5=md5)
        else:
            progress.advance(file.size)
        self._hints.note(item, file)
        return _described(file, item)

    def _download(
        self, item: Item, progress: Progress, parts: PartFetcher, connections: threading.Semaphore
    ) -> StagedFile:
        entry, location, in_parts = item.entry, self._area.location(item.name), _wants_parts(item)
        grown = partial(self._grown, item) if self._grown and item.packed else None
        # The SHA-256 of each download that failed, where only a hint was against it.
        failed: list[str | None] = []
        while True:
            download = Download(item.source, entry, location, self._retry, self._settings, progress, grown)
            try:
                if in_parts:
                    digests = parts.fetch(download)
                else:
                    with connections:
                        digests = hash_in_place(download) if entry.link_to else fetch_stream(download)
                return verified(download, digests)
            except RangeIgnored:
                if not in_parts:
                    raise
                in_parts = False
            except Unverified:
                raise
            except Corrupt as error:
                sha256 = error.file.sha256 if isinstance(error, WeakChecksumMismatch) else None
                if (
                    isinstance(error, WeakChecksumMismatch)
                    and sha256 in failed
                    and self._hints.may_waive(item, error)
                ):
                    raise
                failed.append(sha256)
                if len(failed) == _TRIES_AT_A_DAMAGED_OBJECT:
                    remove_file(location)
                    raise Corrupt(
                        f"{error.cause}, in {len(failed)} downloads", error.fix or DAMAGE_FIX
                    ) from None
                (log.debug if sha256 else log.warning)("%s; fetching it again", error.cause)
            download.start_again()
            remove_file(location)


def _wants_parts(item: Item) -> bool:
    entry = item.entry
    return can_resume(entry) and not entry.link_to and (entry.size or 0) > _MAX_SINGLE_STREAM


def _described(file: StagedFile, item: Item) -> StagedFile:
    entry = item.entry
    file.source, file.key, file.version, file.modified = item.index, entry.key, entry.version, entry.modified
    if file.size == entry.size:
        file.size = entry.size  # One object in place of two, which counts at 100,000 files.
    return file
