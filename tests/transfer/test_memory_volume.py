"""A volume in memory counts against the container's memory limit, and the run says so before it is killed.

The volume is a real tmpfs. The cgroup is a directory of plain files, which the command finds at
/sys/fs/cgroup in a mount namespace of its own. tests/node/test_memory.py has the same cases on a real one.
"""

import contextlib
import gzip
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.fs.mounting import with_mounts
from tests.support.command import COMMAND, Exit, Result, run, tree, write_tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import FaultProxy
from tests.support.samples import KIB, MIB, digests, noise, tar_of
from tests.support.stand_ins import WebFile

LIMIT = 200 * MIB
COUNTS = "its pages count against the memory limit of 200.0 MiB"
# With the reserve that the command keeps, this leaves room for about 10 MiB.
USED = LIMIT - 16 * MIB
FITS = {"w.bin": noise(MIB) * 7}
TOO_LARGE = {"w.bin": noise(MIB) * 24}

V2 = {"memory.max": LIMIT, "memory.current": USED, "memory.swap.max": 0, "memory.swap.current": 0}
V1 = {"memory/memory.limit_in_bytes": LIMIT, "memory/memory.usage_in_bytes": USED}
V1_WITHOUT_SWAP = V1 | {"memory/memory.memsw.limit_in_bytes": LIMIT}


class Container:
    def __init__(self, directory: Path, memory: Path) -> None:
        self.directory = directory
        self.memory = memory
        self.dest = memory / "models"

    def run(self, *arguments: object, cgroup: dict, swap: int = 0, **options) -> Result:
        files = {f"cgroup/{name}": f"{value}\n".encode() for name, value in cgroup.items()}
        membership = b"5:memory:/\n" if V1.keys() <= cgroup.keys() else b"0::/\n"
        write_tree(
            self.directory, files | {"own": membership, "meminfo": b"SwapFree: %d kB\n" % (swap // KIB)}
        )
        mounts = (
            f"cd {self.directory} && mount --bind cgroup /sys/fs/cgroup && mount --bind meminfo /proc/meminfo"
        )
        own = ("sh", "-c", 'mount --bind own /proc/$$/cgroup && exec "$@"', "sh")
        return run(*arguments, command=[*with_mounts(mounts)[: -len(COMMAND)], *own, *COMMAND], **options)

    @contextlib.contextmanager
    def charging(self, used: int) -> Iterator[dict]:
        """Give a cgroup whose memory.current follows the volume's files, as the kernel's does."""
        pipe, spare, done = (
            self.directory / "cgroup/memory.current",
            self.directory / "next",
            threading.Event(),
        )
        pipe.parent.mkdir(parents=True)
        os.mkfifo(pipe)

        def serve() -> None:
            while not done.is_set():
                with contextlib.suppress(BrokenPipeError), open(pipe, "w") as reader:
                    os.mkfifo(spare)
                    spare.replace(pipe)
                    print(used + _allocated(self.memory), file=reader)

        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield {name: value for name, value in V2.items() if name != "memory.current"}
        finally:
            done.set()
            last = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
            thread.join()
            os.close(last)


def _allocated(directory: Path) -> int:
    total = 0
    for root, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(f"{root}/{name}").st_blocks * 512
    return total


@pytest.fixture
def container(tmp_path: Path) -> Iterator[Container]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        yield Container(tmp_path / "container", Path(memory))


@pytest.fixture
def large(tmp_path: Path) -> Path:
    return write_tree(tmp_path / "large", TOO_LARGE)


def test_a_model_over_the_limit_is_refused_before_any_download(
    container: Container, bucket: Bucket, proxy: FaultProxy
) -> None:
    bucket.put(TOO_LARGE, "m")

    result = container.run(bucket.uri("m"), container.dest, cgroup=V2, swap=LIMIT, env=bucket.env(proxy.url))

    result.fails(Exit.NO_SPACE, "needs 24.0 MiB", COUNTS, "medium: Memory").left_unpublished(container.dest)
    assert not list(filter(is_download, proxy.requests))


def test_version_1_of_cgroups_counts_too(container: Container, large: Path) -> None:
    result = container.run(large, container.dest, cgroup=V1_WITHOUT_SWAP, swap=LIMIT)
    result.fails(Exit.NO_SPACE, COUNTS)


@pytest.mark.parametrize(
    ("cgroup", "swap"),
    [
        (V2 | {"memory.stat": f"inactive_file {20 * MIB}\nactive_file {20 * MIB}"}, 0),
        (V2 | {"memory.swap.max": "max"}, 40 * MIB),
        (V1, 40 * MIB),
        (V2 | {"memory.max": "max"}, 0),
    ],
    ids=["page-cache", "swap", "v1-swap", "no-limit"],
)
def test_a_model_lands_where_the_kernel_can_make_room(
    container: Container, large: Path, cgroup: dict, swap: int
) -> None:
    container.run(large, container.dest, cgroup=cgroup, swap=swap).ok()
    assert digests(tree(container.dest)) == digests(TOO_LARGE)


def test_ulimit_alone_refuses_nothing(container: Container, large: Path) -> None:
    run(large, container.dest, command=("prlimit", f"--rss={20 * MIB}", *COMMAND)).ok()
    assert digests(tree(container.dest)) == digests(TOO_LARGE)


def test_an_update_with_no_room_keeps_the_old_model(container: Container, tmp_path: Path) -> None:
    old, new = write_tree(tmp_path / "1", FITS), write_tree(tmp_path / "2", {"w.bin": noise(MIB, 2) * 7})
    with container.charging(USED) as cgroup:
        container.run(old, container.dest, cgroup=cgroup).ok()
        container.run(new, container.dest, cgroup=cgroup).fails(Exit.NO_SPACE, COUNTS)
    assert digests(tree(container.dest)) == digests(FITS)


@pytest.mark.parametrize("name", ["model.tar.gz", "w.bin"], ids=["small-members", "gzip-encoded"])
def test_what_has_no_known_size_stops_short_of_the_limit(container: Container, name: str) -> None:
    if name == "w.bin":
        file = WebFile(gzip.compress(bytes(24 * MIB), 1), {"content-encoding": "gzip"})
    else:
        file = WebFile(tar_of({f"{number}.bin": bytes(MIB // 2) for number in range(48)}, "gz"))

    with FaultProxy(file) as web, container.charging(USED) as cgroup:
        result = container.run(f"{web.url}/{name}", container.dest, cgroup=cgroup)

    result.fails(Exit.NO_SPACE, COUNTS, "medium: Memory")
    assert tree(container.dest) == {}


def test_a_cache_in_memory_leaves_the_room_to_the_model(container: Container, bucket: Bucket) -> None:
    bucket.put(FITS, "m")
    env = bucket.env() | {"STORAGE_CACHE": container.memory / "cache"}

    with container.charging(USED) as cgroup:
        result = container.run(bucket.uri("m"), container.dest, cgroup=cgroup, env=env).ok()

    assert "WARNING" not in result.output
    assert digests(tree(container.dest)) == digests(FITS)
    assert _allocated(container.memory / "cache") < MIB


def test_parts_go_straight_to_a_volume_in_memory(container: Container, bucket: Bucket, proxy: FaultProxy):
    """Buffers of our own would count against the limit twice. They show as short parts, of 2 MiB."""
    bucket.put(TOO_LARGE, "m")
    tight = V2 | {"memory.max": 100 * MIB, "memory.current": 64 * MIB}

    container.run(bucket.uri("m"), container.dest, cgroup=tight, env=bucket.env(proxy.url)).ok()

    assert digests(tree(container.dest)) == digests(TOO_LARGE)
    assert len(proxy.seen(is_download)) == 3
