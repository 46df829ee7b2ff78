from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.node import cluster, disks, images
from tests.node.guest import Guest
from tests.node.kubelet import Kubelet


def pytest_itemcollected(item: pytest.Item) -> None:
    item.add_marker(pytest.mark.node)
    # The first test pays for building the disks. Each call to the guest has its own time limit.
    item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="session")
def checkout(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A copy of this work tree's source, with its bytecode."""
    disks.require_host()
    return disks.copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def checkout_disk(checkout: Path) -> Path:
    return disks.make_disk(checkout.with_suffix(".img"), "64M", checkout)


@pytest.fixture(scope="session")
def guest(
    checkout_disk: Path, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Guest]:
    """One guest for all tests, so each test uses paths of its own and unmounts what it mounts."""
    needs_images = any("engines" in item.fixturenames for item in request.session.items)
    kept = [images.kept(checkout_disk) / "images.img", cluster.disk()] if needs_images else []
    drives = [f"file={disk},snapshot=on" for disk in kept]
    with Guest(tmp_path_factory.mktemp("guest"), checkout_disk, *drives) as running:
        yield running


@pytest.fixture(scope="session")
def engines(guest: Guest, checkout: Path, checkout_disk: Path) -> images.Engines:
    return images.Engines(guest, images.kept(checkout_disk), checkout)


@pytest.fixture(scope="module")
def kubelet(guest: Guest, engines: images.Engines) -> Iterator[Kubelet]:
    guest.start_minio()
    engines.start_containerd()
    yield (running := Kubelet(guest))
    running.stop()
