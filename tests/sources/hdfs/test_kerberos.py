"""hdfs:// on real Hadoop in secure mode, with tickets from a real MIT KDC."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import kdc
from tests.support.command import IMPATIENT, Exit, run, tree, write_tree
from tests.support.hadoop import Hadoop
from tests.support.samples import MIB, digests, noise
from tests.support.tools import ROOT, call, free_port

pytestmark = pytest.mark.servers

MODEL = {"weights.bin": noise(20 * MIB), **{f"sub/{number}.txt": b"text" for number in range(30)}}


class Realm(NamedTuple):
    folder: Path
    namenode: str
    env: dict[str, str]

    def secret(self, folder: Path, user: str, keytab: str, **settings: str) -> dict[str, object]:
        settings |= {"HDFS_NAMENODE": self.namenode, "KERBEROS_PRINCIPAL": f"{user}@TEST" if user else ""}
        files = {name: value.encode() for name, value in settings.items()}
        write_tree(folder, files | {"KERBEROS_KEYTAB": (self.folder / keytab).read_bytes()})
        return self.env | {"HDFS_SECRET_DIR": folder}


def _secure_mode(keytab: Path) -> dict[str, object]:
    return {
        "hadoop.security.authentication": "kerberos",
        "hadoop.proxyuser.gateway.hosts": "*",
        "hadoop.proxyuser.gateway.users": "owner",
        "dfs.block.access.token.enable": "true",
        "dfs.web.authentication.kerberos.principal": "HTTP/localhost@TEST",
        "dfs.web.authentication.kerberos.keytab": keytab,
        "ignore.secure.ports.for.testing": "true",
        **{f"dfs.{node}.kerberos.principal": "hdfs/localhost@TEST" for node in ("namenode", "datanode")},
        **{f"dfs.{node}.keytab.file": keytab for node in ("namenode", "datanode")},
    }


@pytest.fixture(scope="module")
def realm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Realm]:
    """MODEL is at /model, and only `owner` may read it."""
    folder = tmp_path_factory.mktemp("realm")
    keytabs = {"hdfs/localhost": "nodes", "HTTP/localhost": "nodes", "owner": "owner", "gateway": "gateway"}
    with (
        kdc.running(folder, keytabs) as config,
        Hadoop(
            folder, _secure_mode(folder / "nodes"), f"-Djava.security.krb5.conf={folder}/krb5.conf"
        ) as hadoop,
    ):
        admin = config | {"KRB5CCNAME": f"{folder}/tickets"}
        call(kdc.installed() / "bin/kinit", "-k", "-t", folder / "nodes", "hdfs/localhost", env=admin)
        hadoop.shell("-put", write_tree(folder / "model", MODEL), "/model", env=admin)
        hadoop.shell("-chown", "-R", "owner", "/model", env=admin)
        hadoop.shell("-chmod", "700", "/model", env=admin)
        yield Realm(folder, hadoop.url, config | {"PYTHONPATH": f"{ROOT}:{folder}/extra"})


def test_a_keytab_in_the_secret(realm: Realm, dest: Path, tmp_path: Path) -> None:
    env = realm.secret(tmp_path / "secret", "owner", "owner") | {"STORAGE_LOG_LEVEL": "debug"}

    result = run("hdfs://model", dest, env=env).ok()

    assert digests(tree(dest)) == digests(MODEL)
    assert "delegation=" not in result.output


def test_a_keytab_in_storage_config_acting_for_another_user(realm: Realm, dest: Path) -> None:
    keytab = base64.b64encode((realm.folder / "gateway").read_bytes()).decode()
    config = {"type": "hdfs", "HDFS_NAMENODE": realm.namenode, "USER_PROXY": "owner"}
    config |= {"KERBEROS_PRINCIPAL": "gateway@TEST", "KERBEROS_KEYTAB": keytab}

    run("hdfs://model", dest, env=realm.env | {"STORAGE_CONFIG": json.dumps(config)}).ok()

    assert digests(tree(dest)) == digests(MODEL)


@pytest.mark.parametrize(
    ("user", "keytab", "phrase"),
    [("", "owner", "401"), ("gateway", "gateway", "Permission denied"), ("owner", "gateway", "no ticket")],
)
def test_refusals(user: str, keytab: str, phrase: str, realm: Realm, dest: Path, tmp_path: Path) -> None:
    run("hdfs://model", dest, env=realm.secret(tmp_path / "secret", user, keytab)).fails(Exit.DENIED, phrase)


def test_a_kdc_that_is_down_is_retried(realm: Realm, dest: Path, tmp_path: Path) -> None:
    (tmp_path / "krb5.conf").write_text(kdc.KRB5_CONF.format(port=free_port(), folder=tmp_path))
    env = realm.secret(tmp_path / "secret", "owner", "owner") | {"KRB5_CONFIG": tmp_path / "krb5.conf"}

    run("hdfs://model", dest, env=env | IMPATIENT).fails(Exit.UNAVAILABLE, "KDC")
