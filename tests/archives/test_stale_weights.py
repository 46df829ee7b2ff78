"""An archive of a directory that was saved into twice."""

import io
import os
import tarfile
import zipfile

import pytest

from tests.layout import samples as s
from tests.layout.examining import without
from tests.support.command import tree, write_tree
from tests.support.quick import quick

SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
FILES = s.TRANSFORMER | dict.fromkeys(SHARDS, s.safetensors(1))
FILES |= {"model.safetensors.index.json": s.shard_index(*SHARDS)}
SAVED = 1_700_000_000


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize(
    ("age", "expected"),
    [(30 * 86_400, without(FILES, "model.safetensors")), (600, FILES)],
    ids=["a month older", "from the same save"],
)
def test_older_weights_that_would_hide_newer_ones_are_left_out(tmp_path, dest, suffix, age, expected):
    directory, buffer = write_tree(tmp_path / "saved", FILES), io.BytesIO()
    with (
        tarfile.open(fileobj=buffer, mode="w") if suffix == "tar" else zipfile.ZipFile(buffer, "w") as archive
    ):
        for name in FILES:
            date = SAVED - age * (name == "model.safetensors")
            os.utime(directory / name, (date, date))
            (archive.add if suffix == "tar" else archive.write)(directory / name, name)
    source = write_tree(tmp_path / "source", {f"m.{suffix}": buffer.getvalue()}) / f"m.{suffix}"

    for _ in ("a first run", "a rerun"):
        quick(str(source), dest).ok()
        assert tree(dest) == expected
    quick(str(source), dest, {"STORAGE_SERVER": "transformers"}).ok()
    assert tree(dest) == expected
    assert sorted(os.listdir(dest)) == sorted([*expected, ".model-manifest"])
