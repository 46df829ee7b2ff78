"""`python die_at.py N ARGUMENTS...` is the command, killed just before its Nth change to DEST."""

import itertools
import os
import runpy
import signal
import sys

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.link", "os.truncate")
_fatal = int(sys.argv.pop(1))
_numbers = itertools.count(1)


def _audit(event: str, arguments: tuple) -> None:
    changes = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if changes and next(_numbers) == _fatal:
        os.write(2, f"killed before {event} {arguments[:2]}\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)


sys.dont_write_bytecode = True
sys.addaudithook(_audit)
runpy.run_module("initializer", run_name="__main__")
