import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest


@pytest.fixture
def disk() -> Iterator[Path]:
    """A temporary directory on a disk, as /tmp may be in memory."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        if not os.major(os.stat(directory).st_dev):
            pytest.skip("/var/tmp is not on a block device")
        yield Path(directory)
