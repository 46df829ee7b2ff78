"""The power fails before each rename of an update, and just after an update has ended.

Each run is killed at its point, on an ext4 file system of its own that writes nothing back unasked. One cut
then takes from all of them whatever they had not synced.
"""

import itertools
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.node.guest import Guest
from tests.support.command import MANIFEST
from tests.support.samples import digests
from tests.support.warm import FAULT_MARK

OLD = {"kept": b"same", "changed": b"old", "gone/away": b"old"}
NEW = {"kept": b"same", "changed": b"newer", "added/deep": b"new"}
# Without noauto_da_alloc, ext4 itself would write out a file that is renamed over another.
MOUNT = "mount -o loop,commit=600,noauto_da_alloc"
_TEMPLATE = f"""
find /data/old /data/new -exec touch -d '1 hour ago' {{}} +
mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 /data/template.img 16M
mkdir /mnt/template; {MOUNT} /data/template.img /mnt/template
"""


@pytest.fixture
def own_guest(checkout_disk: Path, tmp_path: Path) -> Iterator[Guest]:
    with Guest(tmp_path, checkout_disk) as running:
        yield running


def interrupt(guest: Guest, name: str, point: int, *, live: bool, commit: bool) -> str:
    """Update a new volume as far as `point`, and return the log.

    With `commit`, another program's sync then takes every rename so far to the disk, but no file's contents.
    """
    image, volume = f"/data/{name}.img", f"/mnt/{name}"
    guest.sh(
        f"cp /data/template.img {image}; sync {image} /data; mkdir {volume}; {MOUNT} {image} {volume}"
    ).ok()
    result = guest.forked("/data/new", f"{volume}/models", kill_at=point, live=live)
    assert result.code == (-signal.SIGKILL if FAULT_MARK in result.output else 0), result.output
    sync = f"touch {volume}/other; sync {volume}/other" if commit else ""
    guest.sh(f"echo unsynced > {volume}/control; {sync}").ok()
    return result.output


def state_after_the_cut(guest: Guest, name: str, *, live: bool) -> str:
    """Say which model the volume holds, and assert that the next run ends with the new one."""
    volume, dest = f"/mnt/{name}", f"/mnt/{name}/models"
    names = guest.sh(f"mkdir {volume}; {MOUNT} /data/{name}.img {volume}; ls -A {dest}").ok().stdout.split()
    assert guest.sh(f"test -s {volume}/control").code, "the cut lost nothing, so it shows nothing"
    state = "between"
    if MANIFEST in names:
        claimed = {file["path"]: file["sha256"] for file in guest.manifest(dest)["files"]}
        assert claimed in (digests(OLD), digests(NEW)), name
        assert digests(guest.published(dest)) == claimed, name
        state = "new" if claimed == digests(NEW) else "old"
    guest.forked("/data/new", dest, live=live).ok()
    assert (guest.published if live else guest.tree)(dest) == NEW, name
    return state


def test_a_manifest_is_true_after_a_power_cut_and_the_next_run_recovers(own_guest: Guest):
    guest = own_guest
    guest.write_tree("/data/old", OLD)
    guest.write_tree("/data/new", NEW)
    guest.sh(_TEMPLATE).ok()
    guest.forked("/data/old", "/mnt/template/models").ok()
    guest.sh("umount /mnt/template; sync").ok()

    def cut_everywhere(live: bool) -> list[str]:
        names = []
        for point in itertools.count(1):
            log = interrupt(guest, name := f"{live}-{point}", point, live=live, commit=True)
            if FAULT_MARK not in log:
                break
            if "rename" in log.partition(FAULT_MARK)[2]:
                names.append(name)
        interrupt(guest, f"{live}-ended", 0, live=live, commit=False)
        return [*names, name, f"{live}-ended"]

    def recover_everywhere(live: bool, names: list[str]) -> list[str]:
        return [state_after_the_cut(guest, name, live=live) for name in names]

    with ThreadPoolExecutor() as pool:
        cases = list(pool.map(cut_everywhere, (False, True)))
        guest.cut_power()
        once, live = pool.map(recover_everywhere, (False, True), cases)

    print(cases, once, live)
    assert set(once) == {"old", "between", "new"}
    assert "old" in live
    # A run that has exited 0 has made its model durable.
    assert once[-2:] == live[-2:] == ["new", "new"]
