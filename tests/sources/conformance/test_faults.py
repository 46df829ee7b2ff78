"""A bad network or a struggling store, before every kind of source."""

from pathlib import Path

import pytest

from tests.sources.conformance.store import Can, Store, needs
from tests.support.command import IMPATIENT, Exit, run, tree
from tests.support.proxy import ALWAYS, Cut, Flip, Reset, Stall, Status
from tests.support.samples import KIB, MIB, digests, noise

MODEL = {"weights.bin": noise(MIB)}


@needs(Can.NETWORK | Can.CHECKSUMS)
@pytest.mark.parametrize("size", [MIB, 9 * MIB], ids=["read-whole", "read-in-ranges"])
def test_a_flipped_bit_is_fetched_again(store: Store, dest: Path, size: int) -> None:
    files = {"weights.bin": noise(size)}
    store.put(files)
    flip = store.proxy.add(Flip(at=500 * KIB), store.carries_model_bytes)

    run(store.uri(), dest, env=store.env()).ok()

    assert flip.hits == 1
    assert digests(tree(dest)) == digests(files)


@needs(Can.NETWORK | Can.CHECKSUMS)
def test_a_bit_that_is_always_flipped_is_never_published(store: Store, dest: Path) -> None:
    store.put(MODEL)
    store.proxy.add(Flip(at=500 * KIB), store.carries_model_bytes, times=ALWAYS)

    run(store.uri(), dest, env=store.env()).fails(Exit.CORRUPT).left_unpublished(dest)


@needs(Can.NETWORK)
@pytest.mark.parametrize("fault", [Cut, Stall])
def test_a_broken_stream_goes_on_from_its_offset(store: Store, dest: Path, fault: type[Cut | Stall]) -> None:
    store.put(MODEL)
    rule = store.proxy.add(fault(at=700 * KIB), store.carries_model_bytes)

    run(store.uri(), dest, env=store.env() | {"STORAGE_READ_TIMEOUT": "1"}).ok()

    assert rule.hits == 1
    assert digests(tree(dest)) == digests(MODEL)
    if Can.RANGES in store.can:
        assert store.fetched() < 1.4 * MIB


@needs(Can.NETWORK)
def test_errors_and_resets_are_retried_and_retry_after_is_obeyed(store: Store, dest: Path) -> None:
    store.put(MODEL)
    rules = [
        store.proxy.add(Status(502, body=b"<html>Bad Gateway</html>")),
        store.proxy.add(Reset(), store.carries_model_bytes),
        store.proxy.add(Status(500), store.carries_model_bytes),
        store.proxy.add(Status(429, {"Retry-After": "1"}), store.carries_model_bytes),
    ]

    run(store.uri(), dest, env=store.env()).ok()

    assert [rule.hits for rule in rules] == [1, 1, 1, 1]
    assert digests(tree(dest)) == digests(MODEL)
    (throttled,) = store.proxy.seen(lambda request: request.status == 429)
    served = store.proxy.seen(store.carries_model_bytes)[-1]
    assert served.time - throttled.time >= 1


@needs(Can.NETWORK)
def test_a_store_that_stays_down_fails_and_no_secret_is_shown(store: Store, dest: Path) -> None:
    store.put(MODEL)
    store.proxy.add(Status(503), times=ALWAYS)

    result = run(store.uri(), dest, env=store.env() | IMPATIENT | {"STORAGE_LOG_LEVEL": "debug"})

    result.fails(Exit.UNAVAILABLE, "503", "Fix:").left_unpublished(dest)
    assert [secret for secret in store.secrets if secret in result.output] == []


@needs(Can.NETWORK)
def test_a_refusal_is_not_retried(store: Store, dest: Path) -> None:
    store.put(MODEL)
    refusal = store.proxy.add(Status(403), times=ALWAYS)

    run(store.uri(), dest, env=store.env()).fails(Exit.DENIED, "Fix:").left_unpublished(dest)

    # As an object and as a folder, with and without an identity, but never for the whole retry budget.
    assert refusal.hits <= 8


@needs(Can.TREES | Can.RANGES | Can.VERSIONS)
def test_worker_processes_can_read_the_source(store: Store, dest: Path) -> None:
    files = {f"{number}.bin": noise(9 * MIB, number) for number in range(2)}
    store.put(files)

    run(store.uri(), dest, "--processes=2", env=store.env()).ok()

    assert digests(tree(dest)) == digests(files)
