"""Each format's own library judges our check of it, on the whole sample and on each damaged one."""

import json

import pytest

from initializer.formats.gguf import BLOCKS
from tests.layout.formats import libraries
from tests.layout.formats.models import MODELS, is_refused, mutants
from tests.servers import environments
from tests.support import tools
from tests.support.command import write_tree

pytestmark = pytest.mark.servers

# The load failures that no check sees: these variables are long enough, and only their checksums are wrong.
MISSED = {"saved/variables/variables.data-00000-of-00001: another kind"}


def interpreter(sample):
    if sample.kind in ("pytorch", "torchscript"):
        return environments.transformers() / "bin/python"
    # XGBoost 3.1 dropped the old binary form.
    return environments.mlserver() / "bin/python" if sample.path == "old.bst" else libraries.python()


@pytest.mark.parametrize("sample", MODELS, ids=lambda sample: sample.path)
def test_we_refuse_what_the_library_refuses_and_nothing_else(tmp_path, sample):
    cases = {"whole": sample.files, **dict(mutants(sample))}
    paths = [write_tree(tmp_path / str(n), files) / sample.path for n, files in enumerate(cases.values())]
    program = (interpreter(sample), libraries.PROGRAMS / "load_samples.py", sample.kind, *paths)
    loads = dict(zip(cases, json.loads(tools.call(*program, env=libraries.QUIET)), strict=True))
    refused = {name for name, files in cases.items() if is_refused(files, sample.kind)}
    failing = {name for name in cases if not loads[name]}
    print(f"{sample.path}: {len(cases) - 1} mutants, {len(failing)} fail, {len(failing & refused)} refused")
    assert loads["whole"]
    assert refused - failing == set()
    assert failing - refused <= MISSED


def test_the_sizes_of_gguf_tensors():
    program = "import gguf, json; print(json.dumps({int(k): v for k, v in gguf.GGML_QUANT_SIZES.items()}))"
    theirs = json.loads(tools.call(libraries.python(), "-c", program))
    assert {number: tuple(theirs[str(number)]) for number in BLOCKS} == BLOCKS
