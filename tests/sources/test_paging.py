"""A listing ends, whatever its pages say."""

import itertools
from collections.abc import Callable

import pytest

from initializer import Settings, Unavailable
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.sources.objectstore import Page, pages


def listed(page_at: Callable[[int], tuple[list[str], str]]) -> list[str]:
    numbers = itertools.count()

    def fetch(_: str) -> Page:
        keys, token = page_at(next(numbers))
        return Page([Entry("", key, 1, "v") for key in keys], [], token)

    return [name for page in pages(Retry(Settings()), fetch, "s3://b/m") for name in page.names()]


@pytest.mark.parametrize(
    ("page_at", "phrase"),
    [
        (lambda number: ([f"key{number}"], "AB"[number % 2]), "repeats a page"),
        (lambda number: (["key"], f"token{number}"), "repeats a page"),
        (lambda number: ([f"key{number % 3}"] * (number % 2), f"token{number}"), "repeats a page"),
        (lambda number: ([], f"token{number}"), "1000 empty pages"),
    ],
    ids=["tokens-in-a-cycle", "new-tokens-and-one-key", "old-keys-between-empty-pages", "only-empty-pages"],
)
def test_a_listing_that_does_not_advance_is_given_up(page_at: Callable, phrase: str) -> None:
    with pytest.raises(Unavailable, match=phrase) as failure:
        listed(page_at)

    assert failure.value.exit_code == 5


def test_long_runs_of_empty_pages_are_followed_with_a_warning(caplog: pytest.LogCaptureFixture) -> None:
    keys = listed(lambda number: ([f"key{number}"] * (number % 900 == 0), f"t{number}" * (number < 1800)))

    assert keys == ["key0", "key900", "key1800"]
    assert "empty pages" in caplog.text
