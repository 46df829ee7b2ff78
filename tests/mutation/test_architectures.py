"""The rules across files refuse none of the models that transformers itself saves."""

import json

import pytest

from initializer.formats import safetensors
from initializer.formats.reading import Reader
from initializer.servers.huggingface.architecture import ConfiguredModel
from tests.mutation.loaders import OFFLINE, PROGRAMS
from tests.servers import environments
from tests.support import tools

pytestmark = pytest.mark.servers


@pytest.mark.timeout(1800)
def test_every_architecture_fits_its_own_config(tmp_path):
    python = environments.transformers() / "bin/python"
    tools.call(python, "-P", PROGRAMS / "make_architectures.py", env=OFFLINE, cwd=tmp_path)
    kinds, refused = set(), {}
    for path in tmp_path.glob("*/*/model.safetensors"):
        config = json.loads(path.with_name("config.json").read_text())
        with path.open("rb") as file:
            tensors = dict(safetensors.tensors(Reader(path.name, path.stat().st_size, file)))
        kinds.add(config["model_type"])
        if problem := next(ConfiguredModel(config, tensors).mismatches(needs_head=True), None):
            refused[path.parent.name] = problem
    assert len(kinds) > 500
    assert refused == {}
