"""file:// on a local folder."""

from collections.abc import Mapping
from pathlib import Path

import pytest

from tests.sources.conformance.store import Can, Store
from tests.support.command import tree, write_tree


class Local(Store):
    can = Can.TREES | Can.SINGLE_FILES | Can.ARCHIVES | Can.VERSIONS | Can.FILE_VERSIONS

    def __init__(self, request: pytest.FixtureRequest) -> None:
        super().__init__(request)
        self._folder: Path = request.getfixturevalue("tmp_path") / "source"

    def put(self, files: Mapping[str, bytes]) -> None:
        before = tree(self._folder)
        for path in before.keys() - files.keys():
            (self._folder / path).unlink()
        write_tree(self._folder, {path: data for path, data in files.items() if before.get(path) != data})

    def uri(self) -> str:
        return f"file://{self._folder}"

    def missing_uri(self) -> str:
        return f"file://{self._folder.parent}/absent"
