"""Runs the command in a fork of a process that has imported it, which takes a tenth of a fresh start.

forked("s3://bucket/model", dest, env=bucket.env()).ok()
forked(source, dest, kill_at=7)     # SIGKILL just before its seventh change to any volume
forked(source, dest, fail_at=7)     # ENOSPC from that change
forked(source, dest, live=True)     # one update of `watch`
forked("watch", source, dest, "--interval=0.001", rounds=3)
"""

import errno
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Sequence

from tests.support.command import Result, Variables, clean_environment

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.link", "os.truncate")
FAULT_MARK = "fault injected before"

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__, "tests.support.warm_imports"])
# Starting a process also reaps those that have ended, and an exit code can be read only once.
_reaping = threading.Lock()


def forked(
    *arguments: object,
    env: Variables | None = None,
    kill_at: int = 0,
    fail_at: int = 0,
    live: bool = False,
    rounds: int = 0,
    timeout: float = 120,
    has_own_stdout: bool = False,
) -> Result:
    """Without `has_own_stdout`, all output is in the result's `stderr`."""
    with (
        tempfile.NamedTemporaryFile("r", errors="replace", newline="") as stdout,
        tempfile.NamedTemporaryFile("r", errors="replace", newline="") as stderr,
    ):
        words = [str(word) for word in arguments]
        streams = ((stdout if has_own_stdout else stderr).name, stderr.name)
        child = _processes.Process(
            target=_child, args=(words, clean_environment(env), streams, kill_at, fail_at, live, rounds)
        )
        with _reaping:
            child.start()
        hung = not multiprocessing.connection.wait([child.sentinel], timeout)
        with _reaping:
            if hung:
                child.kill()
            child.join()
            result = Result(child.exitcode, stdout.read(), stderr.read())
    assert not hung, f"still running after {timeout} s:\n{result.output}"
    assert "Traceback (most recent call last)" not in result.output, result.output
    return result


def _child(
    words: Sequence[str],
    env: dict[str, str],
    streams: tuple[str, str],
    kill_at: int,
    fail_at: int,
    live: bool,
    rounds: int,
) -> None:
    from initializer import cli
    from initializer.commands import download

    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    os.chdir("/")
    tempfile.tempdir = None
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = words
    sys.dont_write_bytecode = True
    if live:
        open_run = download.open_run
        download.open_run = lambda job: open_run(job, "live")
    if rounds:
        _stop_watching_after(rounds)
    numbers = itertools.count(1)

    def audit(event: str, details: tuple) -> None:
        writes = event == "open" and isinstance(details[0], str) and details[2] & (os.O_WRONLY | os.O_RDWR)
        exchanges = event == "ctypes.dlsym" and details[1] == "renameat2"
        if (event in _CHANGES or writes or exchanges) and next(numbers) in (kill_at, fail_at):
            os.write(2, f"{FAULT_MARK} {event} {details[:2]}\n".encode())
            if kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if kill_at or fail_at:
        sys.addaudithook(audit)
    cli.run()


def _stop_watching_after(rounds: int) -> None:
    from initializer.commands.watch.loop import Watcher

    take_round, taken = Watcher.round, itertools.count(1)

    def counted(watcher: Watcher) -> None:
        take_round(watcher)
        if next(taken) == rounds:
            signal.raise_signal(signal.SIGTERM)

    Watcher.round = counted
