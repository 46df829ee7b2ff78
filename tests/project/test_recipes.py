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


def test_the_tutorial_and_the_recipes_that_follow_it(follow, tmp_path):
    result = follow("tutorial.md", "recipes/debug.md", "recipes/promote.md", "recipes/roll-back.md")

    model = (tmp_path / "iris.joblib").read_bytes()
    assert tree(tmp_path / "models") == tree(tmp_path / "live") == {"model.joblib": model}
    assert tree(tmp_path / "prod") == {"iris.joblib": model}
    assert result.stdout.count("exit code 11") == 2


@pytest.mark.servers
def test_a_hub_lock_holds_a_copy_in_minio_to_the_same_digest(follow, tmp_path):
    follow("tutorial.md", "recipes/air-gapped.md", STORAGE_READ_TIMEOUT=300, **public_trust())

    assert manifest(tmp_path / "inside")["digest"] == manifest(tmp_path / "minilm")["digest"]
    assert "model.safetensors" in tree(tmp_path / "inside")
