from collections.abc import Callable, Iterator

import pytest

from initializer import Settings
from initializer.core.environment import Environment
from initializer.http.client import HttpClient
from initializer.http.tls import Tls


@pytest.fixture
def connect() -> Iterator[Callable[..., HttpClient]]:
    """Makes an HTTP client that sees only the given variables."""
    made: list[HttpClient] = []

    def make(
        variables: dict[str, object] | None = None, tls: Tls | None = None, **settings: float
    ) -> HttpClient:
        env = Environment({name: str(value) for name, value in (variables or {}).items()})
        made.append(HttpClient(env, Settings(**settings), tls or Tls.from_environment(env)))
        return made[-1]

    yield make
    for client in made:
        client.close()
