"""The commands in the tutorial and the recipes work as written. Those that need a cluster are not run."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.command import manifest, public_trust, run, tree
from tests.support.minio import ADMIN, Minio, mc_program
from tests.support.tools import ROOT


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return "".join(block for block in blocks if "kubectl" not in block and "pip install" not in block)


@pytest.fixture
def follow(tmp_path):
    with Minio(tmp_path / "minio") as minio:
        programs = (Path(sys.executable).parent, mc_program().parent, "/usr/bin", "/bin")
        env = minio.env() | {"HOME": tmp_path, "PATH": ":".join(map(str, programs))}
        env["MC_HOST_local"] = minio.url.replace("//", "//{}:{}@".format(*ADMIN))

        def shell(*pages, **variables):
            script = "".join(map(commands, pages))
            return run("-ec", script, command=["bash"], env=env | variables, cwd=tmp_path, timeout=500).ok()

        yield shell


PAGES = ("tutorial.md", "recipes/debug.md", "recipes/promote.md", "recipes/roll-back.md")


def test_the_tutorial_and_the_recipes_that_follow_it(follow, tmp_path):
    result = follow(*PAGES)

    assert re.findall(r"^class (\d)", result.stdout, re.MULTILINE) == ["2", "0", "2"]
    assert tree(tmp_path / "prod") == tree(tmp_path / "models")
    assert (tmp_path / "prod/model.joblib").read_bytes() != (tmp_path / "export/iris.joblib").read_bytes()
    assert result.stdout.count("exit code 11") == 2


@pytest.mark.servers
def test_all_recipes_in_a_row_with_a_model_from_the_hub(follow, tmp_path):
    follow(*PAGES, "recipes/air-gapped.md", STORAGE_READ_TIMEOUT=300, **public_trust())

    (carried,) = (tmp_path / "disk/minilm/releases").iterdir()
    assert manifest(tmp_path / "inside")["sources"][0]["source_digest"] == f"sha256:{carried.name}"
    assert tree(tmp_path / "inside") == tree(carried)
    assert "model.safetensors" in tree(carried)
