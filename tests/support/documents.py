"""Generated JSON, for the property tests of readers."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def json_values(*words: str) -> st.SearchStrategy[object]:
    """Any value, in which `words` are likely as names and as strings."""
    text = st.sampled_from(words) | st.text(max_size=4)
    return st.recursive(
        st.none() | st.booleans() | st.integers() | text,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
        max_leaves=8,
    )
