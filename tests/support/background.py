"""Runs the command in a warm fork, as `warm.forked` does, but without waiting for it.

with Background(source, dest, before=[partial(os.umask, 0o077)]) as running:
    running.wait_for("waiting for")
    running.send(signal.SIGSTOP)
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Self

from tests.support import warm
from tests.support.command import Result, Variables, clean_environment
from tests.support.tools import wait_until


class Background:
    def __init__(
        self,
        *arguments: object,
        env: Variables | None = None,
        live: bool = False,
        before: Sequence[Callable[[], object]] = (),
    ) -> None:
        """`before` is called in the fork, so each must be a module's function or a partial of one."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        os.chmod(self._log.name, 0o666)  # The fork may become another user.
        words = [str(word) for word in arguments]
        self._child = warm._processes.Process(
            target=_child, args=(before, words, clean_environment(env), self._log.name, live)
        )
        self._child.start()

    @property
    def output(self) -> str:
        return os.pread(self._log.fileno(), 2**20, 0).decode(errors="replace")

    @property
    def finished(self) -> bool:
        return not self._child.is_alive()

    def wait_for(self, phrase: str) -> None:
        wait_until(lambda: self.finished or phrase in self.output, repr(phrase))
        assert phrase in self.output, self.output

    def send(self, number: int) -> None:
        os.kill(self._child.pid, number)

    def wait(self) -> Result:
        self._child.join(240)
        assert self.finished, f"still running:\n{self.output}"
        assert "Traceback (most recent call last)" not in self.output, self.output
        return Result(self._child.exitcode, "", self.output)

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _child(
    before: Sequence[Callable[[], object]], words: list[str], env: dict[str, str], log: str, live: bool
) -> None:
    for function in before:
        function()
    warm._child(words, env, (log, log), kill_at=0, fail_at=0, live=live, rounds=0)


def expire_after(seconds: float) -> None:
    """For `before`: shorten the time after which a silent holder loses its lease."""
    from initializer.fs import mutex

    mutex.EXPIRY_SECONDS = seconds


def become(uid: int) -> None:
    """For `before`, as root."""
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
