"""Fetches many objects at once into staging, each verified, none twice."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from initializer.core.errors import Corrupt, RangeIgnored, SourceChanged
from initializer.core.log import log
from initializer.core.retry import Cancelled, Retry
from initializer.core.settings import Settings
from initializer.sources.base import Item
from initializer.transfer.acceptance import verified
from initializer.transfer.budget import MIB, Budget
from initializer.transfer.download import Download
from initializer.transfer.ledger import Ledger
from initializer.transfer.progress import Progress
from initializer.transfer.reader import can_resume
from initializer.transfer.stream import fetch_stream, hash_in_place
from initializer.volume.files import remove_file, require_space
from initializer.volume.staged import StagedFile

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache
    from initializer.transfer.parts import PartFetcher

_LARGEST_SINGLE_STREAM = 8 * MIB
_TRIES_AT_A_DAMAGED_OBJECT = 3
_BLOCK = 4096


class Engine:
    def __init__(
        self, settings: Settings, retry: Retry, folder: str, ledger: Ledger, cache: "NodeCache | None"
    ) -> None:
        self._settings = settings
        self._retry = retry
        self._folder = folder
        self._ledger = ledger
        self._cache = cache
        self._budget = Budget.here(settings.connections)
        self._connections = threading.Semaphore(self._budget.connections)
        self._parts: PartFetcher | None = None
        self._threads: list[threading.Thread] = []

    def fetch(self, items: Sequence[Item], arrived: Callable[[Item, StagedFile], None]) -> None:
        """Call `arrived`, from any thread, for each item. Raise the first failure."""
        self._check_space(items)
        if self._cache:
            self._cache.prepare(items)
        large: list[Item] = []
        small: list[Item] = []
        for item in reversed(items):
            (large if self._wants_parts(item) else small).append(item)
        if large and not self._parts:
            from initializer.transfer.parts import PartFetcher

            self._parts = PartFetcher(self._budget, self._connections)
        failures: list[BaseException] = []

        def work(queue: list[Item], progress: Progress) -> None:
            while not failures:
                try:
                    item = queue.pop()
                except IndexError:
                    return
                try:
                    arrived(item, self._obtain(item, queue is large, progress))
                except BaseException as error:
                    failures.append(error)
                    # After a change, the reads under way are still of use to the next round.
                    if not isinstance(error, SourceChanged):
                        self._retry.cancel()

        with Progress(sum(item.entry.size or 0 for item in items)) as progress:
            for queue, most in ((large, self._budget.streams), (small, self._budget.connections)):
                for _ in range(min(most, len(queue))):
                    self._threads.append(threading.Thread(target=work, args=(queue, progress), daemon=True))
                    self._threads[-1].start()
            self._join()
        if failures:
            raise min(failures, key=lambda e: (isinstance(e, Cancelled), isinstance(e, SourceChanged)))

    def close(self) -> None:
        """Cancel the run first if reads may still be under way."""
        self._join()
        if self._parts:
            self._parts.close()

    def _join(self) -> None:
        while self._threads:
            self._threads[-1].join()
            self._threads.pop()

    def _location(self, item: Item) -> str:
        return f"{self._folder}/{item.name}"

    def _wants_parts(self, item: Item) -> bool:
        if not can_resume(item.entry) or item.entry.link_to:
            return False
        return (item.entry.size or 0) > _LARGEST_SINGLE_STREAM or self._ledger.has_spans(self._location(item))

    def _check_space(self, items: Sequence[Item]) -> None:
        staged = set(os.listdir(self._folder))
        needed = 0
        for item in items:
            if not item.entry.link_to:
                held = os.lstat(self._location(item)).st_blocks * 512 if item.name in staged else 0
                needed += max(0, -(-(item.entry.size or 0) // _BLOCK) * _BLOCK - held)
        require_space(self._folder, needed, "the model")

    def _obtain(self, item: Item, in_parts: bool, progress: Progress) -> StagedFile:
        location, entry = self._location(item), item.entry
        file = self._ledger.take_finished(location) if entry.version else None
        if file is None:
            download = partial(self._download, item, location, in_parts, progress)
            file = self._cache.obtain(item, location, download, progress) if self._cache else download()
            if entry.version and not file.link:
                self._ledger.finish(file)
        else:
            progress.advance(file.size)
        file.source, file.key, file.version = item.index, entry.key, entry.version
        return file

    def _download(self, item: Item, location: str, in_parts: bool, progress: Progress) -> StagedFile:
        entry, tries = item.entry, 0
        while True:
            download = Download(
                item.source, entry, location, self._retry, self._ledger, progress, self._settings.md5
            )
            try:
                if in_parts and self._parts:
                    digests = self._parts.fetch(download)
                else:
                    with self._connections:
                        digests = hash_in_place(download) if entry.link_to else fetch_stream(download)
                return verified(download, digests)
            except RangeIgnored:
                if not in_parts:
                    raise
                in_parts = False
            except Corrupt as error:
                tries += 1
                if tries == _TRIES_AT_A_DAMAGED_OBJECT:
                    remove_file(location)
                    fix = error.fix or "upload it again, and check any proxy on the way."
                    raise Corrupt(f"{error.cause}, in {tries} downloads", fix) from None
                log.warning("%s; fetching it again", error.cause)
            download.uncount()
            remove_file(location)
