"""`place` runs a test on every kind of target, `prefix` on those with plain files, `remote` on stores."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import pytest

from tests.commands.push import places
from tests.support.command import write_tree
from tests.support.proxy import FaultProxy

STORES = ("s3", "gcs", "azure")
PREFIXES = (*STORES, "directory")
# A new kind of target needs a fixture of its name that returns a `Place`, and that name here.
PLACES = (*PREFIXES, "oci")


@pytest.fixture
def s3(bucket, proxy) -> places.S3:
    return places.S3(bucket, proxy)


@pytest.fixture
def gcs(gcs_bucket, gcs_proxy) -> places.Gcs:
    return places.Gcs(gcs_bucket, gcs_proxy)


@pytest.fixture
def azure(container, azure_proxy) -> places.Azure:
    return places.Azure(container, azure_proxy)


@pytest.fixture
def oci(registry, tmp_path) -> Iterator[places.Oci]:
    with FaultProxy(registry.url) as proxy:
        yield places.Oci(proxy, tmp_path)


@pytest.fixture
def directory(tmp_path) -> places.Directory:
    return places.Directory(tmp_path / "volume")


@pytest.fixture(params=PLACES)
def place(request) -> places.Place:
    return request.getfixturevalue(request.param)


@pytest.fixture(params=PREFIXES)
def prefix(request) -> places.Prefix:
    return request.getfixturevalue(request.param)


@pytest.fixture(params=STORES)
def remote(request) -> places.Remote:
    return request.getfixturevalue(request.param)


@pytest.fixture
def export(tmp_path) -> Callable[[Mapping[str, bytes]], Path]:
    """Write files to a new directory, as a training job does."""
    numbers = iter(range(1000))
    return lambda files: write_tree(tmp_path / f"export-{next(numbers)}", files)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """`--no-servers` cannot see the fixtures that are chosen by a parameter."""
    if config.getoption("--no-servers"):
        chosen = [item for item in items if _needs_a_server(item)]
        config.hook.pytest_deselected(items=chosen)
        items[:] = [item for item in items if item not in chosen]


def _needs_a_server(item: pytest.Item) -> bool:
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    is_ours = item.path.is_relative_to(Path(__file__).parent)
    return is_ours and any(
        parameters.get(name, "directory") != "directory" for name in ("place", "prefix", "remote")
    )
