"""Advice about Kerberos works when it is followed. The KDC is MIT's, and WebHDFS is a stand-in."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.advice.scenes import Row, Scene, row
from tests.support import kdc, webhdfs
from tests.support.command import Exit, Result, run
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.tools import ROOT, free_port

pytestmark = pytest.mark.servers

KEYTAB, PRINCIPAL = "$tmp/secret/KERBEROS_KEYTAB", "$tmp/secret/KERBEROS_PRINCIPAL"


class InChild(Scene):
    """The Kerberos library reads the process's own variables."""

    def run(self, words: str | None = None) -> Result:
        env = {name: self.filled(value) for name, value in self.env.items() if value}
        return run(self.src, self.filled(self.dest), env=env | {"STORAGE_RETRY_SECONDS": 0})


@pytest.fixture(scope="module")
def realm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """A folder with krb5.conf, the keytab of `owner`, and the packages of the kerberos extra."""
    folder = tmp_path_factory.mktemp("realm")
    with kdc.running(folder, {"HTTP/127.0.0.1": "service", "owner": "keytab"}):
        yield folder


def add_keytab(scene: Scene) -> None:
    scene.apply({KEYTAB: (scene.names["realm"] / "keytab").read_bytes()})


def with_no_kdc(scene: Scene) -> None:
    """At an HTTPS address, since the library waits half a minute for an answer over UDP."""
    settings = kdc.KRB5_CONF.format(port=free_port(), folder=scene.tmp)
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
