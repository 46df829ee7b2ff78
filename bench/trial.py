"""One measured run of one command."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.shapes import MIB, Shape
from bench.stores import PROGRAMS, Store
from tests.support.command import clean_environment

Sample = dict[str, float]


@dataclass(frozen=True)
class Machine:
    """Which cores the server and the tool run on."""

    server_core: int
    tool_core: int
    # With only two cores in all, the second is the server's.
    second_core: int
    # A cgroup in which this user may make others with a memory limit.
    cgroup: Path | None

    @classmethod
    def here(cls, cgroup: Path | None) -> "Machine":
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            print("The server and the tool share the only core, which spoils the figures.", file=sys.stderr)
        return cls(cores[0], cores[-1], cores[-2:][0], cgroup)


@dataclass(frozen=True)
class Trial:
    """One shape in one store, reached over one link."""

    shape: Shape
    store: Store
    link: str
    machine: Machine
    scratch: Path

    @property
    def dest(self) -> Path:
        return self.scratch / "models"

    @property
    def uri(self) -> str:
        return self.store.uri(self.shape, self.link)

    def empty(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)

    def _environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        defaults = {"PYTHONPATH": None, "STORAGE_RETRY_SECONDS": None, "HOME": self.scratch}
        return clean_environment(defaults | self.store.env(self.link) | dict(extra or {}))

    def measure(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        *,
        two_cores: bool = False,
        cgroup: Path | None = None,
    ) -> Sample:
        """Run to the end, and check every byte of the output."""
        cores = f"{self.machine.tool_core}" + (f",{self.machine.second_core}" if two_cores else "")
        words = [sys.executable, "-IS", PROGRAMS / "launch.py", cores, cgroup or "", self.dest, *command]
        log = self.scratch / "output.log"
        # So that no run pays for the pages that the last one left dirty.
        os.sync()
        before = self.store.counters()
        with log.open("wb") as output:
            done = subprocess.run(
                [str(word) for word in words],
                env=self._environment(env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=output,
                check=False,
            )
        spent = {name: round(total - before[name], 3) for name, total in self.store.counters().items()}
        if done.returncode:
            raise RuntimeError(f"exit {done.returncode}: {log.read_text(errors='replace')[-1000:]}")
        self.shape.check(self.dest)
        return json.loads(done.stdout) | spent

    def kill_at(self, share: float, command: Sequence[object]) -> None:
        """SIGKILL once the shaped link has delivered this share of the model."""
        enough = self.store.delivered() + share * self.shape.total
        words = [str(word) for word in ("taskset", "--cpu-list", self.machine.tool_core, *command)]
        with subprocess.Popen(words, env=self._environment(), stderr=subprocess.DEVNULL) as process:
            while self.store.delivered() < enough and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        if process.returncode >= 0:
            raise RuntimeError(f"it exited {process.returncode} before it could be killed")

    @contextlib.contextmanager
    def memory_limit(self, mebibytes: int) -> Iterator[Path]:
        """A cgroup of either version, with no swap. The limit counts the page cache, as a pod's does."""
        if self.machine.cgroup is None:
            raise RuntimeError("it needs --cgroup")
        group = self.machine.cgroup / f"storage-initializer-bench-{os.getpid()}"
        group.mkdir()
        try:
            limits = [
                file for name in ("memory.max", "memory.limit_in_bytes") if (file := group / name).exists()
            ]
            if not limits:
                raise RuntimeError(f"{self.machine.cgroup} does not give its children a memory controller")
            limits[0].write_text(str(mebibytes * MIB))
            for name in ("memory.swap.max", "memory.swappiness"):
                if (group / name).exists():
                    (group / name).write_text("0")
            yield group
        finally:
            group.rmdir()
