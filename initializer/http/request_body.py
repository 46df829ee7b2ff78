"""A request body that is produced while it is sent, so that a large one is never held in memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple


class RequestBody(NamedTuple):
    """`chunks` yields exactly `size` bytes. It is called again if the request is sent again."""

    size: int
    chunks: Callable[[], Iterator[bytes]]
