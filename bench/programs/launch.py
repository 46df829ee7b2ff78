"""`launch.py CORES CGROUP COMMAND...` runs a command on those cores, and prints what it cost as JSON.

A process inherits the peak memory of its parent, so the parent has to be this small.
"""

import os
import sys
import time

cores, cgroup, *command = sys.argv[1:]
os.sched_setaffinity(0, map(int, cores.split(",")))
started = time.perf_counter()
if not (child := os.fork()):
    if cgroup:
        with open(f"{cgroup}/cgroup.procs", "w") as members:
            members.write(str(os.getpid()))
    os.dup2(2, 1)
    os.execv(command[0], command)
_, status, usage = os.wait4(child, 0)
wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
print(f'{{"wall_s": {wall:.4f}, "cpu_s": {cpu:.4f}, "peak_mib": {usage.ru_maxrss / 1024:.1f}}}')
sys.exit(os.waitstatus_to_exitcode(status) % 256)
