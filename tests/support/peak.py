"""The command's peak resident memory."""

import sys

from tests.support.command import COMMAND, Variables, run

# A small parent in between, as a child's peak starts from its parent's size.
_MEASURE = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(code)
"""


def peak_memory(*arguments: object, env: Variables) -> int:
    """In bytes, of a run that must succeed."""
    result = run(*arguments, env=env, command=(sys.executable, "-c", _MEASURE, *COMMAND)).ok()
    return int(result.stdout.split()[-1])
