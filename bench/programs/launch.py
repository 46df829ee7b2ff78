"""`launch.py CORES CGROUP DEST COMMAND...` runs a command on those cores, and prints its cost as JSON.

It then reads every file in DEST once, as a model server would. `ready_s` is the time until that ends.

A process inherits the peak memory of its parent, so the parent has to be this small.
"""

import os
import sys
import time

cores, cgroup, dest, *command = sys.argv[1:]
os.sched_setaffinity(0, map(int, cores.split(",")))
started = time.perf_counter()
if not (child := os.fork()):
    if cgroup:
        with open(f"{cgroup}/cgroup.procs", "w") as members:
            members.write(str(os.getpid()))
    os.dup2(2, 1)
    os.execv(command[0], command)
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
# Without its workers' time, this is the part of the work that more cores cannot share.
with open(f"/proc/{child}/stat") as stat:
    main_cpu = sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")
_, status, usage = os.wait4(child, 0)
wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
buffer = bytearray(2**20)
for directory, _, names in os.walk(dest):
    for name in names:
        with open(f"{directory}/{name}", "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
times = f'"ready_s": {time.perf_counter() - started:.4f}, "wall_s": {wall:.4f}, "main_cpu_s": {main_cpu}'
print(f'{{{times}, "cpu_s": {cpu:.4f}, "peak_mib": {usage.ru_maxrss / 1024:.1f}}}')
sys.exit(os.waitstatus_to_exitcode(status) % 256)
