"""Advice about Kerberos works when it is followed. The KDC is MIT's, and WebHDFS is a stand-in."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.advice.scenes import Row, Scene, row
from tests.sources.hdfs.test_kerberos import _KRB5_CONF
from tests.support import webhdfs
from tests.support.command import Exit, Result, run
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.tools import ROOT, Server, call, conda, free_port

pytestmark = pytest.mark.servers

PYTHON = "{}.{}".format(*sys.version_info)
KEYTAB, PRINCIPAL = "$tmp/secret/KERBEROS_KEYTAB", "$tmp/secret/KERBEROS_PRINCIPAL"


class InChild(Scene):
    """The Kerberos library reads the process's own variables."""

    def run(self, words: str | None = None) -> Result:
        env = {name: self.filled(value) for name, value in self.env.items() if value}
        return run(self.src, self.filled(self.dest), env=env | {"STORAGE_RETRY_SECONDS": 0})


@pytest.fixture(scope="module")
def realm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """A folder with krb5.conf, the keytab of `owner`, and the packages of the kerberos extra."""
    folder, port = tmp_path_factory.mktemp("realm"), free_port()
    prefix = conda("python-gssapi=1.10.1", f"python={PYTHON}")
    (folder / "krb5.conf").write_text(_KRB5_CONF.format(port=port, folder=folder))
    config = dict.fromkeys(["KRB5_CONFIG", "KRB5_KDC_PROFILE"], f"{folder}/krb5.conf")
    call(prefix / "sbin/kdb5_util", "create", "-s", "-P", "master", env=config)
    for query in (
        "addprinc -randkey HTTP/127.0.0.1",
        "addprinc -randkey owner",
        f"ktadd -k {folder}/keytab owner",
    ):
        call(prefix / "sbin/kadmin.local", "-q", query, env=config)
    (folder / "extra").mkdir()
    for package in prefix.glob(f"lib/python{PYTHON}/site-packages/*"):
        if package.name.startswith(("gssapi", "decorator")):
            (folder / "extra" / package.name).symlink_to(package)
    with Server([prefix / "sbin/krb5kdc", "-n"], port=port, log=folder / "kdc.log", env=config):
        yield folder


def add_keytab(scene: Scene) -> None:
    scene.apply({KEYTAB: (scene.names["realm"] / "keytab").read_bytes()})


def with_no_kdc(scene: Scene) -> None:
    """At an HTTPS address, since the library waits half a minute for an answer over UDP."""
    settings = _KRB5_CONF.format(port=free_port(), folder=scene.tmp)
    scene.apply({"$tmp/krb5.conf": settings.replace(" kdc = ", " kdc = https://")})


CASES = [
    row(Exit.BAD_CONFIG, "add the keytab to the secret", {KEYTAB: b""}, {"DO": add_keytab}),
    row(Exit.DENIED, "check KERBEROS_PRINCIPAL", {PRINCIPAL: "onwer@TEST"}, {PRINCIPAL: "owner@TEST"}),
    row(Exit.UNAVAILABLE, "the KDC in krb5.conf", {"DO": with_no_kdc, "KRB5_CONFIG": "$tmp/krb5.conf"}),
]


@pytest.mark.parametrize("case", CASES)
def test_advice_on_kerberos(case: Row, tmp_path: Path, realm: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = cluster = webhdfs.WebHdfs()
    challenge = Status(401, {"www-authenticate": "Negotiate"})
    front.add(
        challenge, lambda r: "authorization" not in r.headers and not webhdfs.is_for_datanode(r), times=ALWAYS
    )
    env = {
        "HDFS_SECRET_DIR": "$tmp/secret",
        "KRB5_CONFIG": realm / "krb5.conf",
        "PYTHONPATH": f"{ROOT}:{realm}/extra",
    }

    def put(files: dict[str, bytes]) -> None:
        cluster.write({f"/m/{path}": content for path, content in files.items()})

    scene = InChild(tmp_path, "hdfs://m", fence | env, put, {"realm": realm}, front)
    scene.apply({"$tmp/secret/HDFS_NAMENODE": "$url", PRINCIPAL: "owner@TEST", "DO": add_keytab})
    scene.follow(case)
