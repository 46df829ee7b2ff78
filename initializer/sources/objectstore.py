"""The base class for stores of flat keys, where a path names one object or a prefix that ends at a `/`."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import unquote

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Unavailable
from initializer.core.log import log
from initializer.core.paths import too_many_files
from initializer.core.retry import Retry
from initializer.core.types import Entry, Snapshot
from initializer.sources.base import Context, Source
from initializer.sources.dates import StoreClock

# A store sends empty pages while it skips deleted keys, so a long run of them is allowed.
_MAX_EMPTY_PAGES = 1000
_EMPTY_PAGES_BEFORE_WARNING = 50
# A page that holds only known names is a sign of a loop.
_MAX_REPEATED_PAGES = 5
_HADOOP_MARKER = "_$folder$"
_MAX_NEAREST_NAMES = 5
_PATH = attrgetter("path")


class Page(NamedTuple):
    """One page of a listing. It may be empty and still not be the last."""

    entries: list[Entry]
    # Keys that end in `/`, from a listing of one level.
    directories: list[str]
    # The token for the next page, which is empty on the last.
    token: str

    def names(self) -> list[str]:
        return [entry.key for entry in self.entries] + self.directories


def pages(retry: Retry, fetch: Callable[[str], Page], subject: str) -> Iterator[Page]:
    """Yield a listing's pages, calling `fetch` with "" and then with each page's token.

    A listing that repeats itself, or sends only empty pages, raises Unavailable. The caller limits the
    number of new names.
    """
    token = ""
    # Hashes, since the names and tokens of a long listing would take several times the memory.
    tokens: set[int] = set()
    names: set[int] = set()
    empty = repeated = 0
    while True:
        page = retry(partial(fetch, token))
        yield page
        if not (token := page.token):
            return
        known = len(names)
        names.update(map(hash, page.names()))
        if len(names) > known:
            empty = repeated = 0
        elif page.entries or page.directories:
            repeated += 1
        else:
            empty += 1
            if empty == _EMPTY_PAGES_BEFORE_WARNING:
                log.warning("the listing of %s has sent %d empty pages in a row; going on", subject, empty)
        if hash(token) in tokens or repeated == _MAX_REPEATED_PAGES:
            raise Unavailable(
                f"the listing of {subject} repeats a page",
                "check the endpoint, and that no proxy or cache before it drops the query string.",
            )
        if empty == _MAX_EMPTY_PAGES:
            raise Unavailable(
                f"the listing of {subject} sent {empty} empty pages in a row",
                "check the endpoint, or remove the deleted versions below this path.",
            )
        tokens.add(hash(token))


class NoSuchKey(Exception):
    """Ends a `read_key` inside `CredentialChain.run`, which would take a result for a working credential."""


class ObjectStore(Source):
    """A source that finds its files through `stat`, `walk` and `children`. It fills in `Entry.path`."""

    # Which wins when `a` is an object and `a/b` is too. A trailing slash always prefers the directory.
    prefers_directory = False

    def __init__(self, context: Context, path: str) -> None:
        self.context = context
        self.path = path
        # Subclasses update it from the response to each listing and `stat`.
        self.clock = StoreClock()
        # The key that was last found, and whether as a directory.
        self.last_reading: tuple[str, bool] | None = None
        # Sorted by path.
        self._last_listed: tuple[Entry, ...] = ()

    @abstractmethod
    def stat(self, key: str) -> Entry | None:
        """Return the object with exactly this key, or None."""

    @abstractmethod
    def walk(self, prefix: str) -> Iterable[Entry]:
        """Yield every object whose key starts with `prefix`. A directory's key ends in `/`."""

    @abstractmethod
    def children(self, prefix: str) -> Iterable[str]:
        """Return one page of the keys and directories just below `prefix`, for an error message."""

    def snapshot(self) -> Snapshot:
        # The store may allow only the object or only the prefix, so after Denied the other is still tried.
        denied: Denied | None = None
        directory_is_empty = False
        # What the path meant last time goes first, which saves a second listing a round trip.
        for key, as_directory in sorted(
            self._interpretations(), key=lambda meaning: meaning != self.last_reading
        ):
            try:
                found = self._directory(key) if as_directory else self._object(key)
            except Denied as error:
                denied = error if as_directory else denied or error
                continue
            if found:
                self.last_reading = key, as_directory
                return found
            directory_is_empty |= as_directory
        if denied and not directory_is_empty:
            raise denied
        raise self._nothing_matched(denied)

    def now(self) -> float | None:
        return self.clock.now()

    def key_as_directory(self) -> str | None:
        """Return the `directory_key` for a subclass that has `read_key`."""
        if self.last_reading and self.last_reading[1]:
            return self.last_reading[0]
        parts = [part for part in self.path.split("/") if part]
        # A proxy or a store may resolve these, and would then serve another directory.
        return None if {".", ".."} & set(parts) else "/".join(parts)

    def not_a_directory(self) -> BadConfig:
        """Return the error for writing to a URI that has no `directory_key`."""
        return BadConfig(
            f"{self.uri} cannot be written to", "give a path with no version, `.` or `..` in it."
        )

    def entry_at(self, key: str, size: int) -> Entry:
        return Entry("", key, size, None)

    def spellings(self) -> Iterator[str]:
        """Yield the keys that the path may mean. It comes first as typed, as a key may hold `//` or `%`."""
        clean = "/".join(part for part in self.path.split("/") if part)
        yield from (self.path.rstrip("/"), clean, unquote(clean))

    def _interpretations(self) -> Iterator[tuple[str, bool]]:
        """Yield each key to try, and whether as a directory."""
        directory_first = self.prefers_directory or self.path.endswith("/")
        for key in dict.fromkeys(self.spellings()):
            for as_directory in (directory_first, not directory_first):
                if key or as_directory:
                    yield key, as_directory

    def _object(self, key: str) -> Snapshot | None:
        entry = self.context.retry(lambda: self.stat(key))
        if entry is None or entry.key.endswith("/"):
            return None
        found = Snapshot((entry.at(key.rpartition("/")[2]),), single=True)
        if entry.size == 0:
            # Some tools mark a directory with an empty object of the same name.
            try:
                return self._directory(key) or found
            except Denied:
                pass
        return found

    def _directory(self, key: str) -> Snapshot | None:
        prefix = f"{key}/" if key else ""
        limit = self.context.settings.max_files
        entries: list[Entry] = []
        directories: set[str] = set()
        for count, entry in enumerate(self.walk(prefix), 1):
            if count > limit:
                raise too_many_files(self.uri, limit)
            if not entry.key.startswith(prefix):
                continue
            path = entry.key[len(prefix) :]
            if not path or path.endswith(("/", _HADOOP_MARKER)):
                directories.add(path.removesuffix(_HADOOP_MARKER).rstrip("/"))
            else:
                entries.append(self._shared_with_last_listing(entry.at(path)))
        entries.sort(key=_PATH)
        # Of a key that is listed twice, the later entry counts.
        entries = [[*same][-1] for _, same in itertools.groupby(entries, _PATH)]
        if any(entry.size == 0 for entry in entries):
            parents = {e.path[:end] for e in entries for end, char in enumerate(e.path) if char == "/"}
            entries = [entry for entry in entries if entry.size != 0 or entry.path not in parents]
        if not entries:
            return None
        self._last_listed = tuple(entries)
        return Snapshot(self._last_listed, directories=tuple(sorted(directories - {""})))

    def _shared_with_last_listing(self, entry: Entry) -> Entry:
        """Return the last listing's equal entry, if any, so that listing again does not double the memory."""
        last = self._last_listed
        place = bisect.bisect_left(last, entry.path, key=_PATH)
        return last[place] if place < len(last) and last[place] == entry else entry

    def forget_listing(self) -> None:
        self._last_listed = ()

    def _nothing_matched(self, denied: Denied | None) -> NotFound:
        cause = f"nothing matches {self.uri}"
        if nearest := self._nearest():
            cause += "; the nearest keys are " + ", ".join(nearest)
        fix = "check the path, and that the upload has finished."
        return NotFound(cause, fix + (" If it names one object, allow reading it." if denied else ""))

    def _nearest(self) -> list[str]:
        parts = [part for part in self.path.split("/") if part]
        wanted = "/".join(parts)
        for depth in reversed(range(len(parts))):
            prefix = "".join(f"{part}/" for part in parts[:depth])
            try:
                names = set(itertools.islice(self.children(prefix), 1000)) - {prefix}
            except InitializerError:
                return []
            if names:
                return nearest_names(wanted, names)
        return []


def nearest_names(wanted: str, names: Iterable[str]) -> list[str]:
    """Return the few names that are most like `wanted`, for an error message."""
    from difflib import SequenceMatcher

    ranked = sorted(names, key=lambda name: (-SequenceMatcher(None, wanted, name).ratio(), name))
    return ranked[:_MAX_NEAREST_NAMES]
