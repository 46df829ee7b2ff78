"""A seeded sample of the mutants whose loaders are light."""

import random

from tests.mutation.families import every_family
from tests.mutation.trials import harmful, mutants, run_trials, share_caught

FOR_EACH_FAMILY = 10


def test_a_sample_does_no_harm_and_catches_the_failures():
    trials = []
    for family in (family for family in every_family() if family.is_light):
        every = mutants(family)
        trials += run_trials(
            family, random.Random(family.name).sample(every, min(len(every), FOR_EACH_FAMILY))
        )
    assert len(trials) >= 100
    assert harmful(trials) == []
    assert share_caught(trials) >= 0.95
