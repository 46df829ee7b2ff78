"""Real memory limits: on a slow disk, where dirty pages pile up, and on a tmpfs, whose pages cannot leave."""

import hashlib
import secrets
import zlib
from collections.abc import Iterator

import pytest

from tests.node import store
from tests.node.guest import Guest
from tests.node.inside import agent
from tests.support.command import Exit, Result

COUNTS = "its pages count against the memory limit"


class Container:
    """A cgroup as the kubelet makes one for a container, and a tmpfs at `memory` with room to spare."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        name = secrets.token_hex(4)
        self._cgroup, self.memory = f"/sys/fs/cgroup/{name}", f"/mnt/memory-{name}"
        self.disk = f"/slow/{name}"
        guest.sh(f"mkdir {self._cgroup} {self.memory}; mount -t tmpfs -o size=2g tmpfs {self.memory}").ok()

    def run(self, model: str, dest: str, limit: str, swap: str = "0", **env: str) -> Result:
        """Asserts that the kernel killed nothing."""
        script = f"""
            cd {self._cgroup}
            echo {limit} > memory.max; echo {swap} > memory.swap.max; echo 1 > memory.oom.group
            echo 100000 100000 > cpu.max; echo $$ > cgroup.procs
            cd /; exec storage-initializer s3://{store.BUCKET}/{model} {dest}
        """
        result = self._guest.sh(script, env=store.ENV | env)
        assert "oom_kill 0" in self.read("memory.events"), result.output
        return result

    def read(self, name: str) -> str:
        return self._guest.sh(f"cat {self._cgroup}/{name}").ok().stdout

    def assert_holds(self, dest: str, model: str) -> None:
        """By the manifest, and by a CRC of what is on the volume, as SHA-256 is slow under emulation."""
        contents = {path: store.content(model, path) for path in store.LARGE_MODELS[model]}
        recorded = {file["path"]: file["sha256"] for file in self._guest.manifest(dest)["files"]}
        assert recorded == {path: hashlib.sha256(content).hexdigest() for path, content in contents.items()}
        found = self._guest.call(agent.on_path, agent.crcs, dest)
        assert found == {path: zlib.crc32(content) for path, content in contents.items()}

    def remove(self) -> None:
        self._guest.sh(f"umount {self.memory}; rm -rf {self.disk}; rmdir {self._cgroup}").ok()


@pytest.fixture
def container(guest: Guest) -> Iterator[Container]:
    guest.start_minio()
    yield (made := Container(guest))
    made.remove()


@pytest.mark.parametrize(("model", "files"), [("single",) * 2, ("shards",) * 2, ("archive", "shards")])
def test_100mi_is_enough_on_a_slow_disk(container: Container, model: str, files: str):
    container.run(model, container.disk, "100M").ok()
    container.assert_holds(container.disk, files)


def test_an_archive_too_large_for_memory_is_not_oom_killed(container: Container, guest: Guest):
    container.run("archive", container.memory, "200M").fails(Exit.NO_SPACE, COUNTS)
    assert guest.sh(f"ls -A {container.memory}").ok().stdout == ""


def test_a_model_that_fits_in_memory_lands_and_outlives_an_update_that_does_not(container: Container):
    """The cache is in memory too, and there is no room for its copy."""
    dest, cache = f"{container.memory}/models", f"{container.memory}/cache"
    container.run("half", dest, "160M", STORAGE_CACHE=cache).ok()
    container.run("half-v2", dest, "160M").fails(Exit.NO_SPACE, "needs 96.0 MiB", COUNTS)
    container.assert_holds(dest, "half")


def test_a_cache_in_memory_stays_within_the_limit(container: Container):
    container.run("half", container.disk, "100M", STORAGE_CACHE=container.memory).ok()
    container.assert_holds(container.disk, "half")


def test_swap_that_the_container_may_use_counts_as_room(container: Container, guest: Guest):
    guest.sh("fallocate -l 256M /data/swap; chmod 600 /data/swap; mkswap /data/swap; swapon /data/swap").ok()
    try:
        container.run("half", container.memory, "100M").fails(Exit.NO_SPACE, COUNTS)
        container.run("half", container.memory, "100M", swap="max").ok()
        container.assert_holds(container.memory, "half")
    finally:
        guest.sh("swapoff /data/swap; rm /data/swap").ok()
