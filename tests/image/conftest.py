import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.image.build import NAME, Buildah
from tests.image.container import Image


@pytest.fixture(scope="session")
def buildah(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Buildah]:
    """A store that holds the image, built from this work tree."""
    tool = Buildah(tmp_path_factory.mktemp("buildah"))
    try:
        tool.build()
        yield tool
    finally:
        shutil.rmtree(tool.folder)


@pytest.fixture(scope="session")
def image(buildah: Buildah) -> Image:
    return Image(Path(buildah("mount", buildah("from", NAME))), buildah.config())


@pytest.fixture
def volumes(dest: Path) -> dict[str, Path]:
    """`dest` as an emptyDir: root's, and writable by all."""
    dest.chmod(0o777)
    return {"/mnt/models": dest}
