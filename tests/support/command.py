"""Runs the real command in a child process that sees none of this machine's settings.

    result = run("s3://bucket/model", dest, env=bucket.env()).ok()
    assert tree(dest) == {"model.bin": b"..."}
    assert manifest(dest)["files"][0]["size"] == 3
    run("s3://bucket/typo", dest, env=bucket.env()).fails(Exit.NOT_FOUND, "typo")

    with start(uri, dest, env=env) as running:
        running.send(signal.SIGKILL)
        result = running.wait()

Every run asserts that the output holds no traceback. A variable set to None is removed. Retries give up
after STORAGE_RETRY_SECONDS=20 unless `env` says otherwise; add `IMPATIENT` where they should run out.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

from tests.support.tools import ROOT, wait_until

COMMAND = (sys.executable, "-m", "initializer")
MANIFEST = ".model-manifest"
IMPATIENT = {"STORAGE_RETRY_SECONDS": "1"}
# The interpreter or the C library reads these variables only when a process starts.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "OPENSSL_", "MALLOC_")

Variables = Mapping[str, object]


class Exit(IntEnum):
    """The documented exit codes, restated so that a change to one fails a test."""

    BAD_CONFIG = 2
    NOT_FOUND = 3
    DENIED = 4
    UNAVAILABLE = 5
    CORRUPT = 6
    SOURCE_CHANGED = 7
    UNSAFE_CONTENT = 8
    BAD_DESTINATION = 9
    NO_SPACE = 10
    BAD_LAYOUT = 11
    MISMATCH = 12


def clean_environment(extra: Variables | None = None) -> dict[str, str]:
    variables = {
        "PATH": os.environ.get("PATH", os.defpath),
        "HOME": "/nonexistent",
        "LANG": "C.UTF-8",
        "PYTHONPATH": ROOT,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "STORAGE_RETRY_SECONDS": 20,
        # Tests may themselves run in a pod, whose own termination log is not theirs to write.
        "STORAGE_TERMINATION_LOG": "/nonexistent/termination-log",
        **(extra or {}),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def public_trust() -> dict[str, str]:
    """This machine's CA and proxy variables, for the few tests that fetch from huggingface.co."""
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
    return {name: os.environ[name] for name in names if name in os.environ}


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def json(self) -> Any:
        return json.loads(self.stdout)

    def ok(self, *phrases: str) -> Self:
        """Assert success, and that the output holds each phrase."""
        assert self.code == 0, f"exit {self.code}:\n{self.output}"
        return self.says(*phrases)

    def fails(self, code: int | None = None, *phrases: str) -> Self:
        """Assert this exit code (None: any documented one), and that the output holds each phrase."""
        expected = list(Exit) if code is None else [code]
        assert self.code in expected, f"exit {self.code}, not {code or 'a failure'!r}:\n{self.output}"
        return self.says(*phrases)

    def left_unpublished(self, dest: Path) -> Self:
        """Assert that a server would find no model and no manifest in `dest`."""
        assert list(published(dest)) == []
        assert not (dest / MANIFEST).exists()
        return self

    def says(self, *phrases: str) -> Self:
        for phrase in phrases:
            assert phrase in self.output, f"{phrase!r} is not in:\n{self.output}"
        return self


class Running:
    """A child whose output can be read while it runs. Leaving the `with` block kills it."""

    def __init__(self, command: Sequence[object], env: Variables | None, **popen: Any) -> None:
        self._files = contextlib.ExitStack()
        self._streams = [self._files.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        defaults = {"stdin": subprocess.DEVNULL, "stdout": self._streams[0], "stderr": self._streams[1]}
        self.process = subprocess.Popen(
            [str(word) for word in command], env=clean_environment(env), **(defaults | {"cwd": "/"} | popen)
        )

    def _texts(self) -> list[str]:
        descriptors = [stream.fileno() for stream in self._streams]
        return [os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace") for fd in descriptors]

    @property
    def output(self) -> str:
        return "".join(self._texts())

    @property
    def finished(self) -> bool:
        return self.process.poll() is not None

    def send(self, number: signal.Signals) -> None:
        self.process.send_signal(number)

    def wait_until_idle(self) -> None:
        """Until every thread has slept through several looks, so that what it has received is dealt with."""
        states: list[bool] = []

        def is_idle() -> bool:
            threads = Path(f"/proc/{self.process.pid}/task").glob("*/stat")
            with contextlib.suppress(OSError):
                states.append(all(thread.read_text().rpartition(") ")[2][0] == "S" for thread in threads))
            return self.finished or states[-8:] == [True] * 8

        wait_until(is_idle, "the command to be idle")

    def wait(self, timeout: float = 240) -> Result:
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None
        result = Result(code, *self._texts())
        assert "Traceback (most recent call last)" not in result.output, result.output
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._files.close()


def start(
    *arguments: object, env: Variables | None = None, command: Sequence[object] = COMMAND, **popen: Any
) -> Running:
    """`popen` goes to subprocess.Popen: cwd, user, umask and so on."""
    return Running([*command, *arguments], env, **popen)


def run(*arguments: object, env: Variables | None = None, timeout: float = 240, **options: Any) -> Result:
    """Run the command to its end.

    Imports are most of a short run's time, so it is forked from a process that has made them, unless the
    test sets up the process or the interpreter. TEST_FRESH_STARTS=1 starts every run afresh.
    """
    needs_fresh_start = options or any(name.startswith(_READ_AT_START) for name in env or ())
    if not (needs_fresh_start or os.environ.get("TEST_FRESH_STARTS")):
        from tests.support.warm import forked

        return forked(*arguments, env=env, timeout=timeout, has_own_stdout=True)
    with start(*arguments, env=env, **options) as running:
        return running.wait(timeout)


def tree(folder: Path) -> dict[str, bytes]:
    """Every file below `folder` but the manifest, through links. After a failure, see `published`."""
    return {path: file.read_bytes() for path, file in _files(folder).items()}


def published(folder: Path) -> dict[str, bytes]:
    """As `tree`, without the work that a failed or killed run keeps for the next one."""
    files = _files(folder)
    return {path: files[path].read_bytes() for path in files if not path.startswith(".initializer-")}


def _files(folder: Path) -> dict[str, Path]:
    files = (Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    return {str(file.relative_to(folder)): file for file in files if file != folder / MANIFEST}


def manifest(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MANIFEST).read_bytes())


def manifest_files(folder: Path) -> dict[str, dict[str, Any]]:
    return {file["path"]: file for file in manifest(folder)["files"]}


def write_tree(folder: Path, files: Mapping[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder
