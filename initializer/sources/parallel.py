"""Makes a listing's requests side by side, where each file needs one of its own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Sequence[T], at_once: int) -> Iterator[R]:
    """Like `map`. If the process may start no more threads, it starts again and makes one call at a time."""
    with ThreadPoolExecutor(at_once) as pool:
        try:
            results = pool.map(function, items)
        except RuntimeError:
            pool.shutdown(cancel_futures=True)
            results = map(function, items)
        yield from results
