"""Runs kserve-storage and us on each S3 set-up, under Amazon's host names, and compares hosts and trees."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.differential import incumbents
from tests.differential.s3_setups import PRIVATE, SETUPS, Setup
from tests.support.amazon import ROLE, WEB_TOKEN, Amazon, credentials_document
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import run, start, tree, write_tree
from tests.support.minio import Minio
from tests.support.proxy import FaultProxy, Reply, Request
from tests.support.quick import quick

MODEL = {"weights.bin": b"weights", "sub/a b+é.txt": b"odd name"}
STORED = {f"m/{path}": content for path, content in MODEL.items()}
IN_EVERY_RUN = (
    "the-manuals-secret",
    "irsa-with-the-clusters-bundle",
    "a-directory-bucket",
    "a-services-section",
)


class Pod(NamedTuple):
    uri: str
    env: dict[str, str | None]
    cloud: CloudProxy
    amazon: Amazon


@pytest.fixture(scope="module")
def store(minio: Minio) -> Minio:
    minio.bucket("models").put(STORED)
    return minio


def pod_identity_agent(request: Request) -> Reply:
    if request.headers.get("authorization") != WEB_TOKEN:
        return Reply(401)
    return Reply(200, body=json.dumps(credentials_document(ROLE) | {"Token": ROLE.token}).encode())


@contextlib.contextmanager
def pod_with(setup: Setup, store: Minio, home: Path) -> Iterator[Pod]:
    amazon = Amazon(STORED, **setup.amazon)
    with (
        FaultProxy(amazon) as front,
        FaultProxy(pod_identity_agent) as agent,
        CloudProxy(
            {"*.amazonaws.com": front.url, "*.amazonaws.com.cn": front.url, f"*{PRIVATE}": store.url},
            setup.proxy_credentials,
        ) as cloud,
    ):
        places = {"DIR": home, "CA": cloud.bundle, "AGENT": agent.url, "STORE": store.url}
        places["SOCKS"] = f"socks5://{cloud.address}"

        def filled(text: str) -> str:
            return re.sub(r"\b(DIR|CA|AGENT|STORE|SOCKS)\b", lambda word: str(places[word[0]]), text)

        files = {"token": WEB_TOKEN, "cabundle.crt": cloud.bundle.read_text()}
        files |= {path: filled(text) for path, text in setup.files.items()}
        write_tree(home, {path: text.encode() for path, text in files.items()})
        user = f"{setup.proxy_credentials}@" if setup.proxy_credentials else ""
        env = {name: value.replace("://", f"://{user}") for name, value in cloud.proxy_env().items()}
        env |= {"HOME": str(home)} | {name: text and filled(text) for name, text in setup.env.items()}
        yield Pod(f"s3://{setup.bucket}/m", env, cloud, amazon)


@pytest.mark.parametrize("name", SETUPS)
def test_we_reach_the_hosts_that_the_table_names(store: Minio, tmp_path: Path, dest: Path, name: str) -> None:
    with pod_with(SETUPS[name], store, tmp_path / "home") as pod:
        quick(pod.uri, dest, pod.env).ok()

    assert tree(dest) == MODEL
    assert pod.cloud.take_hosts() == SETUPS[name].hosts


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.servers] * (name not in IN_EVERY_RUN)) for name in SETUPS]
)
def test_kserve_reaches_the_same(store: Minio, tmp_path: Path, dest: Path, name: str) -> None:
    setup = SETUPS[name]
    with pod_with(setup, store, tmp_path / "home") as pod:
        with start(pod.uri, tmp_path / "theirs", env=pod.env, command=incumbents.kserve()) as theirs:
            their_code, their_output = theirs.process.wait(240), theirs.output
        their_hosts, their_readers, pod.amazon.readers = pod.cloud.take_hosts(), pod.amazon.readers, set()
        run(pod.uri, dest, env=pod.env).ok()

    assert bool(their_code) == setup.they_fail, their_output
    assert (their_hosts, pod.cloud.take_hosts()) == (setup.their_hosts or setup.hosts, setup.hosts)
    assert tree(dest) == MODEL
    if not setup.they_fail:
        assert (tree(tmp_path / "theirs"), their_readers) == (MODEL, pod.amazon.readers)
