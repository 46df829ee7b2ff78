"""Defaults follow the container's limits, and not the node's size."""

import os

import pytest

from initializer.fs.limits import cpu_limit, memory_limit
from initializer.transfer.budget import MIB, TransferBudget
from tests.support.command import write_tree

VERSION_2 = {
    "proc/self/cgroup": b"0::/pods/pod/init\n",
    "sys/fs/cgroup/pods/pod/init/cpu.max": b"max 100000\n",
    "sys/fs/cgroup/pods/pod/init/memory.max": b"max\n",
    "sys/fs/cgroup/pods/pod/cpu.max": b"50000 100000\n",
    "sys/fs/cgroup/pods/pod/memory.max": b"104857600\n",
    "sys/fs/cgroup/pods/memory.max": b"8589934592\n",
}
# A container sees its own cgroup at the top of the mount, whatever path the kernel gives for it.
VERSION_1 = {
    "proc/self/cgroup": b"5:memory:/kubepods/pod\n4:cpu,cpuacct:/kubepods/pod\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": b"100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": b"100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": b"104857600\n",
}
UNLIMITED = VERSION_1 | {
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": b"-1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": b"",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_tightest_limit_above_us_counts(tmp_path, files):
    root = str(write_tree(tmp_path, files))

    assert (cpu_limit(root), memory_limit(root)) == (1, 100 * MIB)


@pytest.mark.parametrize("files", [UNLIMITED, {}])
def test_with_no_limit_every_core_that_we_may_run_on_counts(tmp_path, files):
    root = str(write_tree(tmp_path, files))

    assert (cpu_limit(root), memory_limit(root)) == (len(os.sched_getaffinity(0)), None)


@pytest.mark.parametrize("cpus", [1, 2, 96])
@pytest.mark.parametrize("limit", [64, 100, 256, 1024])
def test_unhashed_parts_leave_room_for_the_process(cpus, limit):
    budget = TransferBudget.within(cpus, limit * MIB)

    assert budget.window * budget.part_size <= (limit - 48) * MIB
    assert 1 < budget.streams <= min(budget.window, budget.connections)


@pytest.mark.parametrize("resident", [48, 75, 99])
def test_fewer_connections_run_where_each_holds_all_the_public_roots(monkeypatch, resident):
    monkeypatch.setattr("initializer.transfer.budget.ca_memory_per_connection", lambda: 2 * MIB)

    budget = TransferBudget.within(1, 100 * MIB, resident=resident * MIB)

    assert 1 <= budget.streams <= budget.connections <= budget.memory // (2 * MIB)
    assert budget.small_files_at_once([16_000] * 100, beside_streams=False) <= budget.connections
