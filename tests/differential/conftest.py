from collections.abc import Iterator

import pytest

from tests.differential.world import World, build
from tests.support import gcs
from tests.support.azurite import Azurite
from tests.support.minio import Minio


@pytest.fixture(scope="package")
def world(minio: Minio, azurite: Azurite, tmp_path_factory: pytest.TempPathFactory) -> Iterator[World]:
    folder = tmp_path_factory.mktemp("world")
    # An emulator of its own, as other tests wipe the shared one.
    with gcs.Emulator(folder) as emulator, build(minio, emulator, azurite, folder) as built:
        yield built
