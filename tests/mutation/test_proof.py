"""Every mutant of every family."""

import json

import pytest

from initializer.servers.huggingface.builtin_types import BUILTIN_TYPES
from tests.mutation.families import every_family
from tests.mutation.trials import Result, harmful, mutants, run_trials, share_caught
from tests.servers import environments
from tests.support import tools

pytestmark = pytest.mark.servers


def set_of(family):
    if family.name.startswith("reported"):
        return "reported"
    return "checkpoints" if family.is_special_only else "files"


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("name", "count", "share"), [("files", 500, 0.95), ("checkpoints", 500, 0.85), ("reported", 200, 0.45)]
)
def test_no_working_model_is_harmed_and_failures_are_caught(name, count, share):
    families = [family for family in every_family() if set_of(family) == name]
    trials = [trial for family in families for trial in run_trials(family, mutants(family))]
    assert len(trials) >= count
    assert harmful(trials) == []
    assert share_caught(trials) >= share, [str(trial) for trial in trials if trial.result == Result.MISSED]


def test_every_type_that_transformers_knows_is_listed_as_built_in():
    program = "import json, transformers; print(json.dumps(list(transformers.CONFIG_MAPPING.keys())))"
    known = json.loads(tools.call(environments.transformers() / "bin/python", "-c", program))
    assert len(known) > 500
    assert set(known) - BUILTIN_TYPES == set()
