from pathlib import Path

import pytest

from tests.policy.signature.keys import Identity, make_identity
from tests.support.command import write_tree
from tests.support.samples import noise


@pytest.fixture
def model(tmp_path: Path) -> Path:
    files = {"config.txt": b"layers=2\n", "weights/a:0.bin": noise(2500), "weights/é.bin": noise(1000, 1)}
    return write_tree(tmp_path / "source", files)


@pytest.fixture
def author(tmp_path: Path) -> Identity:
    return make_identity(tmp_path)
