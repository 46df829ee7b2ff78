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
def test_no_working_model_is_harmed_and_nearly_every_failure_is_caught():
    trials = [trial for family in every_family() for trial in run_trials(family, mutants(family))]
    assert len(trials) >= 500
    assert harmful(trials) == []
    assert share_caught(trials) >= 0.95, [str(trial) for trial in trials if trial.result == Result.MISSED]


def test_every_type_that_transformers_knows_is_listed_as_built_in():
    program = "import json, transformers; print(json.dumps(list(transformers.CONFIG_MAPPING.keys())))"
    known = json.loads(tools.call(environments.transformers() / "bin/python", "-c", program))
    assert len(known) > 500
    assert set(known) - BUILTIN_TYPES == set()
