"""Runs real loaders. Each is imported once, in a process that forks for every tree."""

import atexit
import functools
import hashlib
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support import tools

PROGRAMS = Path(__file__).parent / "programs"
OFFLINE = {
    **dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "HF_HUB_DISABLE_PROGRESS_BARS"), "1"
    ),
    **dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ORT_DISABLE_TELEMETRY"), "1"
    ),
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TOKENIZERS_PARALLELISM": "false",
}


class Outcome(NamedTuple):
    # The model's prediction as text, or None if it failed to load or to predict.
    answer: str | None
    error: str = ""


@dataclass(frozen=True)
class Forking:
    """Calls `function(directory, *arguments)` of a file in programs/, which imports the libraries."""

    # Gives the virtual environment to run it in.
    environment: Callable[[], Path]
    program: str
    function: str = "load"
    arguments: tuple[str | Callable[[], Path], ...] = ()

    def __call__(self, directory: Path) -> Outcome:
        worker = _worker(self.environment(), self.program)
        arguments = [str(value() if callable(value) else value) for value in self.arguments]
        print(json.dumps([self.function, str(directory), *arguments]), file=worker.stdin, flush=True)
        assert worker.stdout
        reply = worker.stdout.readline()
        assert reply, f"{self.program} exited with {worker.wait()}"
        return Outcome(*json.loads(reply))


@functools.cache
def _worker(environment: Path, program: str) -> subprocess.Popen[str]:
    worker = subprocess.Popen(
        [environment / "bin/python", "-P", PROGRAMS / "worker.py", PROGRAMS / program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **OFFLINE},
        text=True,
    )
    # It ends when its input does.
    atexit.register(worker.communicate)
    return worker


def made(environment: Callable[[], Path], program: str, *arguments: object) -> Path:
    """The directory that a file in programs/ filled when run in it. Editing the file makes it anew."""
    prefix, source = environment(), PROGRAMS / program
    pins = [source.stem, prefix.name, hashlib.sha256(source.read_bytes()).hexdigest(), *map(str, arguments)]
    python = prefix / "bin/python"
    return tools.cached(
        pins, lambda directory: tools.call(python, "-P", source, *arguments, env=OFFLINE, cwd=directory)
    )
