"""The guest is what the other tests take it for."""

from tests.node import disks, store
from tests.node.guest import Guest


def test_the_guest_has_no_network(guest: Guest):
    assert guest.sh("ls /sys/class/net").ok().stdout.split() == ["lo"]


def test_the_guest_runs_the_source_of_this_checkout(guest: Guest):
    hashed = guest.sh(f"sha256sum /{disks.SITE_PACKAGES}/initializer/fs/publish.py").ok()
    assert hashed.stdout.split()[0] == disks.digest_of("initializer/fs/publish.py")
    files = {"a.bin": b"weights", "sub/b.txt": b"labels"}
    guest.forked(guest.upload(files), "/data/first", env=store.ENV).ok()
    assert guest.tree("/data/first") == files
