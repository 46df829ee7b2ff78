"""Every module in tests/fixtures/ is loaded as a plugin, so its fixtures serve all tests."""

import os
import pkgutil
from pathlib import Path

import pytest

# No SDK in a test may go looking for a cloud's metadata service.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    f"tests.fixtures.{module.name}"
    for module in pkgutil.iter_modules([str(Path(__file__).parent / "fixtures")])
]

# The fixtures that install a program into .tools/ and start it. Others that need one depend on these.
_SERVERS = {"minio", "tls_minio", "azurite", "tls_azurite", "gcs_emulator", "registry", "model_signer"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-servers", action="store_true", help="leave out the tests that need a real server")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--no-servers"):
        config.hook.pytest_deselected(items=[item for item in items if _SERVERS & set(item.fixturenames)])
        items[:] = [item for item in items if not _SERVERS & set(item.fixturenames)]


@pytest.fixture
def dest(tmp_path: Path) -> Path:
    """An empty destination, as a pod's emptyDir is."""
    folder = tmp_path / "models"
    folder.mkdir()
    return folder
