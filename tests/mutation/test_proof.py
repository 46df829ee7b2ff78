"""Every mutant of every family."""

import json

import pytest

from initializer.servers.huggingface.builtin_types import BUILTIN_TYPES
from tests.mutation.families import every_family
from tests.mutation.trials import Result, harmful, mutants, run_trials, share_caught
from tests.servers import environments
from tests.support import tools

pytestmark = pytest.mark.servers


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("is_special_only", "share"), [(False, 0.95), (True, 0.85)], ids=["files", "checkpoints"]
)
def test_no_working_model_is_harmed_and_most_failures_are_caught(is_special_only, share):
    families = [family for family in every_family() if family.is_special_only == is_special_only]
    trials = [trial for family in families for trial in run_trials(family, mutants(family))]
    assert len(trials) >= 500
    assert harmful(trials) == []
    assert share_caught(trials) >= share, [str(trial) for trial in trials if trial.result == Result.MISSED]


def test_every_type_that_transformers_knows_is_listed_as_built_in():
    program = "import json, transformers; print(json.dumps(list(transformers.CONFIG_MAPPING.keys())))"
    known = json.loads(tools.call(environments.transformers() / "bin/python", "-c", program))
    assert len(known) > 500
    assert set(known) - BUILTIN_TYPES == set()
