"""`watch` follows every kind of source that can show a change."""

from pathlib import Path

from initializer import Settings
from initializer.commands.watch.loop import Watcher
from initializer.core.environment import Environment
from initializer.pipeline.setup import Job
from tests.sources.conformance.store import Can, Store, needs
from tests.support.command import clean_environment, tree


@needs(Can.VERSIONS)
def test_idle_rounds_fetch_nothing_and_a_change_is_followed(store: Store, dest: Path) -> None:
    store.put({"weights.bin": b"old"})
    published = []
    job = Job.of([(store.uri(), str(dest))], Settings(settle=0), Environment(clean_environment(store.env())))
    watcher = Watcher(job, published.append)
    watcher.round()
    watcher.round()
    fetched = Can.NETWORK in store.can and store.fetched()

    for _ in range(3):
        watcher.round()
    assert (Can.NETWORK in store.can and store.fetched(), tree(dest)) == (fetched, {"weights.bin": b"old"})

    for number in range(2, 6):
        store.put(newer := {"weights.bin": b"newer" * number})
        for _ in range(3):
            watcher.round()
        assert (len(published), tree(dest)) == (number, newer)

    # A restart knows the model for its own before it has asked the store.
    restarted = Watcher(job, published.append)
    restarted.reconcile_server()
    assert restarted.status.readiness == (200, "ready\n")
