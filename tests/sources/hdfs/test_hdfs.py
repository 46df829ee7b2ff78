"""hdfs:// and webhdfs://, on a stand-in and, with `-m servers`, on real Hadoop."""

import base64
import json
import ssl
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support import certificates
from tests.support.command import IMPATIENT, Exit, manifest_files, run, tree, write_tree
from tests.support.proxy import ALWAYS, Call, FaultProxy, Status
from tests.support.samples import MIB, noise
from tests.support.tools import ROOT, free_port
from tests.support.webhdfs import WebHdfs, is_for_datanode, remote_exception

MODEL = {"weights.bin": b"weights", "year=2026/notes.txt": b"text"}


class Site:
    """A cluster that holds MODEL at /ROOT/model, and a folder for the secret's files."""

    def __init__(self, cluster: WebHdfs, proxy: FaultProxy, secret: Path) -> None:
        self.cluster, self.proxy, self._secret = cluster, proxy, secret
        self.root = uuid.uuid4().hex
        self.uri = f"hdfs://{self.root}/model"
        self.write(f"/{self.root}/model", MODEL)

    def write(self, folder: str, files: dict[str, bytes]) -> None:
        self.cluster.write({f"{folder}/{path}": content for path, content in files.items()})

    def env(self, **settings: str) -> dict[str, object]:
        settings = {"HDFS_NAMENODE": self.proxy.url, "N_THREADS": "2"} | settings
        write_tree(self._secret, {name: f"{value}\n".encode() for name, value in settings.items()})
        return {"HDFS_SECRET_DIR": self._secret}


@pytest.fixture
def site(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Site]:
    cluster = request.getfixturevalue("hadoop") if getattr(request, "param", "") == "hadoop" else WebHdfs()
    with FaultProxy(cluster) as proxy:
        yield Site(cluster, proxy, tmp_path / "secret")


on_both = pytest.mark.parametrize(
    "site", ["stand-in", pytest.param("hadoop", marks=pytest.mark.servers)], indirect=True
)


@on_both
@pytest.mark.parametrize(
    ("uri", "root"),
    [("webhdfs:///ROOT/model/", ""), ("hdfs://model", "/ROOT"), ("hdfs:///ROOT/model", "/elsewhere")],
)
def test_the_whole_remainder_is_a_path_below_the_root(uri: str, root: str, site: Site, dest: Path) -> None:
    run(
        uri.replace("ROOT", site.root), dest, env=site.env(HDFS_ROOTPATH=root.replace("ROOT", site.root))
    ).ok()

    assert tree(dest) == MODEL
    assert manifest_files(dest)["weights.bin"]["verified_by"] == "size-only"


@on_both
def test_a_relative_root_is_in_the_home_folder_and_latest_is_the_newest(site: Site, dest: Path) -> None:
    for name in ("b", "c", "a"):
        site.write(f"/user/dr.who/{site.root}/{name}", {"which.txt": name.encode()})

    run("hdfs://#LATEST", dest, env=site.env(HDFS_ROOTPATH=site.root)).ok()

    assert tree(dest) == {"which.txt": b"a"}


@on_both
def test_a_closed_folder_and_a_path_through_a_file(site: Site, dest: Path) -> None:
    run(f"{site.uri}/weights.bin/x", dest, env=site.env()).fails(Exit.NOT_FOUND, "weights.bin/x")
    site.cluster.close_to_others(f"/{site.root}")
    run(site.uri, dest, env=site.env()).fails(Exit.DENIED, "Permission denied", "KERBEROS_PRINCIPAL")


@on_both
def test_a_file_replaced_by_a_shorter_one_between_ranges(site: Site, dest: Path) -> None:
    folder = f"/{site.root}/large"
    site.write(folder, {"weights.bin": noise(35 * MIB)})
    shorten = Call(lambda _: site.write(folder, {"weights.bin": b"short"}))
    rule = site.proxy.add(shorten, lambda request: int(request.query.get("offset", 0)) > 0)

    run(f"hdfs:/{folder}", dest, env=site.env()).ok()

    assert rule.hits == 1
    assert tree(dest) == {"weights.bin": b"short"}


def test_pages_headers_and_the_proxy_user(site: Site, dest: Path) -> None:
    site.cluster.page_size = 1

    run(site.uri, dest, env=site.env(USER_PROXY="ml team", HEADERS='{"x-container": "blue"}')).ok()

    assert tree(dest) == MODEL
    assert site.proxy.seen(lambda request: "startAfter" in request.query)
    assert {(seen.query["doas"], seen.headers["x-container"]) for seen in site.proxy.seen()} == {
        ("ml team", "blue")
    }


def test_a_dead_and_a_standby_name_node_are_passed_over(site: Site, dest: Path) -> None:
    with FaultProxy(lambda _: remote_exception(403, "StandbyException", "READ is not supported")) as standby:
        run(
            site.uri,
            dest,
            env=site.env(HDFS_NAMENODE=f"http://127.0.0.1:{free_port()};{standby.url};{site.proxy.url}/"),
        ).ok()
        assert tree(dest) == MODEL
        assert len(standby.seen()) == 1

        env = site.env(HDFS_NAMENODE=standby.url) | IMPATIENT
        run(site.uri, dest, env=env).fails(Exit.UNAVAILABLE, "StandbyException", "every name node")


def test_a_passing_io_error_is_no_refusal(site: Site, dest: Path) -> None:
    rule = site.proxy.add(
        Call(lambda _: remote_exception(403, "IOException", "No live nodes")), is_for_datanode
    )

    run(site.uri, dest, env=site.env()).ok()

    assert rule.hits == 1
    assert tree(dest) == MODEL


def test_tls_files_from_the_secret_and_from_storage_config(site: Site, dest: Path, tmp_path: Path) -> None:
    issued = certificates.loopback()
    site.proxy._tls.verify_mode = ssl.CERT_REQUIRED
    site.proxy._tls.load_verify_locations(issued.ca)
    files = {"TLS_CERT": issued.certificate.read_text(), "TLS_KEY": issued.key.read_text()}
    address = {"HDFS_NAMENODE": site.proxy.tls_url}
    run(site.uri, dest, env=site.env(**address, TLS_SKIP_VERIFY="True") | IMPATIENT).fails(Exit.UNAVAILABLE)

    run(site.uri, dest, env=site.env(**address, **files, TLS_SKIP_VERIFY="True")).ok("not being verified")

    encoded = {name: base64.encodebytes(text.encode()).decode() for name, text in files.items()}
    encoded["TLS_CA"] = base64.b64encode(issued.ca.read_bytes()).decode()
    config = {"type": "webhdfs", "HEADERS": {"x-container": "blue"}} | address | encoded
    run(site.uri, tmp_path / "inline", env={"STORAGE_CONFIG": json.dumps(config)}).ok()

    assert tree(dest) == tree(tmp_path / "inline") == MODEL
    assert site.proxy.seen()[-1].headers["x-container"] == "blue"


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"HDFS_NAMENODE": ""}, "HDFS_NAMENODE"),
        ({"HDFS_NAMENODE": "hdfs://localhost:8020"}, "WebHDFS address"),
        ({"HEADERS": "x-container: blue"}, "HEADERS"),
    ],
)
def test_a_bad_secret_is_named(settings: dict, phrase: str, site: Site, dest: Path) -> None:
    run(site.uri, dest, env=site.env(**settings)).fails(Exit.BAD_CONFIG, phrase)

    assert site.proxy.seen() == []


def test_without_the_extra_kerberos_says_how_to_install_it(site: Site, dest: Path, tmp_path: Path) -> None:
    absent = write_tree(tmp_path / "absent", {"gssapi.py": b"raise ImportError"})
    env = site.env(KERBEROS_PRINCIPAL="a@B", KERBEROS_KEYTAB="x") | {"PYTHONPATH": f"{absent}:{ROOT}"}

    run(site.uri, dest, env=env).fails(Exit.BAD_CONFIG, "storage-initializer[kerberos]")


def test_a_gateway_gets_the_password_in_its_address_and_a_refusal_names_it(site: Site, dest: Path) -> None:
    address = site.proxy.url.replace("//", "//knox:gateway-pass@")
    env = site.env(HDFS_NAMENODE=address, USER_PROXY="ana", TLS_SKIP_VERIFY="maybe")
    site.proxy.add(Status(401), times=ALWAYS)

    result = run(site.uri, dest, env=env).fails(
        Exit.DENIED, "user knox from HDFS_NAMENODE, for ana", "neither true"
    )

    assert site.proxy.seen()[0].headers["authorization"] == "Basic a25veDpnYXRld2F5LXBhc3M="
    assert "gateway-pass" not in result.output
