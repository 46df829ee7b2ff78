import pytest

from initializer.core.retry import Retry
from initializer.pipeline import mapping
from tests.pipeline.memory_store import MemoryStore


@pytest.fixture
def store(monkeypatch):
    """What every URI names, in a run that never pauses."""
    store = MemoryStore()
    monkeypatch.setattr(mapping, "open_source", lambda *_: store)
    monkeypatch.setattr(Retry, "pause", lambda *_: None)
    return store
