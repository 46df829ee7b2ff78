import pytest

from initializer.pipeline import mapping
from tests.pipeline.memory_store import MemoryStore


@pytest.fixture
def store(monkeypatch, no_pauses):
    """What every URI names, in a run that never pauses."""
    store = MemoryStore()
    monkeypatch.setattr(mapping, "open_source", lambda *_: store)
    return store
