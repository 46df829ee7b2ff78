"""An SDK sees a run's variables, and the rest of the process does not."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from initializer.sources.sdk_environment import sdk_environment


def test_only_the_calling_thread_sees_the_runs_variables(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WHOSE", "the process's")
    real = os.environ

    with ThreadPoolExecutor(1) as other_thread:
        with sdk_environment({"WHOSE": "the run's", "HOME": "/run"}):
            kept = os.environ
            assert (os.getenv("WHOSE"), os.path.expanduser("~")) == ("the run's", "/run")
            assert other_thread.submit(os.getenv, "WHOSE").result() == "the process's"
        assert other_thread.submit(kept.get, "WHOSE").result() == "the run's"

    assert os.environ is real
    assert os.environ["WHOSE"] == "the process's"


def test_metadata_services_stay_turned_off() -> None:
    with sdk_environment({}):
        assert dict(os.environ) == {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
