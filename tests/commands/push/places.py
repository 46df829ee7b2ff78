"""A new name to push to, in each kind of target. The proofs in test_proofs.py use only `Place`."""

import contextlib
import json
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import initializer
from initializer.commands.push import Pushed, push
from initializer.core.environment import Environment
from initializer.core.settings import Settings
from initializer.fs.mutex import Lease
from tests.support import azurite, certificates, gcs, minio, registry
from tests.support.command import Result, Running, clean_environment, run, start, tree, write_tree
from tests.support.proxy import Call, FaultProxy, Lose
from tests.support.tools import wait_until
from tests.support.wire import Request

POINTER = ".model-release"

# Kills the command just before its Nth change to a file system below the directory.
_KILL_AT_CHANGE = """
import itertools, os, runpy, sys
directory, step = sys.argv.pop(1), int(sys.argv.pop(1))
changes = itertools.count()
def hook(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event in ("os.mkdir", "os.link", "os.rename", "os.remove"):
        if str(arguments[0]).startswith(directory) and next(changes) == step:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
runpy.run_module("initializer", run_name="__main__")
"""


def is_write(request: Request) -> bool:
    return request.method not in ("GET", "HEAD")


class Place(ABC):
    """`uri` is the name, and `env` reaches it."""

    env: Mapping[str, str]

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Move on to another name, which has nothing yet."""
        self.name = f"team/churn-{secrets.token_hex(4)}"

    @property
    @abstractmethod
    def uri(self) -> str: ...

    @abstractmethod
    def push_and_kill(self, source: object, step: int) -> bool:
        """Kill a push at its `step`. Return False if it had fewer steps, and so succeeded."""

    @abstractmethod
    def race(self, *sources: object) -> list[Result]:
        """Push each source, and let none move the name until all are about to."""

    def start_push(self, source: object, *options: object, **env: object) -> Running:
        return start("push", source, self.uri, "--json", *options, env={**self.env, **env})

    def push(self, source: object, *options: object, **env: object) -> Result:
        with self.start_push(source, *options, **env) as running:
            return running.wait()

    def push_here(self, source: object, **options: object) -> Pushed:
        """Push in this process, which is quicker where no output is looked at."""
        return push(str(source), self.uri, Settings(**options), Environment(clean_environment(self.env)))

    def releases(self) -> list[dict[str, object]]:
        return run("releases", self.uri, "--json", env=self.env).ok().json()

    def fetch(self, dest: Path, **options: object) -> dict[str, bytes]:
        """Download the name as a pod does, in this process."""
        initializer.download(self.uri, dest, Settings(**options), clean_environment(self.env))
        return tree(dest)


class Prefix(Place):
    """A place whose objects a test can see and change, by their paths below the name."""

    @abstractmethod
    def objects(self) -> dict[str, bytes]: ...

    @abstractmethod
    def put(self, files: Mapping[str, bytes]) -> None: ...

    @abstractmethod
    def delete(self, path: str) -> None: ...


class Remote(Place):
    """A place behind `proxy`. A step is the moment when a request has been served, and not yet answered."""

    proxy: FaultProxy

    def moves_the_name(self, request: Request) -> bool:
        return is_write(request) and request.path.endswith(POINTER)

    def bytes_received(self) -> int:
        return sum(len(request.body) for request in self.proxy.seen())

    def push_and_kill(self, source: object, step: int) -> bool:
        pushes: list[Running] = []

        def kill() -> None:
            wait_until(lambda: pushes, "the push to start")
            pushes[0].process.kill()

        rule = self.proxy.add(Lose(kill), skip=step)
        with self.start_push(source) as running:
            pushes.append(running)
            result = running.wait()
        self.proxy.remove(rule)
        assert result.code == (-9 if rule.hits else 0), result.output
        return bool(rule.hits)

    def race(self, *sources: object) -> list[Result]:
        all_there = threading.Barrier(len(sources), timeout=120)
        rule = self.proxy.add(Call(lambda _: all_there.wait()), self.moves_the_name, times=len(sources))
        with contextlib.ExitStack() as stack:
            pushes = [stack.enter_context(self.start_push(source)) for source in sources]
            results = [running.wait() for running in pushes]
        self.proxy.remove(rule)
        return results


class S3(Remote, Prefix):
    def __init__(self, bucket: minio.Bucket, proxy: FaultProxy) -> None:
        super().__init__()
        self.bucket, self.proxy, self.env = bucket, proxy, bucket.env(proxy.url)

    @property
    def uri(self) -> str:
        return self.bucket.uri(self.name)

    def objects(self) -> dict[str, bytes]:
        client, bucket = self.bucket.minio.client, self.bucket.name
        listed = client.list_objects_v2(Bucket=bucket, Prefix=f"{self.name}/").get("Contents", ())
        return {
            key.removeprefix(f"{self.name}/"): client.get_object(Bucket=bucket, Key=key)["Body"].read()
            for key in (item["Key"] for item in listed)
        }

    def put(self, files: Mapping[str, bytes]) -> None:
        self.bucket.put(files, self.name)

    def delete(self, path: str) -> None:
        self.bucket.delete(f"{self.name}/{path}")


class Gcs(Remote, Prefix):
    def __init__(self, bucket: gcs.Bucket, proxy: FaultProxy) -> None:
        super().__init__()
        self.bucket, self.proxy, self.env = bucket, proxy, bucket.env(proxy.url)

    @property
    def uri(self) -> str:
        return self.bucket.uri(self.name)

    def moves_the_name(self, request: Request) -> bool:
        return is_write(request) and f'{POINTER}"'.encode() in request.body[:1000]

    def objects(self) -> dict[str, bytes]:
        ask, base = self.bucket.emulator.ask, f"/storage/v1/b/{self.bucket.name}/o"
        listed = json.loads(ask("GET", f"{base}?prefix={self.name}/").body)["items"]
        return {
            key.removeprefix(f"{self.name}/"): ask("GET", f"{base}/{quote(key, safe='')}?alt=media").body
            for key in (item["name"] for item in listed)
        }

    def put(self, files: Mapping[str, bytes]) -> None:
        self.bucket.put(files, self.name)

    def delete(self, path: str) -> None:
        self.bucket.delete(f"{self.name}/{path}")


class Azure(Remote, Prefix):
    def __init__(self, container: azurite.Container, proxy: FaultProxy) -> None:
        super().__init__()
        self.container, self.proxy, self.env = container, proxy, container.env(proxy.url)

    @property
    def uri(self) -> str:
        return self.container.uri(self.name)

    def objects(self) -> dict[str, bytes]:
        client = self.container.client
        return {
            key.removeprefix(f"{self.name}/"): client.download_blob(key).readall()
            for key in client.list_blob_names(name_starts_with=f"{self.name}/")
        }

    def put(self, files: Mapping[str, bytes]) -> None:
        self.container.put(files, self.name)

    def delete(self, path: str) -> None:
        self.container.delete(f"{self.name}/{path}")


class Oci(Remote):
    def __init__(self, proxy: FaultProxy, directory: Path) -> None:
        super().__init__()
        config = registry.docker_config(directory / "docker.json", {proxy.address: {"auth": registry.AUTH}})
        self.proxy = proxy
        self.env = {
            "KSERVE_OCI_INSECURE_REGISTRY": "true",
            "KSERVE_OCI_DOCKER_CONFIG": str(config),
            "SSL_CERT_FILE": str(certificates.loopback().ca),
        }

    @property
    def uri(self) -> str:
        return f"oci://{self.proxy.address}/{self.name}:prod"

    def moves_the_name(self, request: Request) -> bool:
        """A registry has no conditional write, so the race is decided by the tag that records a push."""
        return is_write(request) and "/manifests/release-" in request.path


class Directory(Prefix):
    """A step is the moment before a file is created, linked, renamed or removed."""

    def __init__(self, volume: Path) -> None:
        super().__init__()
        self.volume, self.env = volume, {}

    @property
    def path(self) -> Path:
        return self.volume / self.name

    @property
    def uri(self) -> str:
        return f"file://{self.path}"

    def push_and_kill(self, source: object, step: int) -> bool:
        command = (sys.executable, "-c", _KILL_AT_CHANGE, self.volume, step)
        result = run("push", source, self.uri, command=command)
        assert result.code in (0, -9), result.output
        return bool(result.code)

    def race(self, *sources: object) -> list[Result]:
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with Lease(str(self.path)):
                pushes = [stack.enter_context(self.start_push(source)) for source in sources]
                wait_until(lambda: all("waiting for" in one.output for one in pushes), "all pushes to wait")
            return [running.wait() for running in pushes]

    def objects(self) -> dict[str, bytes]:
        return tree(self.path)

    def put(self, files: Mapping[str, bytes]) -> None:
        write_tree(self.path, files)

    def delete(self, path: str) -> None:
        (self.path / path).unlink()
