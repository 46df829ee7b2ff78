from collections.abc import Iterator

import pytest

from tests.support.proxy import FaultProxy
from tests.support.tunnel import Tunnel


@pytest.fixture(scope="session")
def fence() -> Iterator[dict[str, str]]:
    """Variables with which a wrong address reaches no host but this one."""
    with Tunnel() as tunnel:
        yield {name: value for name, value in tunnel.env().items() if name.endswith("_PROXY")}


@pytest.fixture
def front(prompt_not_found: None) -> Iterator[FaultProxy]:
    with FaultProxy() as proxy:
        yield proxy
