"""How much to do at once, from the container's limits and not the node's size."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

MIB = 2**20

# The interpreter, its buffers and TLS state. What is left of the limit may hold unhashed pages.
_OUR_OWN_MEMORY = 48 * MIB
_SMALLEST_WINDOW = 16 * MIB
_LARGEST_PART = 8 * MIB
# A store gives one connection 50 to 100 MB/s, and one core handles about ten times that.
_STREAMS_PER_CPU = 16
_CONNECTIONS_PER_CPU = 64
_MOST_CONNECTIONS = 128


@dataclass(frozen=True)
class Budget:
    cpus: int
    # Reads at once. Small files are bound by latency, and use them all.
    connections: int
    # How many of them may carry parts of large files.
    streams: int
    part_size: int
    # Parts that may be on their way, or written and not yet hashed.
    window: int

    @classmethod
    def within(cls, cpus: int, memory: int | None, connections: int | None = None) -> "Budget":
        streams = connections or min(_STREAMS_PER_CPU * cpus, _MOST_CONNECTIONS // 2)
        connections = connections or min(_CONNECTIONS_PER_CPU * cpus, _MOST_CONNECTIONS)
        window = streams + max(2, streams // 2)
        part_size = _LARGEST_PART
        if memory is not None:
            room = max(_SMALLEST_WINDOW, memory - _OUR_OWN_MEMORY)
            part_size = max(MIB, min(part_size, room // window // MIB * MIB))
            window = min(window, room // part_size)
            connections = min(connections, max(8, room // MIB * 2))
        return cls(cpus, connections, min(streams, window, connections), part_size, window)

    @classmethod
    def here(cls, connections: int | None = None) -> "Budget":
        return cls.within(cpu_limit(), memory_limit(), connections)


def cpu_limit(root: str = "") -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        quota_and_period = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_and_period) == 2 and all(quota_and_period):
            cpus = min(cpus, math.ceil(quota_and_period[0] / quota_and_period[1]))
    return cpus


def memory_limit(root: str = "") -> int | None:
    folders = _cgroups(root, "memory")
    limits = (
        limit for folder in folders for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes")
    )
    return min(limits, default=None)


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
