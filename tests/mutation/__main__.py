"""Prints the figures for the families whose names start with an argument, or for all."""

import sys
from collections import Counter

from tests.mutation.families import every_family
from tests.mutation.trials import Result, Trial, mutants, run_trials, share_caught, share_stopped

UNREMARKABLE = (Result.KEPT, Result.REFUSED, Result.REPAIRED)

trials: list[Trial] = []
for family in every_family():
    if family.name.startswith(tuple(sys.argv[1:]) or ""):
        own = run_trials(family, mutants(family))
        print(f"{family.name}: {len(own)} mutants, {share_caught(own):.0%} of failures caught", flush=True)
        for trial in own:
            if trial.result not in UNREMARKABLE:
                print("   ", " ".join(str(trial).split())[:240])
        trials += own
counts = Counter(trial.result for trial in trials)
print(*(f"{counts[result]:5} {result}" for result in Result), sep="\n")
print(f"{len(trials):5} mutants, {share_caught(trials):.1%} of load failures caught")
print(f"      {share_stopped(trials):.1%} of load failures and wrong answers caught")
