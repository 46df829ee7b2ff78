"""A second run on the same volume, and a model that changes, for every kind of source."""

import signal
from pathlib import Path

from tests.sources.conformance.store import Can, Store, needs
from tests.support.command import manifest, manifest_files, run, start, tree, write_tree
from tests.support.proxy import Call, Cut, Stall
from tests.support.samples import KIB, MIB, digests, noise
from tests.support.tools import wait_until


@needs(Can.VERSIONS)
def test_a_rerun_fetches_nothing_until_the_model_changes(store: Store, dest: Path) -> None:
    store.put({"weights.bin": noise(100 * KIB, "old")})
    run(store.uri(), dest, env=store.env()).ok()
    before = manifest(dest)["digest"], (dest / "weights.bin").stat().st_ino
    fetched = store.fetched() if Can.NETWORK in store.can else None

    run(store.uri(), dest, env=store.env()).ok()

    assert (manifest(dest)["digest"], (dest / "weights.bin").stat().st_ino) == before
    if fetched is not None:
        assert store.fetched() == fetched

    same_size = {"weights.bin": noise(100 * KIB, "new")}
    store.put(same_size)
    run(store.uri(), dest, env=store.env()).ok()

    assert digests(tree(dest)) == digests(same_size)
    assert manifest(dest)["digest"] != before[0]


@needs(Can.TREES)
def test_an_update_fetches_what_changed_and_removes_only_our_files(store: Store, dest: Path) -> None:
    kept = {"kept.bin": noise(MIB)}
    store.put(kept | {"changed.txt": b"old", "gone/away.txt": b"obsolete"})
    run(store.uri(), dest, env=store.env()).ok()
    foreign = {"theirs.txt": b"not ours", "lost+found/#12": b"the volume's"}
    write_tree(dest, foreign)
    new = kept | {"changed.txt": b"newer", "added/here.txt": b"added"}
    store.put(new)
    if Can.NETWORK in store.can:
        store.proxy.forget()

    run(store.uri(), dest, env=store.env()).ok()

    assert digests(tree(dest)) == digests(new | foreign)
    assert manifest_files(dest).keys() == new.keys()
    assert not (dest / "gone").exists()
    if Can.NETWORK | Can.FILE_VERSIONS in store.can:
        assert store.fetched() < MIB / 2


@needs(Can.NETWORK | Can.RANGES | Can.VERSIONS)
def test_a_killed_run_keeps_its_bytes_for_the_next(store: Store, dest: Path) -> None:
    size = 40 * MIB
    files = {"weights.bin": noise(size)}
    store.put(files)
    stall = store.proxy.add(Stall(at=size * 9 // 10), store.carries_model_bytes)

    with start(store.uri(), dest, env=store.env()) as running:
        wait_until(
            lambda: running.finished or (stall.hits and store.fetched() >= size * 9 // 10), "the stall"
        )
        running.wait_until_idle()
        running.send(signal.SIGKILL)
        assert running.wait().left_unpublished(dest).code == -signal.SIGKILL, running.output
    store.proxy.forget()
    run(store.uri(), dest, env=store.env()).ok()

    assert digests(tree(dest)) == digests(files)
    assert store.fetched() < size * 2 // 3


@needs(Can.NETWORK | Can.VERSIONS)
def test_a_model_replaced_during_the_download_is_never_mixed(store: Store, dest: Path) -> None:
    names = ["a.bin", "b.bin"] if Can.TREES in store.can else ["a.bin"]
    old, new = ({name: noise(200 * KIB, (name, age)) for name in names} for age in ("old", "new"))
    store.put(old)
    # One connection and a cut, so that some bytes of the old model are on disk when it is replaced.
    store.proxy.add(Cut(at=100 * KIB), store.carries_model_bytes)
    change = store.proxy.add(Call(lambda _: store.put(new)), store.carries_model_bytes, skip=1)

    result = run(store.uri(), dest, env=store.env() | {"STORAGE_CONNECTIONS": "1"})

    assert change.hits == 1
    result.ok()
    # A source pinned to a commit or a digest rightly finishes the version that it began.
    pinned = manifest(dest)["sources"][0]["revision"] is not None
    assert digests(tree(dest)) in ([digests(old), digests(new)] if pinned else [digests(new)])
