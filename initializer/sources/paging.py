"""Follows a listing from page to page."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from initializer.core.errors import BadConfig
from initializer.core.retry import Retry
from initializer.core.types import Entry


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
    token, seen = "", set()
    while True:
        page = retry(partial(fetch, token))
        yield page
        if not (token := page.token):
            return
        if token in seen:
            raise BadConfig(f"the listing of {subject} repeats a page", "check the endpoint and its proxies.")
        seen.add(token)
