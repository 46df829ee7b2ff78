"""SOAK_EXAMPLES sets how many histories are tried, and SOAK_SEED which. A failure prints its history."""

import os

import hypothesis

EXAMPLES = int(os.environ.get("SOAK_EXAMPLES") or 0)
SEED = int(os.environ.get("SOAK_SEED") or 0)


def settings_for(*, examples: int, steps: int) -> hypothesis.settings:
    """The arguments are for the default suite."""
    return hypothesis.settings(
        max_examples=EXAMPLES or examples,
        stateful_step_count=16 if EXAMPLES else steps,
        deadline=None,
        database=None,
        # Shrinking would take hours, and threads make a history end differently from one try to the next.
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
