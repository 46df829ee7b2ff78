"""No reader ever sees half of a release: not after a kill, not in a race, and not while versions change."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from initializer.core.errors import NotFound
from tests.commands.push.models import digest_of, version
from tests.differential import incumbents
from tests.support.azurite import HOST as AZURE_HOST
from tests.support.command import Exit, manifest, run, tree
from tests.support.samples import digests
from tests.support.tunnel import Tunnel


def fetched_digest(place, dest):
    """What a new pod gets, or None if it is told that there is no model."""
    try:
        digest = digest_of(place.fetch(dest))
    except NotFound:
        return None
    assert manifest(dest)["sources"][0]["source_digest"] == digest
    return digest


def kill_and_continue(place, export, tmp_path, steps, old, new):
    """Return how many pushes were killed. Each starts from `old`, which may be None, under a new name."""
    before, source = old and export(old), export(new)
    for killed, step in enumerate(steps):
        place.renew()
        if before:
            place.push_here(before)
        if not place.push_and_kill(source, step):
            return killed
        assert fetched_digest(place, tmp_path / f"pod-{step}") in (old and digest_of(old), digest_of(new))
        place.push_here(source)
        assert fetched_digest(place, tmp_path / f"pod-{step}") == digest_of(new)
        shutil.rmtree(tmp_path / f"pod-{step}")
    return len(steps)


def test_a_push_that_is_killed_halfway_leaves_the_old_release(directory, export, tmp_path):
    assert kill_and_continue(directory, export, tmp_path, [9], version(1), version(2)) == 1
    assert [path for path in directory.objects() if path.startswith(".initializer")] == []


@pytest.mark.servers
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("old", [None, version(1)], ids=["first", "update"])
def test_a_push_may_be_killed_at_every_step(place, export, tmp_path, old):
    assert 8 < kill_and_continue(place, export, tmp_path, range(200), old, version(2, large=True)) < 200


@pytest.mark.servers
def test_a_rollback_may_be_killed_at_every_step(place, export, tmp_path):
    first, second = (place.push(export(version(number))).ok().json() for number in (1, 2))
    for step in itertools.count():
        was_killed = place.push_and_kill(first["uri"], step)
        fetched = fetched_digest(place, tmp_path / "pod")
        assert fetched == first["source_digest"] or (was_killed and fetched == second["source_digest"])
        if not was_killed:
            break
        if fetched == first["source_digest"]:
            place.push_here(second["uri"])
    assert step > 3


@pytest.mark.parametrize("is_first", [pytest.param(True, marks=pytest.mark.servers), False])
def test_of_two_racing_pushes_one_wins_and_the_other_says_so(place, export, dest, is_first):
    if not is_first:
        place.push_here(export(version(0)))

    results = place.race(export(version(1)), export(version(2)))

    winner, loser = sorted(results, key=lambda result: result.code)
    current = winner.ok().json()["source_digest"]
    loser.fails(Exit.BAD_DESTINATION, f"another push made {current} the current release")
    assert fetched_digest(place, dest) == current
    # The fix that the loser is given works, so its release is whole.
    place.push_here(loser.stderr.rpartition("all the same, push ")[2].split()[0])
    assert {current, fetched_digest(place, dest)} == {digest_of(version(1)), digest_of(version(2))}


@pytest.mark.servers
def test_racing_pushes_of_one_model_both_succeed(place, export, dest):
    files = version(1, large=True)

    results = place.race(export(files), export(files))

    assert len({result.ok().json()["uri"] for result in results}) == 1
    assert digests(place.fetch(dest)) == digests(files)


@pytest.mark.servers
def test_every_pod_gets_one_whole_release_while_versions_change(place, export, tmp_path):
    versions = [version(number, large=number == 2) for number in range(4)]
    uris = [place.push(export(versions[0])).ok().json()["uri"]]
    ended, numbers = threading.Event(), itertools.count()

    def start_pods():
        seen = []
        while not ended.is_set():
            seen.append(fetched_digest(place, dest := tmp_path / f"pod-{next(numbers)}"))
            shutil.rmtree(dest)
            ended.wait(0.1)
        return seen

    with ThreadPoolExecutor(2) as pool:
        nodes = [pool.submit(start_pods) for _ in range(2)]
        try:
            for files in versions[1:]:
                uris.append(place.push(export(files)).ok().json()["uri"])
                place.push(uris[-2]).ok()
                place.push(uris[-1]).ok()
        finally:
            ended.set()
        seen = {digest for node in nodes for digest in node.result()}

    assert len(seen) > 1
    assert seen <= set(map(digest_of, versions))


@pytest.mark.servers
def test_kserves_initializer_reads_a_releases_uri(prefix, export, dest, azurite):
    files = version(1, large=True)
    uri = prefix.push(export(files)).ok().json()["uri"]
    prefix.push(export(version(2))).ok()

    # For Azure it takes no endpoint, so it reaches the account's own host name through a tunnel.
    with Tunnel({AZURE_HOST: azurite.url}) as tunnel:
        env = prefix.env | (tunnel.env() if AZURE_HOST in uri else {})
        run(uri, dest, env=env, command=incumbents.kserve()).ok()

    assert digests(tree(dest)) == digests(files)
