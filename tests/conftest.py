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


@pytest.fixture
def dest(tmp_path: Path) -> Path:
    """An empty destination, as a pod's emptyDir is."""
    folder = tmp_path / "models"
    folder.mkdir()
    return folder
