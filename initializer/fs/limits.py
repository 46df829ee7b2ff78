"""Reads the container's limits on CPUs, memory and descriptors, which may be far below the node's size."""

import errno
import math
import os
import resource
from collections.abc import Iterator
from typing import NamedTuple

from initializer.core.errors import NoSpace
from initializer.core.log import human_size
from initializer.fs.mounts import file_system_of

MEMORY_FIX = (
    "raise this container's memory limit above the model's size, or use a volume on disk (an emptyDir"
    " without medium: Memory); an archive or an update needs space for two copies."
)
# With less memory left than this, our own code cannot stay loaded, and the next write may be killed.
_MIN_FREE_MEMORY_BYTES = 8 * 2**20
# The lines of memory.stat that count what the kernel can take back. A tmpfs is in none of them.
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


class MemoryFull(OSError):
    """A volume in memory has reached the memory limit. It is ENOSPC, to be handled as a full disk is."""


class FreeMemory(NamedTuple):
    """How many more bytes a volume in memory can take, and the limit that says so."""

    size: int
    limit: int


# What the limit will have left once the files that were last admitted are in memory.
_left_beside_files: int | None = None


def cpu_limit(root: str = "") -> int:
    """How many CPUs the affinity mask and the cgroups allow. Tests put their own /proc under `root`."""
    cpus = len(os.sched_getaffinity(0))
    for directory in _cgroups(root, "cpu"):
        quota_and_period = _numbers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_and_period) == 2 and all(quota_and_period):
            cpus = min(cpus, math.ceil(quota_and_period[0] / quota_and_period[1]))
    return cpus


def memory_limit(root: str = "") -> int | None:
    """The tightest of the cgroups' limits and `ulimit -m`, which Linux leaves for programs to obey."""
    directories = _cgroups(root, "memory")
    limits = [
        n for directory in directories for n in _numbers(directory, "memory.max", "memory.limit_in_bytes")
    ]
    limits.append(resource.getrlimit(resource.RLIMIT_RSS)[0])
    return min((limit for limit in limits if 0 <= limit < node_memory()), default=None)


def working_memory_limit() -> int | None:
    """The memory limit, less what the files on their way to a volume in memory will take of it."""
    limit = memory_limit()
    if limit is None or _left_beside_files is None:
        return limit
    # Half, as an archive or a file of unknown size takes more than was admitted.
    return min(limit, resident_memory() + _left_beside_files // 2)


def spare_memory() -> int | None:
    """What the working limit leaves beside this process, or None if there is no limit."""
    limit = working_memory_limit()
    return None if limit is None else limit - resident_memory()


def free_memory(volume: str | int) -> FreeMemory | None:
    """What a tmpfs can take before the kernel kills this container. None on a disk, or with no limit.

    The pages of a tmpfs are charged to the cgroup that writes them, and only swap can take them away.
    `ulimit -m` kills nothing, so it does not count.
    """
    file_system = file_system_of(volume)
    if file_system.name not in ("tmpfs", "ramfs"):
        return None
    swappable = file_system.name == "tmpfs" and "noswap" not in file_system.options
    directories = list(_cgroups("", "memory"))
    in_each = [free for directory in directories if (free := _free_in(directory))]
    if not in_each:
        return None
    size, limit = min(in_each)
    return FreeMemory(
        max(0, size + (_free_swap(directories) if swappable else 0) - _MIN_FREE_MEMORY_BYTES), limit
    )


def require_memory(directory: str, needed: int, subject: str) -> None:
    """Refuse files that would get this container killed, because their volume is in memory."""
    global _left_beside_files  # noqa: PLW0603
    free = free_memory(directory)
    if free and needed > free.size:
        raise NoSpace(
            f"{subject} needs {human_size(needed)}, but {_counted_against(free)},"
            f" which has room for {human_size(free.size)}",
            MEMORY_FIX,
        )
    _left_beside_files = free.size - needed if free else None


def memory_full(free: FreeMemory) -> MemoryFull:
    """The error for a write that would pass the memory limit."""
    return MemoryFull(errno.ENOSPC, _counted_against(free))


def _counted_against(free: FreeMemory) -> str:
    limit = human_size(free.limit)
    return f"the volume is in memory (tmpfs), so its pages count against the memory limit of {limit}"


def _free_in(cgroup: str) -> FreeMemory | None:
    """A cgroup's limit, less all that the kernel cannot reclaim."""
    limit = _numbers(cgroup, "memory.max", "memory.limit_in_bytes")
    if not limit or limit[0] >= node_memory():
        return None
    used, counts = (
        sum(_numbers(cgroup, "memory.current", "memory.usage_in_bytes")),
        _table(cgroup, "memory.stat"),
    )
    reclaimable = sum(counts.get(f"total_{name}", counts.get(name, 0)) for name in _RECLAIMABLE)
    # Version 1 does not say how much of the kernel's own memory is cache.
    reclaimable += sum(_numbers(cgroup, "memory.kmem.usage_in_bytes"))
    return FreeMemory(limit[0] - max(0, used - reclaimable), limit[0])


def _free_swap(cgroups: list[str]) -> int:
    """The node's free swap, as far as our cgroups may use it."""
    free = [_table("/proc", "meminfo").get("SwapFree:", 0) * 1024]
    for cgroup in cgroups:
        if len(v2 := _numbers(cgroup, "memory.swap.max", "memory.swap.current")) == 2:
            free.append(v2[0] - v2[1])
        if len(v1 := _numbers(cgroup, "memory.memsw.limit_in_bytes", "memory.limit_in_bytes")) == 2:
            free.append(v1[0] - v1[1] - _table(cgroup, "memory.stat").get("total_swap", 0))
    return max(0, min(free))


def node_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


def resident_memory() -> int:
    """The bytes that this process holds in memory now."""
    pages = _numbers("/proc/self", "statm")
    return pages[1] * resource.getpagesize() if pages else 0


def thread_count() -> int:
    """How many threads this process has, with those of native libraries. It is 0 if there is no /proc."""
    return _table("/proc/self", "status").get("Threads:", 0)


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _cgroups(root: str, controller: str) -> Iterator[str]:
    """Our cgroup's directory and those above it, in either version's layout."""
    for line in _text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{root}/sys/fs/cgroup" + (f"/{controller}" if controllers else "")
            parts = path.rstrip("/").split("/")
            yield from (mount + "/".join(parts[:depth]) for depth in range(len(parts), 0, -1))


def _numbers(directory: str, *names: str) -> list[int]:
    """The numbers in these files. An absent limit is spelled "max" or "-1", so it gives none."""
    return [int(word) for name in names for word in _text(f"{directory}/{name}").split() if word.isdecimal()]


def _table(directory: str, name: str) -> dict[str, int]:
    rows = (line.split() for line in _text(f"{directory}/{name}").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _text(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
