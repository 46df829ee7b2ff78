"""Follows a listing from page to page, and gives up on one that would never end."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from initializer.core.errors import Unavailable
from initializer.core.log import log
from initializer.core.retry import Retry
from initializer.core.types import Entry

# A store sends empty pages while it skips deleted keys, so a long run of them is allowed.
_MOST_EMPTY_PAGES = 1000
_EMPTY_PAGES_BEFORE_WARNING = 50
# A page that holds only known names has no such reason.
_MOST_REPEATED_PAGES = 5


class Page(NamedTuple):
    """A page may be empty and still not be the last."""

    entries: list[Entry]
    # Keys that end in `/`, from a listing of one level.
    folders: list[str]
    # Asks for the next page; empty on the last.
    token: str

    def names(self) -> list[str]:
        return [entry.key for entry in self.entries] + self.folders


def pages(retry: Retry, fetch: Callable[[str], Page], subject: str) -> Iterator[Page]:
    """Call `fetch` with "" and then with each page's token. The caller limits the number of new names."""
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
        elif page.entries or page.folders:
            repeated += 1
        else:
            empty += 1
            if empty == _EMPTY_PAGES_BEFORE_WARNING:
                log.warning("the listing of %s has sent %d empty pages in a row; going on", subject, empty)
        if hash(token) in tokens or repeated == _MOST_REPEATED_PAGES:
            raise Unavailable(
                f"the listing of {subject} repeats a page",
                "check the endpoint, and that no proxy or cache before it drops the query string.",
            )
        if empty == _MOST_EMPTY_PAGES:
            raise Unavailable(
                f"the listing of {subject} sent {empty} empty pages in a row",
                "check the endpoint, or remove the deleted versions below this path.",
            )
        tokens.add(hash(token))
