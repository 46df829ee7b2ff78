"""Commands that run with volumes or a UID of their own."""

import os
import shlex
from pathlib import Path

import pytest

from tests.support.command import COMMAND, run

SHELL_COMMAND = shlex.join(COMMAND)


def in_namespace(script: str) -> list[str]:
    """A shell script in a mount namespace of its own."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if run("true", command=unshare).code:
        pytest.skip("this kernel does not let this user make a mount namespace")
    return [*unshare, "sh", "-c", script, "sh"]


def with_mounts(script: str, then: str = ":") -> list[str]:
    """The command between two shell scripts."""
    return [*in_namespace(f'{script} || exit 99; "$@"; code=$?; {then}; exit $code'), *COMMAND]


def small_volume(dest: Path, then: str = ":", size: str = "2m") -> list[str]:
    return with_mounts(f"mount -t tmpfs -o size={size} volume {dest}", then)


def unprivileged() -> list[str]:
    """As root, another UID. It may read everything, as this Python may be in root's home."""
    if os.geteuid():
        return list(COMMAND)
    identity = ["--reuid=54321", "--regid=54321", "--clear-groups"]
    return ["setpriv", *identity, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", *COMMAND]
