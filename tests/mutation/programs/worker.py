"""Imports a loader, then answers each line of [function, directory, arguments...] from a forked child.

A loader's `warm`, if it has one, gets the same arguments before the fork.
"""

import json
import os
import runpy
import signal
import sys
import tempfile

SECONDS = 300
# joblib, for one, spins for ever on some damaged files.
CPU_SECONDS = 5


def attempt(function, arguments):
    try:
        return [json.dumps(function(*arguments)), ""]
    except BaseException as error:
        return [None, f"{type(error).__name__}: {error}"[:400]]


def in_child(function, arguments):
    """A loader may crash, hang, print or leave files, and the next tree must not notice."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (child := os.fork()):
            signal.alarm(SECONDS)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            os.chdir(scratch)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(1, 2)
            outcome = attempt(function, arguments)
            with open(f"{scratch}/outcome", "w") as file:
                json.dump(outcome, file)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            return json.dumps([None, f"the process ended with status {status}"])
        with open(f"{scratch}/outcome") as file:
            return file.read()


replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
with tempfile.TemporaryDirectory() as home:
    os.environ["HF_HOME"] = home
    os.chdir(home)
    loader = runpy.run_path(sys.argv[1])
    # Bytecode beside a model's own code would count as one of its files.
    sys.dont_write_bytecode = True
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if "warm" in loader:
            loader["warm"](*arguments)
        print(in_child(loader[name], arguments), file=replies, flush=True)
os._exit(0)
