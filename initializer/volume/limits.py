"""The container's limits, which may be far below the node's size."""

import math
import os
import resource
from collections.abc import Iterator


def cpu_limit(root: str = "") -> int:
    cpus = len(os.sched_getaffinity(0))
    for folder in _cgroups(root, "cpu"):
        quota_and_period = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_and_period) == 2 and all(quota_and_period):
            cpus = min(cpus, math.ceil(quota_and_period[0] / quota_and_period[1]))
    return cpus


def memory_limit(root: str = "") -> int | None:
    """The tightest of the cgroups' limits and `ulimit -m`, which Linux leaves for programs to obey."""
    folders = _cgroups(root, "memory")
    limits = [n for folder in folders for n in _numbers(folder, "memory.max", "memory.limit_in_bytes")]
    limits.append(resource.getrlimit(resource.RLIMIT_RSS)[0])
    return min((limit for limit in limits if 0 <= limit < node_memory()), default=None)


def node_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


def resident_memory() -> int:
    pages = _numbers("/proc/self", "statm")
    return pages[1] * resource.getpagesize() if pages else 0


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _cgroups(root: str, controller: str) -> Iterator[str]:
    """Our cgroup's folder and those above it, in either version's layout."""
    for line in _text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{root}/sys/fs/cgroup" + (f"/{controller}" if controllers else "")
            parts = path.rstrip("/").split("/")
            yield from (mount + "/".join(parts[:depth]) for depth in range(len(parts), 0, -1))


def _numbers(folder: str, *names: str) -> list[int]:
    """No limit is spelled "max" or "-1", so it gives no number."""
    return [int(word) for name in names for word in _text(f"{folder}/{name}").split() if word.isdecimal()]


def _text(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
