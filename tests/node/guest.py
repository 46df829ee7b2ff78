"""A QEMU guest with a kernel of its own and no network, under software emulation.

    guest.sh("mount -t tmpfs tmpfs /mnt; df /mnt").ok("tmpfs")
    uri = guest.upload({"a.bin": b"..."})                      # to the guest's MinIO
    guest.run(uri, "/data/m", env=store.ENV).ok()              # the checkout's command, freshly started
    guest.forked(uri, "/data/m", env=store.ENV).ok()           # the same, several times sooner
    assert guest.tree("/data/m") == {"a.bin": b"..."}

All of it runs as root, and may be called from several threads. `/data` is an empty ext4 disk that survives
a power cut, and `/slow` is one that writes 20 MB/s. What is written elsewhere is lost when the guest stops.
"""

import contextlib
import itertools
import pickle
import secrets
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from tests.node import disks, store
from tests.node.inside import agent
from tests.support import command, warm
from tests.support.command import Result, Variables
from tests.support.minio import ADMIN

TIMEOUT = 900
_SLOW_BYTES_PER_SECOND = 20 * 10**6
_KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off apparmor=0 audit=0 tsc=reliable nowatchdog"
    " init=/guest-init"
)
_MINIO = f"""
MINIO_ROOT_USER={ADMIN.access_key} MINIO_ROOT_PASSWORD={ADMIN.secret_key} MINIO_UPDATE=off MINIO_BROWSER=off \
    MINIO_API_REQUESTS_MAX=2000 minio server /store/data --address :9000 > /var/log/minio.log 2>&1 &
until curl -sf {store.ENDPOINT}/minio/health/cluster; do kill -0 $! || {{ cat /var/log/minio.log; exit 1; }}; sleep 1; done
"""  # noqa: E501


class Guest:
    """Boots at once. `directory` takes its own disks and `console.log`. `drives` follow as /dev/vdf on."""

    def __init__(self, directory: Path, checkout: Path, *drives: str) -> None:
        self._system = disks.system()
        self._console = directory / "console.log"
        self._own_disks = [disks.make_disk(directory / name, "4G") for name in ("data.img", "slow.img")]
        self._drives = [
            f"file={self._system}/root.img,snapshot=on",
            f"file={checkout},readonly=on",
            f"file={store.disk()},snapshot=on",
            f"file={directory}/data.img,cache=unsafe",
            f"file={directory}/slow.img,cache=unsafe,throttling.bps-write={_SLOW_BYTES_PER_SECOND}",
            *drives,
        ]
        self._sending = threading.Lock()
        self._boot()

    def _boot(self) -> None:
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future] = {0: (booted := Future())}
        self._done: set[str] = set()
        self._port, theirs = socket.socketpair()
        words = [
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi,tb-size=512", "-cpu", "qemu64"),
            *("-smp", "2", "-m", "4096", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", f"{self._system}/vmlinuz", "-initrd", f"{self._system}/initrd"),
            *("-append", _KERNEL_OPTIONS, "-serial", "stdio", "-device", "virtio-rng-pci"),
            *("-chardev", f"socket,id=agent,fd={theirs.fileno()}"),
            *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
            *(word for drive in self._drives for word in ("-drive", f"{drive},if=virtio,format=raw")),
        ]
        with theirs, open(self._console, "ab") as log:
            self._qemu = subprocess.Popen(
                # QEMU must not outlive a test run that is killed.
                ["setpriv", "--pdeathsig", "KILL", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._receiver.start()
        try:
            booted.result(TIMEOUT)
        except BaseException:
            self._kill()
            raise

    def _receive(self) -> None:
        with (
            contextlib.suppress(EOFError, OSError, pickle.UnpicklingError),
            self._port.makefile("rb") as port,
        ):
            while True:
                number, result, error = pickle.load(port)
                future = self._waiting.pop(number)
                future.set_exception(AssertionError(error)) if error else future.set_result(result)
        console = self._console.read_text(errors="replace")[-4000:]
        for future in list(self._waiting.values()):
            future.set_exception(AssertionError(f"the guest stopped:\n{console}"))

    def call(self, function: Callable[..., Any], *arguments: object, **options: object) -> Any:
        """Call a function of the standard library, `tests.support` or `tests.node.inside` in the guest."""
        with self._sending:
            future = self._waiting[number := next(self._numbers)] = Future()
            self._port.sendall(pickle.dumps((number, pickle.dumps((function, arguments, options), 5)), 5))
        return future.result(TIMEOUT + 60)

    def sh(self, script: str, env: Variables | None = None, timeout: float = TIMEOUT) -> Result:
        """Run a bash script that stops at its first failure. What it starts with `&` goes on running."""
        bash = ("bash", "-eu", "-o", "pipefail", "-c")
        return self.call(command.run, script, command=bash, env=env, timeout=timeout)

    def once(self, script: str) -> None:
        """Run a script that must succeed, unless it has run since the last boot. For starting servers."""
        if script not in self._done:
            self.sh(script).ok()
            self._done.add(script)

    def run(self, *arguments: object, env: Variables | None = None, **popen: object) -> Result:
        words = [str(word) for word in arguments]
        return self.call(
            command.run, *words, command=["storage-initializer"], env=env, timeout=TIMEOUT, **popen
        )

    def forked(self, *arguments: object, **options: object) -> Result:
        """`tests.support.warm.forked`, in the guest."""
        return self.call(warm.forked, *(str(word) for word in arguments), **options)

    def write_tree(self, directory: str, files: Mapping[str, bytes]) -> str:
        self.call(agent.on_path, command.write_tree, directory, files)
        return directory

    def tree(self, directory: str) -> dict[str, bytes]:
        return self.call(agent.on_path, command.tree, directory)

    def published(self, directory: str) -> dict[str, bytes]:
        return self.call(agent.on_path, command.published, directory)

    def manifest(self, directory: str) -> dict[str, Any]:
        return self.call(agent.on_path, command.manifest, directory)

    def start_minio(self) -> None:
        self.once(_MINIO)

    def upload(self, files: Mapping[str, bytes], uri: str | None = None) -> str:
        """Put small files in the guest's MinIO, under `uri` or a new prefix. Return the URI."""
        self.start_minio()
        uri = uri or f"s3://{store.BUCKET}/model-{secrets.token_hex(4)}"
        url = uri.replace("s3:/", store.ENDPOINT)
        self.call(agent.upload, url, files, ":".join(ADMIN), f"/tmp/upload-{secrets.token_hex(4)}")
        return uri

    def cut_power(self) -> None:
        """Lose all that the guest's kernel has not written to a disk, and boot again."""
        self._kill()
        self._boot()

    def _kill(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        self._receiver.join()
        self._port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        for disk in self._own_disks:
            disk.unlink()
