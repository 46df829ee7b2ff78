import pytest

from initializer.core.retry import Retry
from initializer.run import selection
from tests.run.memory_store import MemoryStore


@pytest.fixture
def store(monkeypatch):
    """What every URI names, in a run that never pauses."""
    store = MemoryStore()
    monkeypatch.setattr(selection, "open_source", lambda *_: store)
    monkeypatch.setattr(Retry, "pause", lambda *_: None)
    return store
