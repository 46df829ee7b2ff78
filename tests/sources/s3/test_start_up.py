"""What begins while the SDK is still being imported."""

import sys
from pathlib import Path

import pytest

from tests.support.command import Exit, run, tree
from tests.support.minio import Bucket
from tests.support.proxy import FaultProxy

# The command, with a resolver that knows only store.test. The SDK's import waits for the first look-up.
WITH_RESOLVER = """
import socket, sys, threading
from initializer import cli

asked, real = threading.Event(), socket.getaddrinfo

def resolve(host, *arguments, **options):
    print(host, flush=True)
    asked.set()
    if host != "store.test":
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return real("127.0.0.1", *arguments, **options)

def hold_the_import(event, arguments):
    if event == "import" and arguments[0] == "botocore.session":
        assert asked.wait(60), "nothing was looked up"

socket.getaddrinfo = resolve
sys.addaudithook(hold_the_import)
cli.run()
"""
COMMAND = [sys.executable, "-c", WITH_RESOLVER]


def test_the_endpoint_is_looked_up_once_and_before_the_sdk_has_loaded(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put({"a": b"1"}, "m")

    result = run(bucket.uri("m"), dest, env=bucket.env(f"http://store.test:{proxy.port}"), command=COMMAND)

    assert result.ok().stdout.split() == ["store.test"]
    assert tree(dest) == {"a": b"1"}


@pytest.mark.parametrize(
    ("variables", "host"),
    [({}, "missing.test"), ({"HTTP_PROXY": "http://proxy.test:3128"}, "proxy.test")],
    ids=["direct", "through-a-proxy"],
)
def test_an_early_look_up_that_fails_is_reported_by_the_request(
    bucket: Bucket, dest: Path, variables: dict[str, str], host: str
) -> None:
    env = bucket.env("http://missing.test:9000") | variables | {"STORAGE_MAX_ATTEMPTS": 1}

    result = run(bucket.uri("m"), dest, env=env, command=COMMAND)

    result.fails(Exit.UNAVAILABLE, f"cannot connect to {host}")
    assert set(result.stdout.split()) == {host}
