"""Runs kserve-storage and us on one Azure or Google set-up, behind a proxy that answers under their names."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.differential import incumbents
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import start, tree, write_tree
from tests.support.quick import quick

MODEL = {"weights.bin": b"weights", "sub/a b+é.txt": b"odd name"}
# requests reads the first and aiohttp the second, and KServe uses both.
TRUST = {"REQUESTS_CA_BUNDLE": "{ca}", "SSL_CERT_FILE": "{ca}"}
NO_TRUST = dict.fromkeys(TRUST)
MOUNTED = NO_TRUST | {"CA_BUNDLE_CONFIGMAP_NAME": "global-ca", "CA_BUNDLE_VOLUME_MOUNT_POINT": "{home}"}


@dataclass(frozen=True)
class Setup:
    """In `env` and `uri`, a name in braces stands for a value that the test makes."""

    env: Mapping[str, str | None]
    # The hosts that we ask the proxy for.
    hosts: set[str]
    uri: str = "{uri}"
    proxy_credentials: str | None = None
    tree: Mapping[str, bytes] = field(default_factory=lambda: MODEL)
    # Where the two differ.
    their_hosts: set[str] | None = None
    their_tree: Mapping[str, bytes] | None = None
    they_fail: bool = False
    our_exit: int = 0


def cases(setups: Mapping[str, Setup], in_every_run: Collection[str]) -> Iterator[object]:
    assert set(in_every_run) <= set(setups)
    for name, setup in setups.items():
        yield pytest.param(setup, id=name, marks=[pytest.mark.servers] * (name not in in_every_run))


def compare(
    setup: Setup,
    routes: Mapping[str, str],
    values: Mapping[str, object],
    files: Mapping[str, bytes],
    folder: Path,
) -> None:
    """`files` are in the pod's home directory, beside the cluster's CA bundle."""
    home, their_dest, our_dest = folder / "home", folder / "theirs", folder / "ours"
    their_dest.mkdir()
    with CloudProxy(routes, setup.proxy_credentials) as cloud:
        write_tree(home, {**files, "cabundle.crt": cloud.bundle.read_bytes()})
        places = {**values, "home": home, "ca": cloud.bundle}

        def filled(text: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda name: str(places[name[1]]), text)

        user = f"{setup.proxy_credentials}@" if setup.proxy_credentials else ""
        env = {name: value.replace("://", f"://{user}") for name, value in cloud.proxy_env().items()}
        env |= {name: text and filled(text) for name, text in (TRUST | dict(setup.env)).items()}
        with start(filled(setup.uri), their_dest, env=env, command=incumbents.kserve()) as theirs:
            their_code, their_output = theirs.process.wait(240), theirs.output
        their_hosts = cloud.take_hosts()
        result = quick(filled(setup.uri), our_dest, env)
        our_hosts = cloud.take_hosts()

    assert (bool(their_code), result.code) == (setup.they_fail, setup.our_exit), their_output + result.output
    assert our_hosts == setup.hosts, our_hosts
    assert their_hosts == (setup.hosts if setup.their_hosts is None else setup.their_hosts), their_hosts
    if not setup.our_exit:
        assert tree(our_dest) == setup.tree, tree(our_dest)
    if not setup.they_fail:
        assert tree(their_dest) == (setup.their_tree or setup.tree), tree(their_dest)
