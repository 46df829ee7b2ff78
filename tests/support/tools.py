"""Programs that tests need, installed on first use into `.tools/`, and a way to run them as servers.

    minio = conda("minio-server==2025.01.20.14.49.07") / "bin/minio"
    python = python_env("kfserving==0.6.1", python="3.7") / "bin/python"
    azurite = npm("azurite@3.35.0") / "azurite-blob"    # run it with PATH=node_path()

    port = free_port()
    with Server([program, "--port", port], port=port, log=tmp_path / "log") as server: ...

Pin every version. What a pinned package depends on is resolved as of `RELEASED_BEFORE`, so a fresh machine
installs the same packages as an old one. An installation is named after its pins and that date, so changing
either installs anew. It is made once, whichever process asks first; the others wait. Nothing needs root, and
a failure is an error.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import http.client
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Self

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("TEST_TOOLS_DIR") or ROOT / ".tools")
# Later releases are invisible to uv, npm and conda. Move it forward to use a newer package.
RELEASED_BEFORE = "2026-12-31T00:00:00Z"

_THIS_PYTHON = "{}.{}".format(*sys.version_info)
# Servers and peers run on the Python of their own images, whichever one runs the tests.
_TOOLS_PYTHON = "3.11"
# Below the range from which the kernel gives ports to outgoing connections, which would race with us.
_PORTS = range(12_000, 30_000)
_claims: list[socket.socket] = []


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    TOOLS.mkdir(parents=True, exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(pins: Sequence[str], build: Callable[[Path], object]) -> Path:
    """The folder that `build` filled for these pins, now or in an earlier run."""
    label = re.sub(r"[^\w.]+", "-", pins[0]).strip("-")[:40]
    folder = TOOLS / f"{label}-{hashlib.sha256(repr([*pins, RELEASED_BEFORE]).encode()).hexdigest()[:8]}"
    complete = folder / ".complete"
    if not complete.exists():
        with locked(folder.name):
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                complete.touch()
    return folder


def call(*command: object, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Run to the end and return the standard output. `env` adds to this process's variables."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env={**os.environ, **(env or {})}, cwd=cwd, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} exited {done.returncode}:\n{done.stdout}\n{done.stderr}")
    return done.stdout


def conda(*specs: str) -> Path:
    """A prefix that holds these conda-forge packages; their programs are in `bin/`."""
    # In a child, as rattler's threads would otherwise outlive the call in a process that forks.
    return cached(specs, lambda prefix: call(sys.executable, "-P", __file__, prefix, *specs))


async def _install_from_conda_forge(prefix: str, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        specs,
        virtual_packages=rattler.VirtualPackage.detect(),
        exclude_newer=datetime.fromisoformat(RELEASED_BEFORE),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def uv(*arguments: object, cwd: Path | None = None) -> str:
    env = {"UV_PYTHON_DOWNLOADS": "never", "UV_EXCLUDE_NEWER": RELEASED_BEFORE}
    return call(sys.executable, "-m", "uv", *arguments, env=env, cwd=cwd)


def interpreter(version: str = _THIS_PYTHON) -> Path:
    """A Python such as "3.7": this machine's if it has one, else conda-forge's."""
    if version == _THIS_PYTHON:
        return Path(sys.executable)
    try:
        return Path(uv("python", "find", "--no-project", "--system", version).strip())
    except RuntimeError:
        return conda(f"python={version}") / "bin/python"


def python_env(*requirements: str, python: str = _TOOLS_PYTHON, options: Sequence[str] = ()) -> Path:
    """A virtual environment of its own, with compiled bytecode. `options` go to `uv pip install`."""

    def build(folder: Path) -> None:
        uv("venv", "--no-project", "--allow-existing", "--python", interpreter(python), folder)
        uv("pip", "install", "--python", folder / "bin/python", "--compile-bytecode", *options, *requirements)

    return cached([*requirements, python, *options], build)


def node_path() -> str:
    """A value for PATH on which `node` and `npm` are found."""
    path = os.environ.get("PATH", os.defpath)
    if shutil.which("node") and shutil.which("npm"):
        return path
    return f"{conda('nodejs=22') / 'bin'}{os.pathsep}{path}"


def git_program() -> str:
    return shutil.which("git") or str(conda("git=2") / "bin/git")


def npm(*packages: str) -> Path:
    """The folder that holds these npm packages' programs."""

    def build(folder: Path) -> None:
        options = ("--no-audit", "--no-fund", "--ignore-scripts", f"--before={RELEASED_BEFORE}")
        call("npm", "install", "--prefix", folder, *options, *packages, env={"PATH": node_path()})

    return cached(packages, build) / "node_modules/.bin"


def free_port() -> int:
    """A loopback TCP port that nothing listens on, and that no other test process will be given."""
    for port in random.SystemRandom().sample(_PORTS, 200):
        # The UDP port of the same number is the claim, and lasts as long as this process.
        claim = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise RuntimeError("no free port")


def wait_until(condition: Callable[[], object], what: str, timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.0f} s for {what}")
        time.sleep(0.02)


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def answers(port: int, path: str) -> bool:
    """Whether a plain HTTP GET gets 200."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


class Server:
    """A process in a group of its own, started at once and waited for.

    It is up when `ready()` is true, else when the HTTP path `health` answers, else when `port` listens.
    `env` adds to this process's variables. If it does not come up, the error holds its log.
    """

    def __init__(
        self,
        command: Sequence[object],
        *,
        port: int,
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        health: str | None = None,
        ready: Callable[[], object] | None = None,
        timeout: float = 180,
    ) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        with open(log, "ab") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env={
                    **os.environ,
                    "AWS_EC2_METADATA_DISABLED": "true",
                    "NO_GCE_CHECK": "true",
                    **(env or {}),
                },
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        is_up = ready or (lambda: answers(port, health) if health else listening(port))
        try:
            wait_until(lambda: self.process.poll() is not None or is_up(), "a server", timeout)
            if self.process.poll() is not None:
                raise ChildProcessError(f"it exited with {self.process.returncode}")
        except BaseException as error:
            self.stop()
            error.add_note(f"{command[0]} did not come up:\n{self.output()[-4000:]}")
            raise

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def stop(self, grace: float = 0) -> None:
        """End it and its children, after `grace` seconds in which to obey SIGTERM."""
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if grace:
                os.killpg(self.process.pid, signal.SIGTERM)
                self.process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


if __name__ == "__main__":
    asyncio.run(_install_from_conda_forge(sys.argv[1], sys.argv[2:]))
    # rattler's threads can crash the interpreter while it finalises.
    os._exit(0)
