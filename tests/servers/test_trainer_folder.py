"""--only-needed on the output folder of a real Trainer, from MinIO into transformers."""

import pytest

from tests.mutation.families.huggingface import trainer_directory
from tests.mutation.loaders import Forking
from tests.servers import environments
from tests.servers.serving import fetch
from tests.support.command import tree
from tests.support.samples import MIB

pytestmark = pytest.mark.servers


def test_the_checkpoints_stay_in_the_store_and_the_answer_is_the_same(bucket, dest):
    files = tree(trainer_directory())
    fetch(bucket, files, dest, "--server", "huggingface", "--only-needed")
    kept = tree(dest)
    assert kept == {path: content for path, content in files.items() if "/" not in path}
    assert sum(map(len, files.values())) > 80 * MIB
    assert sum(map(len, kept.values())) < 9 * MIB
    load = Forking(environments.transformers, "load_huggingface.py", "kserve")
    original = load(trainer_directory())
    assert original.answer
    assert load(dest) == original
