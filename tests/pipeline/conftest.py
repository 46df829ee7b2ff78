import pytest

from initializer.core.retry import Retry
from initializer.pipeline import selection
from tests.pipeline.memory_store import MemoryStore


@pytest.fixture
def store(monkeypatch):
    """What every URI names, in a run that never pauses."""
    store = MemoryStore()
    monkeypatch.setattr(selection, "open_source", lambda *_: store)
    monkeypatch.setattr(Retry, "pause", lambda *_: None)
    return store
